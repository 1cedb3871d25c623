"""A release as one patch leaves it. It is worked out from the patch's edits, so no list can go stale."""

from compat._check import entries, signatures
from compat._check.resolve import Member, Torch
from compat._check.uses import Reference
from compat._engine import registry, versions
from compat._engine.declaration import Alias, Edit, Patch, Provide, Wrap
from compat.patches.old_names._old_arguments import OldArgument


def patched_releases(stock: Torch) -> dict[str, Torch]:
    """By the name of each patch that changes what names or arguments this release has."""
    patches = [patch for patch in registry.patches.values() if registry.is_in_range(patch, stock.release)]
    return {patch.name: torch for patch in patches if (torch := _Patched(stock, patch)).changes}


def _reference(target: str) -> Reference:
    module, _, path = target.partition(":")
    return Reference(module, tuple(filter(None, path.split("."))))


class _Patched(Torch):
    def __init__(self, stock: Torch, patch: Patch) -> None:
        super().__init__(stock.index, stock.release)
        self.changes: dict[tuple[str, str], str] = {}
        for edit in patch.edits:
            if versions.torch_matches(edit.range, self.release):
                self._follow(edit)

    def entry(self, namespace: str, name: str) -> str | None:
        return self.changes.get((namespace, name), super().entry(namespace, name))

    def _follow(self, edit: Edit) -> None:
        target = _reference(edit.target)
        if isinstance(edit, Alias):
            self._add_module(target.module)
            home = self.resolve(_reference(edit.home))
            self._bind(target, home.entry if isinstance(home, Member) else "")
        elif isinstance(edit, Provide):
            self._bind(target, "")
        elif isinstance(edit, Wrap) and isinstance(found := self.resolve(target), Member):
            if isinstance(edit.wrapper, OldArgument):
                self._add_argument(target, found, edit.wrapper)
            elif found.parameters == entries.REMOVED and edit.in_place:
                for module, entry in self.index.holders(self.release, found.name):
                    if entry == found.entry:
                        self.changes[module, found.name] = ""

    def _add_module(self, module: str) -> None:
        if module and self.entry(entries.IMPORTABLE, module) is None:
            self.changes[entries.IMPORTABLE, module] = f"{entries.MODULE} {module}"
            self._add_module(module.rpartition(".")[0])

    def _bind(self, target: Reference, entry: str) -> None:
        if not target.attributes:
            self.changes[entries.IMPORTABLE, target.module] = entry
        elif isinstance(owner := self.resolve(target.parent()), Member):
            self.changes[owner.namespace, target.attributes[-1]] = entry

    def _add_argument(self, target: Reference, function: Member, argument: OldArgument) -> None:
        by_position, owner = argument.position is not None, self.resolve(target.parent())
        assert isinstance(owner, Member)
        if function.name == "__init__":
            parameters = signatures.with_optional(
                self.constructor(owner.namespace), argument.name, by_position
            )
            self.changes[owner.namespace, entries.CALL] = parameters
            self.changes[owner.namespace, "__init__"] = ""
        else:
            parameters = signatures.with_optional(function.parameters, argument.name, by_position)
            self._bind(target, f"{entries.FUNCTION} {function.defined_in} {parameters}")
