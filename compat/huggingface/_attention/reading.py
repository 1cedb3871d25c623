"""Read an attention out of a graph that Dynamo has made, whether it is one call or is written out."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from compat._engine.versions import torch_matches
from compat._graph import exact, hints
from compat.huggingface._attention.scores import (
    FUNCTIONS,
    SCORES,
    SEES,
    MaskValues,
    Operand,
    ScoreOp,
    Scores,
    name_of,
)

CASTS = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous", "clone"}
_SYNONYMS = {
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "truediv": "div",
    "itruediv": "div",
    "maximum": "max",
}
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


class Unreadable(Exception):
    """These nodes are no attention that we can describe."""


def _expect(condition: Any) -> None:
    if not condition:
        raise Unreadable


def function_of(node: Any) -> str:
    """The same name for a method, an operator and a function of torch. Empty for any other."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_known = node.op == "call_method" or any(
        vars(each).get(name) is node.target for each in (torch, F, operator)
    )
    return _SYNONYMS.get(name, name) if is_known else ""


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _shape(node: Any) -> tuple[Any, ...]:
    _expect(isinstance(example(node), Tensor))
    return tuple(map(exact.of, example(node).shape))


def _argument(node: Any, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def _is_along_keys(node: Any) -> bool:
    source = node.args[0][0] if function_of(node) == "cat" else node.args[0]
    return _argument(node, 1, "dim") in (-1, len(_shape(source)) - 1)


def _is_cast(node: Any) -> bool:
    if function_of(node) not in CASTS or not isinstance(example(node), Tensor):
        return False
    return example(node).device == example(node.args[0]).device


def _is_float_cast(node: Any) -> bool:
    return _is_cast(node) and example(node).is_floating_point() and example(node.args[0]).is_floating_point()


def is_dense_mask(node: Any) -> bool:
    return isinstance(node, Node) and str(node.target).startswith("compat.dense_mask")


def _layouts_mask(node: Any) -> tuple[Node, MaskValues] | None:
    """The node that makes the mask from a layout, and the entries that `node` has in place of its own."""
    if is_dense_mask(node):
        return node, SEES._replace(seen=node.args[2], hidden=node.args[3]).to(example(node).dtype)
    name = function_of(node)
    takes_all = name == "getitem" and all(isinstance(each, slice) or each is ... for each in _index(node))
    if not (takes_all or _is_cast(node) or name in ("invert", "logical_not", "bool")):
        return None
    if not (found := _layouts_mask(node.args[0])) or _shape(node) != _shape(node.args[0]):
        return None
    maker, values = found
    if name in ("invert", "logical_not"):
        _expect(values.dtype == "bool")
        values = values._replace(seen=not values.seen, hidden=not values.hidden)
    return maker, values.to(example(node).dtype)


def _index(node: Any) -> tuple[Any, ...]:
    return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)


def _constant(node: Any) -> float | None:
    if type(node) in (int, float):
        return node
    if function_of(node) in ("full", "tensor") and not _shape(node):
        given = (
            _argument(node, 1, "fill_value") if function_of(node) == "full" else _argument(node, 0, "data")
        )
        return given if type(given) in (int, float) else None
    return None


def _before_repeating(node: Any) -> Node:
    """Keys or values as they were before each head was repeated for its group of queries."""
    source: Any = node
    while _is_float_cast(source):
        source = source.args[0]
    if function_of(source) != "reshape" or function_of(expanded := source.args[0]) != "expand":
        return node
    index = _index(expanded.args[0]) if function_of(expanded.args[0]) == "getitem" else ()
    if index != (slice(None), slice(None), None, slice(None), slice(None)):
        return node
    original = expanded.args[0].args[0]
    rows, heads, *rest = _shape(original)
    return original if _shape(node) == (rows, heads * _shape(expanded)[2], *rest) and len(rest) == 2 else node


@dataclasses.dataclass(frozen=True)
class Attention:
    """What has been read so far, from the result backward."""

    # The node that it replaces, and all that only it needs.
    nodes: tuple[Node, ...]
    value: Any
    value_dtype: torch.dtype
    scores: Scores = dataclasses.field(default_factory=lambda: Scores("", ()))
    query: Node | None = None
    key: Node | None = None
    product_dtype: torch.dtype = torch.float32
    is_key_transposed: bool = False
    mask: Node | None = None
    # Each with whether it met scores whose rows and heads share a dimension.
    operands: tuple[tuple[Node, bool], ...] = ()
    sinks: tuple[Node, bool] | None = None
    # The scores, where the softmax takes them.
    softmax_input: Node | None = None

    def passing(self, *nodes: Any) -> "Attention":
        return dataclasses.replace(self, nodes=(*self.nodes, *nodes))

    def described(self, **changes: Any) -> "Attention":
        return dataclasses.replace(self, scores=dataclasses.replace(self.scores, **changes))

    def taking(self, node: Any, *, is_flat: bool) -> tuple["Attention", Any]:
        """With `node` as an argument of an op on the scores."""
        if (number := _constant(node)) is not None:
            return self, number
        if found := _layouts_mask(node):
            _expect(self.mask in (None, found[0]) and not is_flat)
            return dataclasses.replace(self, mask=found[0]), found[1]
        _expect(len(_shape(node)) <= 4 - is_flat)
        return dataclasses.replace(self, operands=(*self.operands, (node, is_flat))), Operand(
            len(self.operands)
        )

    def preceded_by(self, function: str, arguments: Any, node: Any) -> "Attention":
        op = ScoreOp(function, tuple(arguments), name_of(example(node).dtype))
        return self.described(ops=(op, *self.scores.ops))

    @property
    def heads(self) -> int:
        """Where rows and heads share a dimension, the views between the products tell them apart."""
        shapes = [_shape(node) for node in self.nodes if isinstance(example(node), Tensor)]
        leads = {shape[:2] for shape in shapes if len(shape) == 4}
        _expect(len(leads) <= 1)
        heads = leads.pop()[1] if leads else 1
        _expect(isinstance(heads, int))
        return heads


def _is_regrouping(node: Any) -> bool:
    """A view that joins or parts rows and heads."""
    if function_of(node) not in ("view", "reshape") or example(node).dtype != example(node.args[0]).dtype:
        return False
    return _shape(node)[-2:] == _shape(node.args[0])[-2:] and len(_shape(node)) in (3, 4)


def _first_readable(readings: Iterator[Callable[[], Attention]]) -> Attention:
    for reading in readings:
        try:
            return reading()
        except Unreadable:
            continue
    raise Unreadable


def _product(found: Attention, node: Any) -> Attention:
    found, factors = found.passing(node), node.args
    if function_of(node) == "baddbmm":
        factors = _argument(node, 1, "batch1"), _argument(node, 2, "batch2")
        beta, alpha = (node.kwargs.get(name, 1) for name in ("beta", "alpha"))
        _expect(beta in (0, 1) and _constant(alpha) is not None)
        if beta and function_of(node.args[0]) != "zeros":
            found, bias = found.taking(node.args[0], is_flat=True)
            found = found.preceded_by("add", (SCORES, bias), node)
        found = found.preceded_by("mul", (SCORES, alpha), node)
    _expect(len(factors) == 2 and "out" not in node.kwargs)
    query, key = factors
    _expect(len(_shape(query)) == len(_shape(key)) == len(_shape(node)))
    dtype, rank = example(node).dtype, len(_shape(key))
    is_swap = function_of(key) == "transpose" and {each % rank for each in key.args[1:]} == {
        rank - 2,
        rank - 1,
    }
    return dataclasses.replace(
        found.described(dtype=name_of(dtype)),
        query=query,
        key=key.args[0] if is_swap else key,
        is_key_transposed=not is_swap,
        product_dtype=dtype,
    )


def _elementwise(found: Attention, node: Any, place: int) -> Attention:
    """With the scores as its argument at `place`."""
    _expect(_shape(node.args[place]) == _shape(node))
    arguments: list[Any] = [SCORES] * len(node.args)
    for other, argument in enumerate(node.args):
        if other != place:
            found, arguments[other] = found.taking(argument, is_flat=len(_shape(node)) == 3)
    name = function_of(node)
    if name in ("max", "masked_fill"):
        _expect(place == 0 and len(arguments) > 1 and type(arguments[-1]) in (int, float))
    return _scores(found.preceded_by(name, arguments, node).passing(node), node.args[place])


def _scores(found: Attention, node: Any) -> Attention:
    name = function_of(node)
    if name in ("matmul", "bmm", "baddbmm"):
        return _product(found, node)
    if _is_regrouping(node):
        return _scores(found.passing(node), node.args[0])
    if _is_float_cast(node):
        return _scores(found.preceded_by("to", [SCORES], node).passing(node), node.args[0])
    _expect(name in FUNCTIONS and name != "to" and not node.kwargs)
    return _first_readable(
        lambda place=place: _elementwise(found, node, place) for place in range(len(node.args))
    )


def _row_maximum(node: Any, scores: Any) -> list[Node]:
    """The nodes by which `node` is the maximum of each query's scores. A softmax ignores its subtraction."""
    nodes = [node]
    if isinstance(node, Node) and node.args[1:] in (("values",), (0,)):
        nodes.append(node := node.args[0])
    is_maximum = function_of(node) in ("max", "amax") and node.args[0] is scores and _is_along_keys(node)
    return nodes if is_maximum and _argument(node, 2, "keepdim") is True else []


def _softmax_input(found: Attention, node: Any, *, drops_a_key: bool) -> Attention:
    if _is_float_cast(node):
        return _softmax_input(found.passing(node), node.args[0], drops_a_key=drops_a_key)
    if function_of(node) == "sub" and (maximum := _row_maximum(node.args[1], node.args[0])):
        return _softmax_input(found.passing(node, *maximum), node.args[0], drops_a_key=drops_a_key)
    if drops_a_key:
        _expect(function_of(node) == "cat" and len(node.args[0]) == 2 and _is_along_keys(node))
        found, (node, sinks) = found.passing(node), node.args[0]
        _expect(_shape(sinks)[-1] == 1 and len(_shape(sinks)) == 4)
        found = dataclasses.replace(found, sinks=(sinks, True))
    return _scores(dataclasses.replace(found, softmax_input=node), node)


def _weights(found: Attention, node: Any, *, drops_a_key: bool = False) -> Attention:
    name = function_of(node)
    if name == "softmax":
        _expect(_is_along_keys(node))
        return _softmax_input(found.passing(node), node.args[0], drops_a_key=drops_a_key)
    if name == "dropout":
        share, is_training = _argument(node, 1, "p", 0.5), _argument(node, 2, "training", True)
        _expect(_constant(share) is not None and isinstance(is_training, bool) and not found.scores.dropout)
        found = found.described(dropout=float(share * is_training))
    elif name == "getitem":
        _expect(_index(node) == (..., slice(None, -1)) and not drops_a_key)
        drops_a_key = True
    else:
        _expect(_is_float_cast(node) or _is_regrouping(node))
    return _weights(found.passing(node), node.args[0], drops_a_key=drops_a_key)


def _with_gate(found: Attention) -> Attention:
    """Some models write a sink as a factor on the result: the sigmoid of the log-sum-exp less the sink."""
    product = found.nodes[0]
    _expect(len(product.users) == 1 and not found.sinks)
    (gated,) = product.users
    _expect(function_of(gated) == "mul" and gated.args[0] is product and _shape(gated) == _shape(product))
    nodes: list[Any] = [gated.args[1]]
    for name in ("unsqueeze", "sigmoid", "sub", "logsumexp"):
        while _is_float_cast(nodes[-1]):
            nodes.append(nodes[-1].args[0])
        _expect(function_of(node := nodes[-1]) == name)
        nodes.append(node.args[0])
        if name == "unsqueeze":
            _expect(_shape(node) == (*_shape(product)[:3], 1))
        if name == "sub":
            _expect(not node.kwargs and len(_shape(sinks := node.args[1])) == 3)
    _expect(nodes.pop() is found.softmax_input and _is_along_keys(node) and len(_shape(node)) == 3)
    return dataclasses.replace(found, nodes=(gated, *nodes, *found.nodes), sinks=(sinks, False))


def _written_out(node: Any) -> Attention:
    _expect(len(node.args) == 2 and not node.kwargs and len(_shape(node)) in (3, 4))
    weights, value = node.args
    _expect(len(_shape(weights)) == len(_shape(value)) == len(_shape(node)))
    found = _weights(Attention((node,), value, example(node).dtype), weights)
    return _first_readable(iter([lambda: _with_gate(found), lambda: found]))


def _one_call(node: Any) -> Attention:
    given: dict[str, Any] = dict(zip(_SDPA_ARGUMENTS, node.args, strict=False)) | node.kwargs
    query, key, value, mask = (given.get(name) for name in _SDPA_ARGUMENTS[:4])
    dropout, is_causal = given.get("dropout_p", 0.0), given.get("is_causal", False)
    _expect(len(_shape(query)) == len(_shape(key)) == len(_shape(value)) == 4)
    features, dtype = _shape(query)[-1], example(node).dtype
    _expect(isinstance(features, int) and isinstance(is_causal, bool) and not (is_causal and mask))
    scale = features**-0.5 if given.get("scale") is None else given["scale"]
    _expect(type(dropout) in (int, float) and type(scale) in (int, float))
    # For these the CPU has no fused kernel.
    is_unfused = dropout or features != _shape(value)[-1] or (mask and example(mask).requires_grad)
    is_unfused = is_unfused or (_shape(query)[1] != _shape(key)[1] and torch_matches("<2.7"))
    _expect(_layouts_mask(mask) or (is_unfused and example(query).is_cpu))
    found = Attention((node,), value, dtype, query=query, key=key, product_dtype=dtype)
    hides: Any = (SEES, True) if is_causal else None
    if mask:
        found, entries = found.taking(mask, is_flat=False)
        hides = entries, example(mask).dtype == torch.bool
    scores = Scores.of_sdpa(dtype, scale, hides, dropout=float(dropout), is_causal=is_causal)
    return dataclasses.replace(found, scores=scores)


def _equate(*nodes: Any, dim: int) -> None:
    """Keys from another block have symbols of their own. Asking adds a guard, and torch then joins them."""
    sizes = [example(node).shape[dim] for node in nodes if node]
    for size in sizes[1:]:
        if isinstance(size, torch.SymInt) and hints.of(size) == hints.of(sizes[0]) != 0:
            bool(size == sizes[0])


def read(node: Any) -> Attention:
    """Of which `node` is the last product, or the only call. It must be of a sequence with itself."""
    name = function_of(node)
    _expect(name in ("scaled_dot_product_attention", "matmul", "bmm"))
    found = _one_call(node) if name == "scaled_dot_product_attention" else _written_out(node)
    assert found.key
    key, value = _before_repeating(found.key), _before_repeating(found.value)
    if not found.is_key_transposed and _shape(key)[:2] == _shape(value)[:2]:
        found = dataclasses.replace(found, key=key, value=value)

    for dim in (0, -2):
        _equate(found.query, found.value, found.mask, None if found.is_key_transposed else found.key, dim=dim)

    def lead(node: Any) -> tuple[Any, Any]:
        shape = _shape(node)
        return (exact.quotient(shape[0], found.heads), found.heads) if len(shape) == 3 else shape[:2]

    (rows, heads), (key_rows, groups), length = lead(found.query), lead(found.key), _shape(found.query)[-2]
    _expect(rows is not None and rows == key_rows and lead(found.value) == (rows, groups))
    _expect(
        lead(node) == (rows, heads) and exact.quotient(heads, groups) and _shape(found.value)[-2] == length
    )
    _expect(not found.mask or _shape(found.mask) == (rows, 1, length, length))
    return found.described(has_sinks=bool(found.sinks))
