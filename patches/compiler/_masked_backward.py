"""A second backward graph, in which flags force the gradients from missing tangents to zero.

One graph serves every set of missing tangents. It keeps all ops, so its collectives, its random draws and its
inputs are those of the first. It is traced anew from plain data, as a graph from the disk cache has no other.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import get_metrics_context
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.traceback import preserve_node_meta

from compat.patches.compiler._gradient_flow import Masks, Tangents
from compat.patches.compiler._stored_graph import StoredGraph, TensorLayout, bindings

# Inductor takes an input by any other name for a saved value, whose address a CUDA graph may fix.
_FLAGS = "tangents_missing"


def _zero_if(value: torch.Tensor, flags: torch.Tensor, index: int) -> torch.Tensor:
    return torch.where(flags[index].to(value.device), 0, value)


def add_masks(module: GraphModule, masks: Masks, flags: torch.Tensor | None = None) -> GraphModule:
    """The flags are in the order of `masks.sources()`. They are a last input, unless they are given."""
    graph, nodes = module.graph, list(module.graph.nodes)
    index = {sources: place for place, sources in enumerate(masks.sources())}
    first_call = next(node for node in nodes if node.op != "placeholder")
    with graph.inserting_before(first_call):
        if flags is None:
            given = graph.placeholder(_FLAGS)
        else:
            module.register_buffer(_FLAGS, flags)
            given = graph.get_attr(_FLAGS)
    for place, sources in masks.values.items():
        value: Node = nodes[place]
        readers = list(value.users)
        with graph.inserting_after(value):
            masked = graph.call_function(_zero_if, (value, given, index[sources]))
        for reader in readers:
            reader.replace_input_with(value, masked)
    for place, values in masks.loops.items():
        from compat.long_context._chunk.editing import zero_values

        zero_values(nodes[place], given, len(index), {value: index[values[value]] for value in values})
    module.recompile()
    return module


def _device(layouts: Sequence[Any]) -> torch.device:
    devices = [layout.device for layout in layouts if isinstance(layout, TensorLayout)]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def make_flags(masks: Masks, layouts: Sequence[Any], missing: Tangents) -> torch.Tensor:
    return torch.tensor([sources <= missing for sources in masks.sources()], device=_device(layouts))


class _Variant(NamedTuple):
    run: Callable[..., Any]
    constants: list[Any]
    accepts: Callable[[list[int]], bool]


class MaskedBackward:
    def __init__(
        self, graph: StoredGraph, layouts: list[Any], masks: Masks, compiler: Callable[..., Any], name: Any
    ) -> None:
        self.graph, self.layouts, self.masks, self.compiler, self.name = graph, layouts, masks, compiler, name
        self.bindings = bindings(layouts)
        self.variants: list[_Variant] = []
        # Copying them to a GPU waits for it, so that is done once.
        self.flags = functools.lru_cache(maxsize=1024)(functools.partial(make_flags, masks, layouts))

    def for_call(self, args: Sequence[Any], metadata: Any) -> Callable[..., Any]:
        """What takes these arguments, and then the flags."""
        values = [binding.value(args) for binding in self.bindings.values()]
        # Torch takes a symbol to be 2 or more.
        free = [value for value in values if value >= 2]
        constants: list[Any] = [min(value, 2) for value in values]
        pairs = zip(args, self.layouts, strict=True)
        constants += [arg for arg, layout in pairs if layout is None and isinstance(arg, int | float)]
        for variant in self.variants:
            if variant.constants == constants and variant.accepts(free):
                return variant.run
        run, accepts = self._compile(args, values, metadata)
        self.variants.append(_Variant(run, constants, accepts))
        return run

    @torch._dynamo.disable
    def _compile(self, args: Sequence[Any], values: list[int], metadata: Any) -> tuple[Any, Any]:
        shape_env = ShapeEnv(duck_shape=False)
        mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
        examples, symbols = self._examples(args, values, mode)
        masked = add_masks(self.graph.load(), self.masks)
        context = TracingContext(mode)
        context.fw_metadata = copy.copy(metadata)
        with (
            tracing(context),
            compile_context(CompileContext(self.name)),
            get_metrics_context(),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            with mode, preserve_node_meta(), enable_python_dispatcher():
                traced = make_fx(lambda *inputs: Interpreter(masked).run(*inputs))(*examples)
            inputs = (module.graph.find_nodes(op="placeholder") for module in (traced, masked))
            for new, old in zip(*inputs, strict=True):
                new._rename(old.name)
                new.target = new.name
            traced.recompile()
            run = self.compiler(traced, examples)
        guards = shape_env.produce_guards_expression(symbols)
        return run, lambda sizes: not guards or shape_env.evaluate_guards_expression(guards, sizes)

    def _examples(self, args: Sequence[Any], values: list[int], mode: Any) -> tuple[list[Any], list[Any]]:
        """Fake inputs with new symbols, and those symbols."""
        shape_env, hints = mode.shape_env, dict(zip(self.bindings, map(sympy.Integer, values), strict=True))
        renamed, symbols, numbers = dict(hints), [], {}
        for old, value in zip(self.bindings, values, strict=True):
            if value >= 2:
                source = ConstantSource(str(old))
                renamed[old] = shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)
                numbers[old] = shape_env.create_symintnode(renamed[old], hint=value, source=source)
                symbols.append(numbers[old])

        def number(old: Any) -> Any:
            if isinstance(old, int) or old in numbers:
                return numbers.get(old, old)
            return shape_env.create_symintnode(old.xreplace(renamed), hint=int(old.xreplace(hints)))

        def example(arg: Any, layout: Any) -> Any:
            if not isinstance(layout, TensorLayout):
                return arg if layout is None else number(layout)
            shape, stride = list(map(number, layout.shape)), list(map(number, layout.stride))
            if layout.offset == 0:
                return torch.empty_strided(shape, stride, dtype=layout.dtype, device=layout.device)
            offset = number(layout.offset)
            span = offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
            return torch.empty(span, dtype=layout.dtype, device=layout.device).as_strided(
                shape, stride, offset
            )

        with mode:
            flags = torch.empty(len(self.masks.sources()), dtype=torch.bool, device=_device(self.layouts))
            return [*map(example, args, self.layouts), flags], symbols
