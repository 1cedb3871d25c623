"""Wraps the user's backend so that its graphs do not keep gathered weights."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.backends.registry import lookup_backend
from torch._functorch import partitioners

from compat._backends import backend_for
from compat.zero3._deepspeed import is_placeholder
from compat.zero3._directory import look_up
from compat.zero3._fallback import IN_PLACE
from compat.zero3._ops import gather
from compat.zero3._recompute import inductor_passes, mark_for_recompute, split_distant_uses
from compat.zero3._refusals import unsupported

Backend = Callable[..., Callable[..., Any]]

# These use a tensor only for its dtype and device, which a partitioned parameter still has.
_METADATA_METHODS = {"new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}


def compiler_for(
    reuse_distance: int, /, backend: str | Backend | None = None, **arguments: Any
) -> Callable[[Any], Any]:
    """`torch.compile` with these arguments, as a function of what to compile."""
    backend = "inductor" if backend is None else backend
    inner: Backend
    if backend == "inductor":
        inner = _inductor(reuse_distance, arguments)
    elif backend == "aot_eager":
        inner = _aot_eager(reuse_distance)
    elif backend == "eager":
        inner = _eager
    elif backend == "cudagraphs":
        raise unsupported("CUDA graphs (backend='cudagraphs')")
    else:
        inner = _other(reuse_distance, backend)

    def compat_zero3(graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        _check_graph(graph, inputs)
        escaping = list(_escaping_weights(graph))
        return _adopting(inner(graph, inputs, **settings), escaping)

    return functools.partial(torch.compile, backend=compat_zero3, **arguments)


def _inductor(reuse_distance: int, arguments: dict[str, Any]) -> Backend:
    inductor = backend_for(arguments)
    configured = dict(inductor.config)

    def setting(name: str) -> Any:
        return configured.get(name, functools.reduce(getattr, name.split("."), torch._inductor.config))

    def check() -> None:
        # Both would run the gathers once and reuse the result.
        if setting("triton.cudagraphs"):
            raise unsupported("CUDA graphs: use mode='default' or 'max-autotune-no-cudagraphs'")
        if setting("freezing"):
            raise unsupported("Inductor's freezing")

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        check()
        inductor.config.update(inductor_passes(setting, reuse_distance))
        return inductor(graph, inputs)

    check()
    return backend


def _partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    mark_for_recompute(joint.graph)
    return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)


def _aot_eager(reuse_distance: int) -> Backend:
    def run_as_is(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        split_distant_uses(graph.graph, reuse_distance)
        graph.recompile()
        return boxed_nop(graph, inputs)

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        settings: dict[str, Any] = {"partition_fn": _partition, "keep_inference_input_mutations": True}
        return aot_autograd(fw_compiler=run_as_is, **settings)(graph, inputs)

    return backend


def _read(anchor: torch.Tensor, *_: object) -> torch.Tensor:
    weight, supplier = look_up(anchor)
    return supplier.read(weight)


def _eager(graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
    for module, node in list(_gathers(graph)):
        node.target = _read
        module.recompile()
    return graph.forward


def _other(reuse_distance: int, name_or_backend: str | Backend) -> Backend:
    inner: Backend = lookup_backend(name_or_backend)
    warnings.warn(
        f"compat.zero3: the backend {name_or_backend!r} may keep every gathered weight until backward, "
        "unless it calls Inductor. Check handle.stats().peak_gathered_bytes.",
        stacklevel=4,
    )

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        passes = inductor_passes(functools.partial(getattr, torch._inductor.config), reuse_distance)
        with torch._inductor.config.patch(passes):
            return inner(graph, inputs, **settings)

    return backend


def _gathers(graph: torch.fx.GraphModule) -> Iterator[tuple[torch.fx.GraphModule, torch.fx.Node]]:
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from ((module, node) for node in module.graph.nodes if node.target is gather)


def _check_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    for _, node in _gathers(graph):
        value = node.meta["example_value"]
        if not value.is_inference() and value._version:
            raise unsupported(IN_PLACE)
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if is_placeholder(value) and _values_are_used(node):
            raise unsupported(
                f"computing with a partitioned parameter ({node.name}) that was reached through parameters() "
                "or a stored reference, where it is empty: read it as an attribute of its module"
            )


def _values_are_used(node: torch.fx.Node) -> bool:
    def needs_values(user: torch.fx.Node) -> bool:
        if user.target in ("to", "type_as"):
            return user.args[0] is node
        if user.target in ("detach", getattr(torch._C._autograd, "_get_data_attr", None)):
            return _values_are_used(user)
        return user.op != "output" and user.target not in _METADATA_METHODS

    return any(map(needs_values, node.users))


def _escaping_weights(graph: torch.fx.GraphModule) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Outputs that are gathered weights or views of them: the output's place, its anchor's, and its fake."""
    placeholders = list(graph.graph.find_nodes(op="placeholder"))
    anchors = {
        node.meta["example_value"].untyped_storage()._cdata: placeholders.index(node.args[0])
        for node in graph.graph.nodes
        if node.target is gather and node.args[0] in placeholders
    }
    for position, node in enumerate(graph.graph.find_nodes(op="output")[0].args[0]):
        fake = node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None
        if isinstance(fake, torch.Tensor) and torch._C._has_storage(fake):
            anchor = anchors.get(fake.untyped_storage()._cdata)
            if anchor is not None and all(type(number) is int for number in _layout(fake)):
                yield position, anchor, fake


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


def _adopting(compiled: Callable[..., Any], escaping: list[tuple[int, int, torch.Tensor]]) -> Any:
    """Hand weights that leave at a graph break to the fallback, so eager code does not keep them either."""
    if not escaping:
        return compiled
    expected = [(output, anchor, _layout(fake)) for output, anchor, fake in escaping]

    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        for output, anchor, layout in expected:
            weight, supplier = look_up(inputs[anchor])
            if _layout(outputs[output]) == layout and not weight.resident:
                supplier.adopt(outputs[output], weight)
        return outputs

    return run
