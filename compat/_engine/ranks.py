"""Check that all ranks run the same patches."""

from typing import Any

from compat._engine import registry, versions
from compat._engine.errors import PatchError
from compat._engine.report import State


def _description() -> dict[str, str]:
    described = {"torch": versions.installed_torch(), "torch-compat-shim": versions.__version__}
    for name, entry in registry.status().items():
        if entry.state in (
            State.APPLIED,
            State.PENDING,
        ):  # ranks may import torch's modules at different times
            details = [f"{option}={value!r}" for option, value in entry.options.items()]
            details += [f"version {version}" for version in [registry.patches[name].version] if version]
            described[name] = f"on ({', '.join(details)})" if details else "on"
        elif entry.state in (State.FAILED, State.DISPLACED):
            described[name] = str(entry.state)
    return described


def check_ranks(group: Any = None) -> None:
    """A collective: every rank raises `PatchError` if patches, options or versions differ."""
    import torch.distributed as dist

    if not dist.is_initialized():
        raise PatchError("check_ranks needs a process group: call torch.distributed.init_process_group first")
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    gathered: list[Any] = [None] * len(ranks)
    dist.all_gather_object(gathered, _description(), group)
    first = gathered[0]
    differences = [
        f"{name}: {theirs.get(name, 'off')} on rank {rank}, but {first.get(name, 'off')} on rank {ranks[0]}"
        for rank, theirs in zip(ranks, gathered, strict=True)
        for name in sorted({*first, *theirs})
        if theirs.get(name) != first.get(name)
    ]
    if differences:
        raise PatchError("\n".join(["the ranks disagree:", *differences]))
