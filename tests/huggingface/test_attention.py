"""Attention in pieces against `scaled_dot_product_attention` with the dense mask."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cuda_attention import References

import compat
from compat.huggingface._attention import kernels
from compat.huggingface._attention.layout import HasGaps, Piece, Shape, causal_ranges, lay_out, ranges_of
from compat.huggingface._attention.op import attend

pytestmark = pytest.mark.every_release


def dense_mask(length, left=0, right=0, window=None, document=None, image=None):
    queries, keys = torch.arange(length)[:, None], torch.arange(length)
    sees = keys <= queries
    if image:
        sees = sees | (image[0] <= keys) & (keys < image[1]) & (image[0] <= queries) & (queries < image[1])
    sees = sees & (keys > queries - (window or length)) & (left <= keys) & (keys < length - right)
    return sees & (keys // document == queries // document) if document else sees


def layout_of(mask):
    rows, _, length, _ = mask.shape
    bounds = torch.tensor([0, length])[:, None, None].expand(2, rows, length)
    ranges = ranges_of(lambda queries, keys: mask[:, :, queries, keys], bounds, mask.device)
    return lay_out(ranges, mask.device)


def worst_error(mask, dtype=torch.float32, heads=(4, 2), features=(16, 16)):
    rows, _, length, _ = mask.shape
    sizes = [(heads[0], features[0]), (heads[1], features[0]), (heads[1], features[1])]
    made = [torch.randn(rows, length, *size).to(mask.device, dtype).transpose(1, 2) for size in sizes]
    operands = [each.requires_grad_() for each in made]
    exact = [each.detach().cpu().double().requires_grad_() for each in operands]
    want = F.scaled_dot_product_attention(*exact, mask.cpu(), scale=0.3, enable_gqa=True)
    got, gradient = attend(*operands, layout_of(mask), 0.3), torch.randn_like(want)
    wanted = [want, *torch.autograd.grad(want, exact, gradient)]
    results = [got, *torch.autograd.grad(got, operands, gradient.to(got))]
    pairs = zip(results, wanted, strict=True)
    return torch.stack([(a.cpu() - b).norm() / b.norm().clamp(min=1) for a, b in pairs]).max().item()


rows = st.fixed_dictionaries(
    {"left": st.integers(0, 80), "right": st.integers(0, 80)},
    optional={"window": st.integers(1, 300), "document": st.integers(1, 120)},
)


@settings(max_examples=25)
@given(st.integers(1, 330), st.lists(rows, min_size=1, max_size=2))
def test_any_padding_window_and_packing(length, patterns):
    assert worst_error(torch.stack([dense_mask(length, **each) for each in patterns])[:, None]) < 1e-5


def on_references(kernel, mask):
    """Our arguments for a CUDA kernel go to its reference on the CPU. Returns the error, and the calls."""

    def choose(call, allow_cudnn=False):
        if call.bias is not None:
            return kernels.Kernel.EFFICIENT
        return kernels.Kernel.FLASH if kernel is kernels.Kernel.CUDNN and not allow_cudnn else kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "aten", references := References())
        patch.setattr(kernels, "kernel_for", choose)
        return worst_error(mask), references.calls


@pytest.mark.parametrize("kernel", [kernels.Kernel.FLASH, kernels.Kernel.CUDNN, kernels.Kernel.EFFICIENT])
@settings(max_examples=20)
@given(st.integers(1, 200), st.lists(rows, min_size=1, max_size=3))
def test_what_we_pass_to_cudas_kernels(kernel, length, patterns):
    mask = torch.stack([dense_mask(length, **each) for each in patterns])[:, None]
    assert on_references(kernel, mask)[0] < 1e-5


@pytest.mark.skipif(compat.torch_matches("<2.7"), reason="its variable-length call has another layout")
@pytest.mark.parametrize(
    ("patterns", "calls"),
    [
        ([{"right": 1}, {"right": 70, "left": 3}, {}, {"right": 150}], ["segments"] * 2),
        ([{"document": 17}, {"document": 90, "left": 20}], ["segments"]),
        ([{"window": 30}, {"window": 30, "document": 100}], ["segments"]),
        ([{"right": 70}], ["cudnn"] * 2),
        (
            [{"image": (50, 120)}, {"image": (10, 60), "right": 40}],
            ["segments", "segments", *["efficient"] * 2, "flash"],
        ),
    ],
)
def test_a_batch_takes_few_calls(patterns, calls):
    mask = torch.stack([dense_mask(200, **each) for each in patterns])[:, None]
    error, made = on_references(kernels.Kernel.CUDNN, mask)
    assert error < 1e-5
    assert sorted(made) == sorted(calls)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("heads", "features"), [((4, 2), (64, 64)), ((2, 2), (20, 12))])
def test_each_kernel(device, dtype, tolerance, heads, features):
    patterns = [{"left": 5, "right": 70}, {"window": 33, "right": 9}, {"document": 101}, {"image": (50, 120)}]
    mask = torch.stack([dense_mask(301, **each) for each in patterns])[:, None].to(device)
    assert {Piece._make(line).shape for line in layout_of(mask).pieces.tolist()} == set(Shape)
    assert worst_error(mask, dtype, heads, features) < tolerance


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)], ids=str
)
@settings(max_examples=60)
@given(
    length=st.integers(1, 330),
    patterns=st.lists(rows, min_size=1, max_size=4),
    heads=st.sampled_from([(4, 2), (2, 2), (3, 1)]),
    features=st.sampled_from([(64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (512, 512)]),
)
def test_any_batch_on_a_gpu(device, dtype, tolerance, length, patterns, heads, features):
    # These are freed at once, so that an entry that no kernel writes is a NaN.
    [torch.full((size,), torch.nan, device=device) for size in [2**17] * 64 + [2**24]]
    mask = torch.stack([dense_mask(length, **each) for each in patterns])[:, None].to(device)
    assert worst_error(mask, dtype, heads, features) < tolerance


def test_padding_and_packing_need_no_mask():
    mask = torch.stack([dense_mask(200, left=10, right=50), dense_mask(200, document=120)])[:, None]
    assert list(map(Piece._make, layout_of(mask).pieces.tolist()))[:-1] == [
        (0, 0, 10, 0, 0, Shape.NONE, 0),
        (0, 10, 150, 10, 150, Shape.CAUSAL, 0),
        (0, 150, 200, 10, 150, Shape.ALL, 0),
        (1, 0, 120, 0, 120, Shape.CAUSAL, 0),
        (1, 120, 200, 120, 200, Shape.CAUSAL, 0),
    ]


def test_bfloat16_has_no_kernel_before_ampere(monkeypatch):
    for capability, dtype, exists in [(7, "bfloat16", False), (7, "float16", True), (8, "bfloat16", True)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, major=capability: (major, 5))
        assert kernels.exist_for(torch.device("cuda"), getattr(torch, dtype)) == exists


def test_a_gap_is_refused():
    is_token = torch.tensor([[True, False, True, True]])
    with pytest.raises(HasGaps):
        causal_ranges(is_token)
    with pytest.raises(HasGaps):
        layout_of((dense_mask(4) & is_token)[None, None])
