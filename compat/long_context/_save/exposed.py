"""Keep the backward from reading tensors that the caller may have changed since the forward.

Callers may overwrite any input or output that autograd does not save, even through `.data`, which nothing
detects. So the backward gets a copy of such a tensor, or the values made from it are saved.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch.fx import Node, map_arg

from compat._graph import hints, ops, read
from compat.long_context._save.verdict import Verdict


def _is_dense(node: Node) -> bool:
    """Whether a clone has the same strides."""
    value = node.meta["val"]
    strides = zip(hints.shape(node), value.stride(), value.clone().stride(), strict=True)
    return all(size == 1 or hints.of(own) == hints.of(cloned) for size, own, cloned in strides)


def protect_inputs(
    forward: Sequence[Node], verdicts: Mapping[Node, Verdict], steady: Collection[Node]
) -> dict[Node, Verdict]:
    """The verdicts, with the readers of each such input saved, or the input copied if that is smaller."""
    in_forward = set(forward)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in forward[0].graph.nodes:
        for source in [] if ops.is_view(node) else node.all_input_nodes:
            readers[ops.base_of(source)].append(node)
    mutated = {ops.base_of(n.all_input_nodes[0]) for n in forward[0].graph.nodes if read.is_mutation(n)}
    saved_by_autograd = {
        ops.uncast(value)
        for value, nodes in readers.items()
        if any(node not in in_forward and node.op != "output" for node in nodes)
    }
    # Autograd saves the indices only if the table is being trained, and then it is as steady as any weight.
    lookups = [read.operands(node) for node in forward if read.op_name(node) == "embedding"]
    saved_by_autograd |= {ops.uncast(table) for table, ids in lookups if ops.uncast(ids) in saved_by_autograd}
    saved_by_autograd.update(steady)

    verdicts = dict(verdicts)
    for value, nodes in readers.items():
        is_exposed = value.op == "placeholder" and read.tensors(value) and value not in saved_by_autograd
        rebuilt = [node for node in nodes if verdicts.get(node) is Verdict.RECOMPUTE]
        if value in mutated:
            ours = [node for node in nodes if node in in_forward and "recompute" not in node.meta]
            verdicts.update(dict.fromkeys(ours, Verdict.SAVE))
        elif is_exposed and rebuilt:
            is_cheaper = hints.nbytes(value) <= sum(map(hints.nbytes, rebuilt))
            if is_cheaper and all(map(ops.is_pure, nodes)) and _is_dense(value):
                verdicts[value] = Verdict.COPY
            else:
                verdicts.update(dict.fromkeys(rebuilt, Verdict.SAVE))
    return verdicts


def save_copies(saved: Sequence[Node], inputs: Collection[Node], result_count: int) -> list[Node]:
    """Make the graph read a clone of each of these inputs, and of each result, that the backward needs."""
    if not saved:
        return []
    results = {ops.base_of(node) for node in read.outputs(saved[0].graph, result_count)}
    # An input that is also returned is as exposed as any other input, and no more.
    exposed = {*inputs, *(node for node in results if node.op == "call_function" and read.tensors(node))}
    bases = dict.fromkeys(map(ops.base_of, saved))
    copies = {value: _read_from_copy(value, result_count) for value in bases if value in exposed}
    return [copies.get(node, node) for node in saved]


def _read_from_copy(value: Node, result_count: int) -> Node:
    from torch.utils.checkpoint import CheckpointPolicy  # slow to import, and `import compat` gets here

    if not _is_dense(value):
        raise NotImplementedError(f"the result {value.name} would be saved, and a copy has other strides")
    graph = value.graph
    (output,) = graph.find_nodes(op="output")
    with graph.inserting_after(
        graph.find_nodes(op="placeholder")[-1] if value.op == "placeholder" else value
    ):
        copy = graph.call_function(torch.ops.aten.clone.default, (value,))
    copy.meta.update(val=value.meta["val"].clone(), recompute=CheckpointPolicy.MUST_SAVE)
    for user in [user for user in value.users if user is not copy]:
        user.replace_input_with(value, copy)

    @functools.cache
    def of_original(node: Node) -> Node:
        """The same view, of the original."""
        if node is copy:
            return value
        return graph.node_copy(node, of_original) if ops.base_of(node) is copy else node

    returned = output.args[0]
    with graph.inserting_before(output):
        output.args = ([*map_arg(returned[:result_count], of_original), *returned[result_count:]],)
    _update_views(copy)
    return copy


def _update_views(base: Node) -> None:
    """Torch lets the backward overwrite a saved value only if its fake shares no storage with a result."""
    for view in filter(ops.is_view, base.users):
        args, kwargs = map_arg((view.args, view.kwargs), lambda source: source.meta["val"])
        view.meta["val"] = view.target(*args, **kwargs)  # type: ignore[operator]
        _update_views(view)
