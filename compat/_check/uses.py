"""What the reading of a file yields, and the judging of a use takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Reference:
    """`import module`, then each of `attributes` in turn."""

    module: str
    attributes: tuple[str, ...] = ()

    def dot(self, *attributes: str) -> "Reference":
        return replace(self, attributes=self.attributes + attributes)

    def parent(self) -> "Reference":
        return replace(self, attributes=self.attributes[:-1])

    def __str__(self) -> str:
        return ".".join([self.module, *self.attributes])


@dataclass(frozen=True)
class Arguments:
    positional: int
    keywords: tuple[str, ...]
    # With `*args` or `**kwargs`, the call may pass more than the above.
    are_all: bool
    # The keywords that are given as literals.
    literals: Mapping[str, object] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Demand:
    """What a piece of code needs of torch."""

    reference: Reference
    # The leading part that an import or an alias has asked for already. If that breaks, it is reported there.
    bound: Reference | None = None
    call: Arguments | None = None
    # The call supplies `self`, as through `super()`.
    on_instance: bool = False
    assigns: bool = False


@dataclass(frozen=True, order=True)
class Place:
    cell: int  # of a notebook, from 1; otherwise 0
    line: int
    column: int


@dataclass(frozen=True)
class Guard:
    """The conditions under which code runs."""

    # One of them asks what this torch has.
    is_certain: bool = False
    # The flags and helpers that they name. Any may turn out to stand for such a question.
    names: frozenset[str] = frozenset()

    def __or__(self, other: "Guard") -> "Guard":
        if self.is_certain or not (other.is_certain or other.names):
            return self
        return other if other.is_certain else Guard(names=self.names | other.names)


@dataclass(frozen=True)
class Use:
    place: Place
    demand: Demand
    guard: Guard
    is_silenced: bool


@dataclass
class FileFacts:
    uses: list[Use] = field(default_factory=list)
    # Calls of methods of any value, for those names that only tensors have. They demand nothing.
    methods: list[Use] = field(default_factory=list)
    # Uses of a name that may be torch's, or may be something else.
    unresolved: int = 0
    # What each flag or helper depends on, and those that other files can import.
    flags: dict[str, Guard] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    imported: dict[str, str] = field(default_factory=dict)
    # The first parts of the modules that it imports.
    packages: set[str] = field(default_factory=set)
    # Names that the file itself puts into torch.
    added: dict[str, Place] = field(default_factory=dict)
