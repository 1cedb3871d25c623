"""Whether one demand holds on one release."""

import re
from dataclasses import dataclass, replace

from compat._check import entries, signatures
from compat._check.resolve import Member, Missing, Torch
from compat._check.uses import Arguments, Demand, Reference


@dataclass(frozen=True)
class Break:
    reference: Reference
    # Follows the name, as in "takes no argument verbose".
    problem: str
    # Whether the name itself is what is missing.
    is_missing: bool = False
    # It counts only if another release lets the same code pass, as the index may not know all that is taken.
    needs_contrast: bool = False


@dataclass(frozen=True)
class Verdict:
    broken: Break | None = None
    is_resolved: bool = True


HOLDS, CANNOT_TELL = Verdict(), Verdict(is_resolved=False)

# Other builds of torch have more C functions and process groups, and a device's package adds its own name.
_MAY_BE_ADDED = re.compile(
    r"^torch\._C\.|\.(ProcessGroup[A-Z]+|gcu|hpu|mlu|musa|neuron|npu|sdaa|supa|tpu|xla)$"
)


def verdict_on(demand: Demand, torch: Torch, others: list[Torch]) -> Verdict:
    if demand.bound and isinstance(torch.resolve(demand.bound), Missing):
        return CANNOT_TELL
    found = torch.resolve(demand.reference)
    if isinstance(found, Missing):
        is_created = demand.assigns and found.reference == demand.reference
        if is_created and torch.entry(found.owner, entries.FROZEN) is None:
            return HOLDS
        may_be_added = bool(_MAY_BE_ADDED.search(f"{found.owner}.{str(found.reference).rpartition('.')[2]}"))
        return Verdict(Break(found.reference, "is missing", is_missing=True, needs_contrast=may_be_added))
    if found is None:
        return CANNOT_TELL
    if demand.call is None:
        return HOLDS
    if found.kind == entries.OPERATOR and demand.call.keywords:
        return _operator_verdict(demand.reference, demand.call, found, others)
    parameters, call = _parameters(demand, demand.call, found, torch)
    if parameters == entries.REMOVED:
        return Verdict(Break(demand.reference, "raises that it was removed"))
    if parameters == entries.UNKNOWN or not (
        problem := signatures.misfit(signatures.split(parameters), call)
    ):
        return HOLDS
    return Verdict(Break(demand.reference, problem, needs_contrast=parameters.startswith(entries.DECORATED)))


def _parameters(demand: Demand, call: Arguments, found: Member, torch: Torch) -> tuple[str, Arguments]:
    """What the callee takes and what it is given, with `self` in both or in neither."""
    if found.kind == entries.CLASS:
        return torch.constructor(found.namespace), call
    if found.name == "__init__":
        owner = torch.resolve(demand.reference.parent())
        if not isinstance(owner, Member) or owner.kind != entries.CLASS:
            return entries.UNKNOWN, call
        if not (demand.on_instance or call.positional):
            return "self,**others", call
        given = call if demand.on_instance else replace(call, positional=call.positional - 1)
        return torch.constructor(owner.namespace), given
    if demand.on_instance and signatures.split(found.parameters)[:1] == ["self"]:
        return found.parameters, replace(call, positional=call.positional + 1)
    return found.parameters, call


def _operator_verdict(reference: Reference, call: Arguments, found: Member, others: list[Torch]) -> Verdict:
    """Python's binding takes more names than the operator has, so only another release's count."""
    elsewhere = [other.resolve(reference) for other in others]
    known = {name for member in elsewhere if isinstance(member, Member) for name in member.operator_arguments}
    lacking = [name for name in call.keywords if name in known - found.operator_arguments - {"out"}]
    return Verdict(Break(reference, f"takes no argument {', '.join(lacking)}")) if lacking else HOLDS
