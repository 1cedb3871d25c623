"""Follow a reference through one release, as Python would."""

from dataclasses import dataclass

from compat._check import entries
from compat._check.index import Index
from compat._check.uses import Reference


@dataclass(frozen=True)
class Member:
    owner: str
    name: str
    entry: str

    @property
    def kind(self) -> str:
        return self.entry[:1]

    @property
    def namespace(self) -> str:
        """Of a module or a class."""
        return self.entry[2:]

    @property
    def parameters(self) -> str:
        return self.entry.split(" ")[2] if self.kind == entries.FUNCTION else entries.UNKNOWN

    @property
    def operator_arguments(self) -> set[str]:
        return set(self.entry[2:].split(",")) if self.kind == entries.OPERATOR else set()

    @property
    def defined_in(self) -> str:
        """The module that a function or a class comes from, if that is known."""
        if self.kind == entries.FUNCTION:
            return self.entry.split(" ")[1]
        return self.namespace.rpartition(".")[0] if self.kind == entries.CLASS else ""


@dataclass(frozen=True)
class Missing:
    """`reference` is the shortest part that is not there."""

    reference: Reference
    owner: str


class Torch:
    """One stock release. A lookup gives None where the index cannot tell."""

    def __init__(self, index: Index, release: str) -> None:
        self.index, self.release = index, release

    def entry(self, namespace: str, name: str) -> str | None:
        return self.index.member(self.release, namespace, name)

    def resolve(self, reference: Reference) -> Member | Missing | None:
        parts = reference.module.split(".")
        if (module := self.entry(entries.IMPORTABLE, reference.module)) is None:
            paths = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
            return Missing(Reference(next(p for p in paths if self.entry(entries.IMPORTABLE, p) is None)), "")
        found, path = Member(entries.IMPORTABLE, reference.module, module), Reference(reference.module)
        for name in reference.attributes:
            if found.kind not in (entries.MODULE, entries.CLASS):
                return None
            path = path.dot(name)
            member = self.member(found.namespace, name)
            if not member and (submodule := self.entry(entries.IMPORTABLE, str(path))):
                member = Member(entries.IMPORTABLE, str(path), submodule)
            if not member:
                is_pythons = found.kind == entries.MODULE and name.endswith("__")
                is_open = is_pythons or self.member(found.namespace, entries.OPEN)
                return None if is_open else Missing(path, found.namespace)
            found = member
        return found

    def constructor(self, cls: str) -> str:
        """Read from the class that defines `__init__`, where a patch may have changed it."""
        own, initializer = self.entry(cls, entries.CALL), self.member(cls, "__init__")
        if own != entries.UNKNOWN and initializer and initializer.owner.startswith("torch."):
            own = self.entry(initializer.owner, entries.CALL)
        return entries.UNKNOWN if own is None else own

    def member(self, namespace: str, name: str) -> Member | None:
        for owner in [namespace, *(self.entry(namespace, entries.BASES) or "").split()]:
            if (entry := self.entry(owner, name)) is not None:
                return Member(owner, name, entry)
        return None
