"""Turn a program's steps into a function of one chunk, compiled once for chunks of any length."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from compat._engine.versions import torch_matches
from compat.long_context import _gpu_kernels
from compat.long_context._chunk.program import (
    CHUNK_LENGTH,
    Constant,
    Device,
    Input,
    Program,
    Size,
    Term,
    Value,
    decode,
)

Body = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# The graph around the loop may be captured as a CUDA graph, and captures cannot nest. It is padded already.
_INDUCTOR_OPTIONS = {"triton.cudagraphs": False, "shape_padding": False}


class _Layout(NamedTuple):
    """A tensor as the body gets it. Strides that vary are variables too, numbered after the program's."""

    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device


class _Given(NamedTuple):
    """What is known of a tensor in one call."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Variant(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    # Whether the guards that compiling added hold for these values of the free variables.
    accepts: Callable[[Sequence[int]], bool]


def graph_of(program: Program, variables: Sequence[int | None]) -> GraphModule:
    """Takes the variables that are None, and then the inputs."""
    graph = Graph()
    known = [
        Proxy(graph.placeholder(f"size_{i}")) if value is None else value for i, value in enumerate(variables)
    ]
    values = [graph.placeholder(f"input_{number}") for number in range(len(program.inputs))]

    @functools.cache
    def evaluate(size: Size) -> Any:
        result = size.of(known)
        return result.node if isinstance(result, Proxy) else result

    def resolve(item: Any) -> Any:
        match item:
            case Value(number):
                return values[number]
            case Size():
                return evaluate(item)
            case Constant():
                return item.value
            case Device(name):
                return torch.device(name)
            case tuple():
                return [resolve(part) for part in item]
        return item

    for step in program.steps:
        target = operator.getitem if step.op == "getitem" else operator.attrgetter(step.op)(torch.ops)
        kwargs = {name: resolve(item) for name, item in step.kwargs}
        values.append(graph.call_function(target, tuple(resolve(step.args)), kwargs))
    graph.output(tuple(resolve(program.results)))
    return GraphModule({}, graph)


def _compile(
    program: Program, layouts: Sequence[_Layout], fixed: Sequence[int | None], values: Sequence[int]
) -> _Variant:
    graph = graph_of(program, fixed)
    if not program.use_inductor:
        return _Variant(graph, lambda sizes: True)
    shape_env = ShapeEnv()

    def symbol(index: int) -> Any:
        source = ConstantSource(f"size_{index}")
        expression = shape_env.create_symbol(values[index], source, DimDynamic.DYNAMIC)
        return shape_env.create_symintnode(expression, hint=values[index], source=source)

    variables = [symbol(index) if value is None else value for index, value in enumerate(fixed)]
    symbols: Any = [variable for variable, value in zip(variables, fixed, strict=True) if value is None]
    with FakeTensorMode(shape_env=shape_env) as mode:
        examples = [
            torch.empty_strided(
                *([size.of(variables) for size in sizes] for sizes in shapes), dtype=dtype, device=device
            )
            for *shapes, dtype, device in layouts
        ]
    # Inductor's disk cache serves only graphs whose guards it can hand to a tracing context.
    # Before 2.8, a hit in it raises outside a metrics context.
    metrics = get_metrics_context() if torch_matches("<2.8") else contextlib.nullcontext()
    with _gpu_kernels.mended(), tracing(TracingContext(mode)), metrics:
        run = torch._inductor.compile(graph, [*symbols, *examples], dict(_INDUCTOR_OPTIONS))
    guards = shape_env.produce_guards_expression(symbols)
    return _Variant(run, lambda sizes: not guards or shape_env.evaluate_guards_expression(guards, sizes))


class _Cache:
    """Equal blocks have equal programs, so they share what is compiled."""

    def __init__(self) -> None:
        self.variants = functools.lru_cache(maxsize=1024)(self._new_list)
        # Finding the variant takes longer than a short chunk does on a GPU, and each block would repeat it.
        self.bodies = functools.lru_cache(maxsize=256)(_find_bodies)

    def _new_list(self, *key: Any) -> list[_Variant]:
        # `torch.compiler.reset()` calls `reset` on these, and forgets them.
        eval_frame.cached_backends[id(self)] = self  # type: ignore[assignment]
        return []

    def reset(self) -> None:
        self.variants.cache_clear()
        self.bodies.cache_clear()


def _constant(number: int) -> Size:
    return Size((Term(number),))


def _layout(tensor: _Given, declared: Input, tokens: Size, values: list[int]) -> _Layout:
    """Of the whole tensor with its window unflattened. Appends the strides that vary to `values`."""
    shape = list(declared.shape)
    if window := declared.window:
        missing = window.lead + window.trail
        shape[window.dim : window.dim + 1] = window.outer, Size((*tokens.terms, Term(-missing))), window.inner
    # A stride varies if it steps over a dimension that does. What it is a multiple of helps to vectorize.
    varying = [dim for dim, size in enumerate(shape) if any(term.variables for term in size.terms)]
    unit = min((tensor.stride[dim] for dim in varying if tensor.stride[dim]), default=math.inf)
    stride = []
    for size, step in zip(tensor.shape, tensor.stride, strict=True):
        if size == 1 or step <= unit:
            stride.append(_constant(step if size > 1 else 1))
        else:
            factor = math.gcd(step, int(unit))
            stride.append(Size((Term(factor, (len(values),)),)))
            values.append(step // factor)
    if window and not missing:
        shape[window.dim + 1] = Size((Term(1, (CHUNK_LENGTH,)),))
    return _Layout(tuple(shape), tuple(stride), tensor.dtype, tensor.device)


def _find_bodies(
    text: str, wholes: Sequence[Any], symbols: Sequence[int], lengths: frozenset[int], settings: Any
) -> dict[int, Body]:
    program, values = decode(text), [0, *symbols]
    layouts = tuple(
        _layout(_Given(*tensor), declared, program.tokens, values)
        for tensor, declared in zip(wholes, program.inputs, strict=True)
    )
    is_static = not symbols and len(lengths) == 1
    found: dict[int, Body] = {}
    for values[CHUNK_LENGTH] in sorted(lengths, reverse=True):
        # Torch takes a symbol to be 2 or more.
        fixed = tuple(value if is_static or value < 2 else None for value in values)
        free = [value for value, constant in zip(values, fixed, strict=True) if constant is None]
        variants = cache.variants(text, layouts, fixed, settings)
        if (variant := next((each for each in variants if each.accepts(free)), None)) is None:
            variants.append(variant := _compile(program, layouts, fixed, values))
        found[values[CHUNK_LENGTH]] = functools.partial(_call, variant.run, free)
    return found


def _call(
    run: Callable[..., Sequence[Tensor]], sizes: list[int], chunks: Sequence[Tensor]
) -> Sequence[Tensor]:
    return run(*sizes, *chunks)


cache = _Cache()


def bodies_for(
    text: str, wholes: Sequence[Tensor], symbols: Sequence[int], lengths: Sequence[int]
) -> dict[int, Body]:
    """A body for each length of chunk. `wholes` are the inputs with their windows unflattened."""
    given = tuple([(each.shape, each.stride(), each.dtype, each.device) for each in wholes])
    settings = (
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
    )
    return cache.bodies(text, given, tuple(symbols), frozenset(lengths), settings)
