"""Where a name lives in a release that lacks it at the path that the code uses."""

from compat._check import entries, signatures
from compat._check.resolve import Member, Torch
from compat._check.uses import Reference


def home_of(reference: Reference, lacking: Torch, having: Torch) -> str:
    """Empty unless one definition is plainly the same: a common name proves nothing."""
    known = having.resolve(reference)
    if not isinstance(known, Member):
        return ""
    if known.kind == entries.MODULE:
        return _home_of_module(known.namespace, lacking, having)
    if not known.defined_in or having.entry(known.owner, entries.BASES) is not None:
        return ""
    name = known.name
    holders = [Member(module, name, entry) for module, entry in lacking.index.holders(lacking.release, name)]
    holders = [holder for holder in holders if holder.kind == known.kind]
    traits = _traits(known, having)
    holders = [holder for holder in holders if 2 * len(traits & _traits(holder, lacking)) >= len(traits)]
    origins = {holder.defined_in for holder in holders}
    if known.defined_in not in origins:
        # A definition that stood beside ours in the other release is a namesake.
        origins -= {
            Member("", name, entry).defined_in for _, entry in having.index.holders(having.release, name)
        }
        if len(origins) != 1:
            return ""
    origin = known.defined_in if known.defined_in in origins else origins.pop()
    modules = [holder.owner for holder in holders if holder.defined_in == origin]
    # The shortest package that exports it, not a module that happens to import it.
    exporters = [module for module in modules if f"{origin}.".startswith(f"{module}.")]
    return f"{min(exporters, key=len)}.{name}" if exporters else ""


def _traits(member: Member, torch: Torch) -> set[str]:
    """The names of the parameters, which tell a definition from a namesake."""
    parameters = torch.constructor(member.namespace) if member.kind == entries.CLASS else member.parameters
    return {word.strip("*=") for word in signatures.split(parameters)}


def _home_of_module(module: str, lacking: Torch, having: Torch) -> str:
    def definitions(torch: Torch, namespace: str) -> set[str]:
        names = torch.index.namespaces.get(namespace, {})
        members = (Member(namespace, name, torch.entry(namespace, name) or "") for name in names)
        return {member.name for member in members if member.defined_in == namespace}

    if lacking.entry(entries.IMPORTABLE, module):
        return module  # the path was only another name for it
    wanted, last_part = definitions(having, module), module.rpartition(".")[2].strip("_")
    candidates = [
        path
        for path in lacking.index.namespaces[entries.IMPORTABLE]
        if path.rpartition(".")[2].strip("_") == last_part
        and not having.entry(entries.IMPORTABLE, path)
        and 2 * len(wanted & definitions(lacking, path)) > len(wanted)
    ]
    return candidates[0] if len(candidates) == 1 else ""
