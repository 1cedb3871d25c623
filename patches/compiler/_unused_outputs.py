"""Let a compiled graph's autograd node see which outputs got no gradient, and answer as eager does."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta, SubclassCreationMeta
from torch._guards import CompileContext
from torch.fx import GraphModule, Node, Proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import _disable_current_modes

from compat._engine.outcomes import mattered, unmended
from compat._engine.versions import torch_matches
from compat.patches.compiler._gradient_flow import Masks, Tangents, analyse
from compat.patches.compiler._missing_gradients import Reducers, prepare_for_none
from compat.patches.compiler._stored_graph import StoredGraph, layout_of

_NAME = "unused_output"
_BEFORE_2_7 = torch_matches("<2.7")
_OWN_MEMORY = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)


class BackwardFacts:
    """What is known of a backward once it is compiled. It goes into the disk cache with its graph."""

    def __init__(self) -> None:
        self.output_sources: list[Tangents | None] = []
        self.input_readers: list[Tangents | None] = []
        self.masks = Masks()
        self.graph: StoredGraph | None = None
        self.layouts: list[Any] = []

    def read(self, module: GraphModule, examples: Sequence[Any]) -> None:
        self.output_sources, self.input_readers, self.masks = analyse(module.graph)
        if self.masks.sources():
            self.graph, self.layouts = StoredGraph(module), list(map(layout_of, examples))


def _tangent_places(metadata: Any) -> list[int]:
    """The places of the autograd node's outputs whose gradients the backward graph takes."""
    updated = [metadata.input_info[index] for index in metadata.mutated_inp_runtime_indices]
    takes = [info.mutates_data and info.requires_grad for info in updated]
    takes += [
        info.output_type in _OWN_MEMORY
        and issubclass(info.raw_type, torch.Tensor)
        and getattr(info, "requires_grad_for_backward", info.requires_grad)
        for info in metadata.output_info
    ]
    takes += [True] * metadata.num_intermediate_bases
    return [place for place, is_taken in enumerate(takes) if is_taken]


def _tensor_count(meta: Any) -> int:
    if isinstance(meta, SubclassCreationMeta):
        return sum(map(_tensor_count, meta.attrs.values()))
    return isinstance(meta, PlainTensorMeta)


def _tangents_by_place(metadata: Any) -> dict[int, list[int]]:
    """A tensor subclass has a tangent for each of its plain tensors."""
    numbers = itertools.count()
    pairs = zip(_tangent_places(metadata), metadata.subclass_tangent_meta, strict=False)
    return {place: list(itertools.islice(numbers, _tensor_count(meta))) for place, meta in pairs}


class UnusedOutputs:
    """Takes over the static methods of one graph's `CompiledFunction`."""

    def __init__(self, function: Any, facts: BackwardFacts, compiler: Callable[..., Any]) -> None:
        self.function, self.facts, self.compiler = function, facts, compiler
        self.tangents = _tangents_by_place(function.metadata)
        self.compile_id = CompileContext.current_compile_id()
        self.is_boxed = getattr(function, "boxed_grads_call", False)
        self.tensor_inputs: list[int] = []
        self.reducers = Reducers()
        names = ("forward", "backward", "_backward_impl", "_compiled_autograd_key")
        self.stock = {name: getattr(function, name) for name in names}
        function.forward = staticmethod(self._forward)
        function.backward = staticmethod(self._backward)
        function._backward_impl = staticmethod(self._backward_impl)
        function._compiled_autograd_key = staticmethod(self._compiled_autograd_key)
        function.unused_outputs = self

    def _forward(self, ctx: Any, *args: Any) -> Any:
        outputs = self.stock["forward"](ctx, *args)
        ctx.zeros, ctx.missing = {}, frozenset()
        for place in self.tangents:
            output = outputs[place]
            if output.is_nested or output.layout is not torch.strided:
                ctx.zeros = {}  # only torch can make those
                return outputs
            ctx.zeros[place] = output.shape, output.dtype, output.device
        if not self.tensor_inputs:
            self.tensor_inputs = [place for place, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        ctx.set_materialize_grads(False)
        return outputs

    def _backward(self, ctx: Any, *args: Any) -> Any:
        if _BEFORE_2_7 and ctx._is_compiled_autograd_tracing():
            tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
            proxies = [arg if arg is None else get_proxy_slot(arg, tracer).proxy for arg in args]
            return self.inline(ctx, proxies, lambda: self.stock["backward"](ctx, *args))
        given: Any = args[0] if self.is_boxed else args
        places = [place for place in ctx.zeros if given[place] is None]
        missing = ctx.missing = self._tangents_at(places)
        if not missing:
            return self.stock["backward"](ctx, *args)
        given = given if self.is_boxed else list(given)
        for place in places:
            shape, dtype, device = ctx.zeros[place]
            given[place] = torch.zeros(shape, dtype=dtype, device=device)
        gradients = self.stock["backward"](ctx, *(args if self.is_boxed else given))
        return self._without_unreached(ctx, gradients, missing)

    def needs_input(self, ctx: Any, place: int) -> bool:
        """Whether the backward that has just run made use of its input at this place."""
        readers = self.facts.input_readers[place] if self.facts.input_readers else None
        return readers is None or not readers <= ctx.missing

    def _tangents_at(self, places: list[int]) -> Tangents:
        return frozenset(number for place in places for number in self.tangents[place])

    def _backward_impl(self, ctx: Any, all_args: list[Any]) -> Any:
        stock = self.stock["_backward_impl"]
        if not ctx.missing:
            return stock(ctx, all_args)
        # Torch still checks the call and compiles its own backward, on which its cache counts.
        names = stock.__globals__ | {
            "call_func_at_runtime_with_args": functools.partial(self._run, ctx.missing)
        }
        return FunctionType(stock.__code__, names, closure=stock.__closure__)(ctx, all_args)

    def _run(self, missing: Tangents, compiled: Any, args: list[Any], **options: Any) -> Any:
        if any(sources <= missing for sources in self._masked_sources):
            try:
                compiled = self._masked.for_call(args, self._graph_metadata())
            except Exception as error:
                # Torch's backward differs only by NaN, which no job overlooks, and may well have none.
                self._masked_sources = []
                unmended(
                    _NAME, f"an unused result may make gradients NaN, so detach it. Compiling gave {error!r}"
                )
            else:
                args.append(self._masked.flags(missing))
        return runtime_wrappers.call_func_at_runtime_with_args(compiled, args, **options)

    def _graph_metadata(self) -> Any:
        subclasses = self.function.maybe_subclass_metadata
        metadata = copy.copy(subclasses.fw_metadata if subclasses else self.function.metadata)
        metadata.bw_donated_idxs = self.function.metadata.bw_donated_idxs
        return metadata

    @functools.cached_property
    def _masked_sources(self) -> list[Tangents]:
        return self.facts.masks.sources()

    @functools.cached_property
    def _masked(self) -> Any:
        from compat.patches.compiler._masked_backward import MaskedBackward

        facts = self.facts
        assert facts.graph is not None
        return MaskedBackward(facts.graph, facts.layouts, facts.masks, self.compiler, self.compile_id)

    def _without_unreached(self, ctx: Any, gradients: Sequence[Any], missing: Tangents) -> tuple[Any, ...]:
        result = list(gradients)
        if unreached := [place for place in self._unreached(missing) if gradients[place] is not None]:
            edges = dict(zip(self.tensor_inputs, ctx.next_functions, strict=True))
            cleared: set[Any] = set()
            for place in unreached:
                if prepare_for_none(edges[place][0], cleared, self.reducers):
                    mattered(
                        _NAME, "what only an unused result of compiled code needs would have got a gradient"
                    )
                    result[place] = None
                else:
                    result[place] = _zeros_like(result[place])
        return tuple(result)

    def _unreached(self, missing: Tangents) -> list[int]:
        """The places of the node's inputs that only these outputs depend on."""
        is_unreached = [sources is not None and sources <= missing for sources in self.facts.output_sources]
        if (subclasses := self.function.maybe_subclass_metadata) and is_unreached:
            is_unreached = [
                all(is_unreached[i] for i in _parts(meta)) for meta in subclasses.grad_input_metas
            ]
        return [place for place, holds in enumerate(is_unreached) if holds]

    def _compiled_autograd_key(self, ctx: Any) -> Any:
        ctx.set_materialize_grads(True)  # only torch can make zeros whose size varies in its graph
        return self.stock["_compiled_autograd_key"](ctx)

    def inline(self, ctx: Any, proxies: Sequence[Any], copy_backward: Callable[[], Any]) -> Any:
        """Have compiled autograd copy the right backward into its graph. `proxies` are the gradients."""
        from compat.patches.compiler._masked_backward import add_masks, make_flags

        missing = self._tangents_at([place for place in ctx.zeros if _makes_zeros(proxies[place].node)])
        if not missing:
            return copy_backward()
        facts, info = self.facts, self.function._lazy_backward_info
        if not facts.output_sources:
            facts.read(info.bw_module, info.placeholder_list)
        with contextlib.ExitStack() as stack:
            if facts.graph is not None and any(sources <= missing for sources in facts.masks.sources()):
                with _disable_current_modes():
                    flags = make_flags(facts.masks, facts.layouts, missing)
                masked = add_masks(facts.graph.load(), facts.masks, flags)
                # The graph's home depends on the release, and on whether it came from the cache.
                homes = (
                    (info, "bw_module", masked),
                    (info, "bw_module_fn", lambda: masked),
                    (ctx, "_bw_module", masked),
                )
                for owner, name, value in homes:
                    if hasattr(owner, name):
                        stack.enter_context(mock.patch.object(owner, name, value))
            return self._without_unreached(ctx, copy_backward(), missing)


def _makes_zeros(node: Node) -> bool:
    return getattr(node.target, "__name__", "").partition(".")[0] == "zeros"


def _zeros_like(gradient: Any) -> Any:
    if isinstance(gradient, Proxy):
        return gradient.tracer.create_proxy("call_function", torch.zeros_like, (gradient,), {})
    return torch.zeros_like(gradient)


def _parts(meta: Any) -> list[int]:
    """The places of a gradient's plain tensors among the backward graph's outputs."""
    if isinstance(meta, PlainTensorMeta):
        return [meta.unwrapped_idx]
    return list(range(meta.flat_tensor_start_idx, meta.flat_tensor_start_idx + _tensor_count(meta)))
