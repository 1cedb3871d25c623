"""What a patch module declares. All of it is frozen data."""

import ast
import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from compat._engine.versions import torch_matches


@dataclass(frozen=True)
class Edit:
    """`target` is `module:qualified.name`. `range` narrows the edit to some of its patch's releases."""

    target: str
    _: KW_ONLY
    range: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.]+:[\w.]+(\.<locals>\.\w+)?", self.target):
            raise ValueError(f"the target {self.target!r} is not of the form 'package.module:Class.name'")
        torch_matches(self.range, "0.0")

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


@dataclass(frozen=True)
class Wrap(Edit):
    """Send calls of the target to `wrapper(original, ...)`.

    The parameters that the wrapper names after `original` must be the target's own. `in_place` edits the
    function's code instead of rebinding its name, and so reaches modules that imported it by name. A
    target such as `module:outer.<locals>.inner` wraps a nested function. With `same_parameters`,
    the new function's own code has the target's parameters, and the wrapper gets every positional one.
    """

    wrapper: Callable[..., Any]
    _: KW_ONLY
    in_place: bool = False
    same_parameters: bool = False


@dataclass(frozen=True)
class Provide(Edit):
    """Bind a name that this torch lacks to what `build()` returns."""

    build: Callable[..., Any]


@dataclass(frozen=True)
class Alias(Edit):
    """Make a path that this torch lacks lead to `home`. Both are `module:name`, or both are modules.

    It waits for no module and imports none, so one patch can hold aliases in many parts of torch.
    """

    home: str

    def __post_init__(self) -> None:
        if self.is_module == (":" in self.home):
            raise ValueError(f"{self.target!r} and {self.home!r} must be two names or two modules")

    @property
    def module(self) -> str:
        return self.target.partition(".")[0]

    @property
    def is_module(self) -> bool:
        return ":" not in self.target

    @property
    def path(self) -> str:
        return self.target.replace(":", ".")


@dataclass(frozen=True)
class Splice(Edit):
    """Edit a function's syntax tree with `rewrite(tree, hook_name)`.

    The new code may call `hook` by that name. `rewrite` raises `Mismatch` if it misses its place.
    """

    rewrite: Callable[[ast.FunctionDef, str], None]
    hook: Callable[..., Any] | None = None


@dataclass(frozen=True)
class OldDefault(Edit):
    """Give a parameter the default that it once had. Torch's own calls keep today's."""

    parameter: str
    value: Any


@dataclass(frozen=True)
class AutogradKernel(Edit):
    """Send an operator, such as `torch:aten.clamp.Tensor`, to `wrapper(original, ...)` in autograd.

    That reaches every spelling of it, the operators that are made of it, and the graphs that are compiled.
    `original.below_autograd` computes the result and records nothing.
    """

    wrapper: Callable[..., Any]


class Call(NamedTuple):
    """Source that `check` reports for a change of behaviour."""

    # Full names, with `*` for any text. One that starts with a dot is a method of any value.
    names: tuple[str, ...]
    # A call is passed over if it gives this argument, by name or at `position`, and not as None.
    unless: str = ""
    position: int | None = None
    # It is reported only if this argument may be true, or if its file imports one of these packages.
    only_with: str = ""
    beside: tuple[str, ...] = ()
    # Whether a file that names it and never calls it counts too, as for `model.apply(trunc_normal_)`.
    as_value: bool = False


class Change(NamedTuple):
    """What makes a patch one for `written_for`: `release` changed on purpose what these calls do."""

    release: str
    calls: tuple[Call, ...]


@dataclass(frozen=True)
class Probe:
    """`run()` returns `want` once the fault is mended. With `ranks`, it runs in a gloo group of that size."""

    run: Callable[[], Any]
    want: Any
    _: KW_ONLY
    ranks: int = 0
    timeout: float = 300


@dataclass(frozen=True, kw_only=True)
class Patch:
    name: str
    summary: str
    range: str
    probe: Probe
    edits: tuple[Edit, ...] = ()
    upstream: str = ""
    # For a fault that has no safe edit: how to avoid it. `doctor` reports it without failing.
    workaround: str = ""
    # A frozen dataclass. Each wrapper, hook and `build`, and the functions below, then get an instance first.
    options: type | None = None
    changes_compiled_code: bool = False
    # Part of the compile-cache key, so that a downstream patch can outdate what it compiled before.
    version: str = ""
    # Patches without which the fault does not show. They are on in both runs of the probe.
    probe_needs: tuple[str, ...] = ()
    # Runs once the edits are made. If it raises, the patch fails and they are undone.
    on_apply: Callable[..., object] | None = None
    # Runs after the edits are undone, if the patch had been applied.
    on_revert: Callable[..., object] | None = None
    # Returns text for a graph's compile-cache key: whatever else decides what the patch does to it.
    cache_key: Callable[..., str] | None = None
    # With this, `apply_all` selects the patch only for code that was written for an earlier release.
    change: Change | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name) or self.name == "all":
            raise ValueError(f"a patch name is lower_snake_case and not 'all', unlike {self.name!r}")
        torch_matches(self.range, "0.0")
        if not isinstance(self.probe, Probe):
            raise TypeError(f"the probe of {self.name} must be a compat.Probe, not {self.probe!r}")
        if not isinstance(self.edits, tuple | list) or not all(
            isinstance(edit, Edit) and type(edit) is not Edit for edit in self.edits
        ):
            raise TypeError(f"the edits of {self.name} must be a tuple of Wrap, Provide and Splice")
        if not self.edits and not self.workaround:
            raise ValueError(f"{self.name} needs edits, or a workaround if there is no safe edit")
        if self.options is not None and not dataclasses.is_dataclass(self.options):
            raise TypeError(f"the options of {self.name} must be a dataclass, not {self.options!r}")
        for field in ("on_apply", "on_revert", "cache_key"):
            if (function := getattr(self, field)) is not None and not callable(function):
                raise TypeError(f"the {field} of {self.name} must be a function, not {function!r}")


def edits_here(patch: Patch) -> list[Edit]:
    return [edit for edit in patch.edits if torch_matches(edit.range)]


def parse_options(patch: Patch, given: Mapping[str, Any]) -> Any:
    valid = [field.name for field in dataclasses.fields(patch.options)] if patch.options else []
    if unknown := sorted(set(given) - set(valid)):
        raise ValueError(
            f"{patch.name} has no option {', '.join(unknown)}; its options: {', '.join(valid) or 'none'}"
        )
    return patch.options(**given) if patch.options else None
