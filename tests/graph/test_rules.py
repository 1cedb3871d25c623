"""Each rule of the table, against the op itself."""

import itertools

import pytest
import torch
import torch._inductor.inductor_prims  # defines fma
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch.fx import map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from compat._graph import exact, ops, read
from compat._graph.axes import Axis, split_along
from compat._graph.rules import RULES, Kind, rule_of

aten, prims = torch.ops.aten, torch.ops.prims
# Every axis has this size, so that none can be told from another by it.
N = 4


def x(rank=3, *, last=N):
    return torch.randn(*[N] * (rank - 1), last, dtype=torch.float64)


def ids(*shape):
    return torch.randint(N, shape)


def float8(*shape):
    return torch.randint(-3, 4, shape).to(torch.float8_e4m3fn)


def scaled_mm(left, right, left_scale, right_scale, bias, *formats):
    """What the kernel computes. Most releases have none for the CPU."""
    return (left.float() * left_scale) @ (right.float() * right_scale) + (0 if bias is None else bias)


def any_of(op, *argument_lists):
    return lambda dim: [(op, arguments(dim)) for arguments in argument_lists]


def unary(op, *rest):
    return any_of(op, lambda dim: (x(), *rest))


def binary(op, *rest):
    return any_of(op, lambda dim: (x(), x(), *rest), lambda dim: (x(), x(2).unsqueeze(dim), *rest))


def along(op, *rest):
    return any_of(op, lambda dim: (x(), dim, *rest))


def reducing(op, *middle):
    return lambda dim: [
        (op, (x(), dims, *middle, keep)) for dims in ([dim], [0, -1]) for keep in (False, True)
    ]


def reshaping(op):
    return lambda dim: [(op, (x(), shape)) for shape in ([N * N, N], [N, -1], [N, 2, 2, N], [2, 8, N], [-1])]


SLICES = [(None, None), (1, None), (0, -1), (1, 3), (-3, 99), (0, N, 2)]


def sliced(dim, bounds):
    return aten.slice.Tensor(x(), dim, *bounds)


def slice_backward(dim):
    whole = [(1, N, 1), (0, N - 1, 1), (0, N, 1), (0, N, 2)]
    return [(aten.slice_backward.default, (sliced(dim, each), [N] * 3, dim, *each)) for each in whole]


# For each op that can run on chunks: from a dimension to calls of it.
CASES = {
    "view": reshaping(aten.view.default),
    "_unsafe_view": reshaping(aten._unsafe_view.default),
    "reshape": reshaping(aten.reshape.default),
    "squeeze": any_of(aten.squeeze.dim, lambda dim: (x().unsqueeze(dim), dim)),
    "unsqueeze": along(aten.unsqueeze.default),
    "alias": unary(aten.alias.default),
    "detach": unary(aten.detach.default),
    "expand": any_of(
        aten.expand.default, lambda dim: (x(2).unsqueeze(dim), [N, N, -1 if dim % 3 < 2 else N, N][1:])
    ),
    "permute": any_of(aten.permute.default, lambda dim: (x(), [dim, (dim + 1) % 3, (dim + 2) % 3])),
    "t": any_of(aten.t.default, lambda dim: (x(2),), lambda dim: (x(1),)),
    "transpose": along(aten.transpose.int, 1),
    "select": along(aten.select.int, 2),
    "slice": lambda dim: [(aten.slice.Tensor, (x(), dim, *bounds)) for bounds in SLICES],
    "split": any_of(aten.split.Tensor, lambda dim: (x(), 3, dim), lambda dim: (x(), N, dim)),
    "split_with_sizes": any_of(aten.split_with_sizes.default, lambda dim: (x(), [1, 3], dim)),
    "_to_copy": unary(aten._to_copy.default),
    "clone": unary(aten.clone.default),
    "copy": binary(aten.copy.default),
    "where": any_of(aten.where.self, lambda dim: (x(2).unsqueeze(dim) > 0, x(), x(1))),
    "masked_fill": any_of(aten.masked_fill.Scalar, lambda dim: (x(), x(2).unsqueeze(dim) > 0, 2.0)),
    "zeros_like": unary(aten.zeros_like.default),
    "ones_like": unary(aten.ones_like.default),
    "full_like": unary(aten.full_like.default, 2.0),
    "gelu": unary(aten.gelu.default),
    "gelu_backward": binary(aten.gelu_backward.default),
    "silu": unary(aten.silu.default),
    "silu_backward": binary(aten.silu_backward.default),
    "native_dropout_backward": any_of(aten.native_dropout_backward.default, lambda dim: (x(), x() > 0, 2.0)),
    "prims.convert_element_type": unary(prims.convert_element_type.default, torch.float32),
    "prims.fma": lambda dim: [(prims.fma.default, (x(), x(), x()))],
    "add": binary(aten.add.Tensor),
    "cat": any_of(aten.cat.default, lambda dim: ([x(), x()], dim), lambda dim: ([x(), x(1, last=0)], dim)),
    "constant_pad_nd": lambda dim: [
        (aten.constant_pad_nd.default, (x().narrow(dim, 0, size), [0, 0] * (2 - dim % 3) + amounts, 2.0))
        for size, amounts in [(3, [1, 0]), (2, [1, 1]), (N, [1, -1])]
    ],
    "slice_scatter": lambda dim: [
        (aten.slice_scatter.default, (x(), sliced(dim, bounds), dim, *bounds)) for bounds in SLICES
    ],
    "slice_backward": slice_backward,
    "full": any_of(aten.full.default, lambda dim: ([N, N], 2.0)),
    "zeros": any_of(aten.zeros.default, lambda dim: ([N, N],)),
    "ones": any_of(aten.ones.default, lambda dim: ([N, N],)),
    "embedding": any_of(aten.embedding.default, lambda dim: (x(2), ids(N, N))),
    "gather": any_of(
        aten.gather.default, lambda dim: (x(), dim, ids(N, N, N)), lambda dim: (x(), dim, ids(N, 3, N))
    ),
    "index": any_of(
        aten.index.Tensor,
        lambda dim: (x(2), [ids(N, N)]),
        lambda dim: (x(), [None, ids(N)]),
        lambda dim: (x(), [ids(N), ids(N)]),
    ),
    "scatter": any_of(aten.scatter.value, lambda dim: (x(), dim, ids(N, N).unsqueeze(dim), 2.0)),
    "scatter_add": any_of(
        aten.scatter_add.default,
        lambda dim: (x(), dim, ids(N, N, N), x()),
        lambda dim: (x(), dim, ids(3, N, N), x()),
    ),
    "sum": lambda dim: [*reducing(aten.sum.dim_IntList)(dim), (aten.sum.default, (x(),))],
    "mean": reducing(aten.mean.dim),
    "amax": reducing(aten.amax.default),
    "amin": reducing(aten.amin.default),
    "any": any_of(aten.any.dim, lambda dim: (x() > 1, dim)),
    "var": any_of(aten.var.correction, lambda dim: (x(), [dim])),
    "var_mean": any_of(aten.var_mean.correction, lambda dim: (x(), [dim])),
    "logsumexp": reducing(aten.logsumexp.default),
    "_softmax": along(aten._softmax.default, False),
    "_safe_softmax": along(aten._safe_softmax.default),
    "_log_softmax": along(aten._log_softmax.default, False),
    "_softmax_backward_data": any_of(
        aten._softmax_backward_data.default, lambda dim: (x(), x(), dim, torch.float64)
    ),
    "_log_softmax_backward_data": any_of(
        aten._log_softmax_backward_data.default, lambda dim: (x(), x(), dim, torch.float64)
    ),
    "native_layer_norm": any_of(
        aten.native_layer_norm.default,
        lambda dim: (x(), [N], x(1), x(1), 1e-5),
        lambda dim: (x(), [N, N], None, None, 1e-5),
    ),
    "cumsum": along(aten.cumsum.default),
    "topk": any_of(aten.topk.default, lambda dim: (x(), 2, dim)),
    "sort": along(aten.sort.default),
    "flip": any_of(aten.flip.default, lambda dim: (x(), [dim])),
    "prims.rev": any_of(prims.rev.default, lambda dim: (x(), [dim % 3])),
    "mm": any_of(aten.mm.default, lambda dim: (x(2), x(2))),
    "addmm": any_of(aten.addmm.default, lambda dim: (x(1), x(2), x(2)), lambda dim: (x(2), x(2), x(2))),
    "bmm": any_of(aten.bmm.default, lambda dim: (x(), x())),
    "_scaled_mm": lambda dim: [
        (aten._scaled_mm.default, (float8(16, 16), float8(16, 16).T, *scales, None, None, torch.float32))
        for scales in ([torch.rand(()), torch.rand(())], [torch.rand(16, 1), torch.rand(1, 16)])
    ],
}


def node_for(op, arguments):
    """A graph of the one call, as no decomposition or dispatch would leave it."""
    graph, values = torch.fx.Graph(), {}

    def place(item):
        if not isinstance(item, torch.Tensor):
            return item
        node = graph.placeholder(f"input_{len(values)}")
        node.meta["val"] = values[node] = item
        return node

    node = graph.call_function(op, torch.fx.node.map_aggregate(arguments, place))
    node.meta["val"] = call(node, values)
    return node, values


def call(node, values, shape=None):
    rule, arguments = rule_of(node), list(map_arg(node.args, values.__getitem__))
    if shape and rule.reshapes:
        return arguments[0].reshape(shape)
    if shape and rule.shape_argument:
        arguments[[each.name for each in node.target._schema.arguments].index(rule.shape_argument)] = shape
    return (scaled_mm if read.op_name(node) == "_scaled_mm" else node.target)(*arguments)


def tokens_of(tensor, axis, start, stop):
    if axis is None:
        return tensor
    parts = tensor.unflatten(axis.dim, (axis.outer, -1, axis.inner))
    return parts.narrow(axis.dim + 1, start - axis.lead, stop - start).flatten(axis.dim, axis.dim + 2)


def check_cut(node, values, split, tokens):
    """The result has the tokens of the part in their places, and the filler in the others."""
    operands, cut = [values[each] for each in read.operands(node)], split.cut
    source, axis = operands[cut.part or 0], split.operands[cut.part or 0]
    present = range(max(axis.lead, split.result.lead), tokens - max(axis.trail, split.result.trail))
    for token in range(split.result.lead, tokens - split.result.trail):
        got = tokens_of(node.meta["val"], split.result, token, token + 1)
        if token in present:
            assert torch.equal(got, tokens_of(source, axis, token, token + 1))
        elif isinstance(cut.filler, torch.fx.Node):
            assert torch.equal(got, tokens_of(values[cut.filler], split.result, token, token + 1))
        else:
            assert got.eq(cut.filler).all()


def check_chunks(node, values, split, bounds):
    wanted, sums = tree_leaves(node.meta["val"]), []
    for start, stop in itertools.pairwise(bounds):
        pairs = zip(read.operands(node), split.operands, strict=True)
        chunks = {operand: tokens_of(values[operand], axis, start, stop) for operand, axis in pairs}
        parts = [tokens_of(each, split.result, start, stop) for each in wanted]
        got = tree_leaves(call(node, chunks, list(parts[0].shape)))
        if split.result:
            torch.testing.assert_close(got, parts)
        sums.append(got[0])
    if not split.result:
        torch.testing.assert_close(sum(sums), wanted[0])


def splits_of(node):
    """Each way that the rule offers, from each dimension of each tensor, with the number of tokens."""
    for operand, value in [(None, node), *enumerate(read.operands(node))]:
        for dim, size in enumerate(exact.shape(value)):
            axes = [(Axis(dim), size), (Axis(dim, outer=2), size // 2), (Axis(dim, inner=2), size // 2)]
            axes += [(Axis(dim, lead=1), size + 1), (Axis(dim, trail=1), size + 1)]
            for axis, tokens in axes:
                if size > 2 and axis.fits(value, tokens) and (split := split_along(node, axis, operand)):
                    yield split, tokens


def test_each_op_that_runs_on_chunks_has_a_case():
    needs_a_model = "compat.linear_4bit"  # tests/huggingface runs it in chunks
    assert {name for name, rule in RULES.items() if rule.signature or rule.reshapes} <= {
        *CASES,
        needs_a_model,
    }


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=6)
@given(dim=st.integers(-3, 2), first=st.integers(1, 2), seed=st.integers(0, 9))
def test_an_op_on_chunks_equals_the_op_run_whole(name, dim, first, seed):
    torch.manual_seed(seed)
    checked = 0
    for op, arguments in CASES[name](dim):
        node, values = node_for(op, arguments)
        assert read.op_name(node) == name
        for split, tokens in splits_of(node):
            checked += 1
            if split.cut:
                check_cut(node, values, split, tokens)
                continue
            axis = next(filter(None, (split.result, *split.operands)))
            start, stop = axis.lead, tokens - axis.trail
            check_chunks(node, values, split, [start, min(start + first, stop - 1), stop])
    assert checked


def overloads(name):
    namespace, _, op = name.rpartition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), op, None)
    return [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []


def test_no_overload_that_writes_or_draws_is_pure():
    graph = torch.fx.Graph()
    names = [*RULES, "add", "add_", "bernoulli", "rand_like", "native_dropout", "rrelu_with_noise"]
    impure = [op for name in names for op in overloads(name) if op._schema.is_mutable or read.is_seeded(op)]
    assert aten.mm.out in impure
    assert [op for op in impure if rule_of(graph.call_function(op)).pure] == []


def test_the_same_bytes_as_another_dtype_are_not_chunked():
    node, _ = node_for(aten.view.dtype, (x(), torch.float32))
    assert (ops.kind(node), list(splits_of(node))) == (Kind.VIEW, [])


def traced_flops(function, *inputs):
    return ops.count_flops(make_fx(function, tracing_mode="fake")(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a @ a.mT,
        lambda a: torch.addmm(a[0, 0], a[0], a[1]),
        lambda a: torch.conv1d(a, a[..., :2]),
        lambda a: torch.nn.functional.linear(a.sin(), a[0]),
    ],
)
def test_flops_are_torchs(function):
    with FlopCounterMode(display=False) as counter:
        function(x())
    assert traced_flops(function, x()) == counter.get_total_flops() > 0


@pytest.mark.parametrize(
    "wanted", [list(mask) for mask in itertools.product([False, True], repeat=3) if any(mask[:2])], ids=str
)
def test_flops_of_an_op_that_leaves_some_results_out(wanted):
    def gradients(gradient, a, weight):
        return aten.convolution_backward(gradient, a, weight, [N], [1], [0], [1], False, [0], 1, wanted)

    inputs = x(last=N - 1), x(), x(last=2)
    one_product = 2 * inputs[0].numel() * inputs[2][0].numel()
    assert traced_flops(gradients, *inputs) == sum(wanted[:2]) * one_product


def test_each_kind_of_attention_counts_the_same_flops():
    from torch.nn.attention.flex_attention import flex_attention

    query, captured = torch.randn(1, 2, 32, 16), []
    needed = 2 * 2 * query.numel() * 32
    assert traced_flops(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q), query) == needed

    def flash(q):
        return aten._flash_attention_forward(q, q, q, None, None, 32, 32, 0.0, False, False)

    assert traced_flops(flash, query.transpose(1, 2).half()) == needed

    def keep_graph(module, inputs):
        captured.append(module)
        return module

    backend = aot_autograd(fw_compiler=keep_graph)
    torch.compile(lambda q: flex_attention(q, q, q), backend=backend)(query)
    assert ops.count_flops(*captured) == needed


@pytest.mark.skipif(not hasattr(aten, "_grouped_mm"), reason="torch has no such op")
@pytest.mark.parametrize(
    ("left", "right"), [((32, 8), (4, 8, 16)), ((8, 32), (32, 16)), ((4, 8, 16), (16, 32))]
)
def test_a_grouped_matmul_counts_each_token_once(left, right):
    graph = torch.fx.Graph()
    operands = [graph.placeholder(name) for name in ("left", "right", "offsets")]
    for node, shape in zip(operands, (left, right, (4,)), strict=True):
        node.meta["val"] = torch.empty(shape)
    node = graph.call_function(aten._grouped_mm.default, tuple(operands))
    assert rule_of(node).flops(node) == 2 * 32 * 8 * 16
