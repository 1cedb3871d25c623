import pytest
import torch
from torch._inductor import config, cpu_vec_isa

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches(">=2.7"), reason="torch accumulates")


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def vector_code():
    """The fault is in vector code, which .ci/run switches off for the other tests."""
    cpu_vec_isa.valid_vec_isa_list.cache_clear()
    with config.patch({"cpp.vec_isa_ok": True} if config.cpp.vec_isa_ok is False else {}):
        assert cpu_vec_isa.pick_vec_isa()
        yield
    cpu_vec_isa.valid_vec_isa_list.cache_clear()


def sums(totals, rows, index):
    return [
        totals.index_add(0, index, rows * 2),
        totals.index_put((index,), rows.sin(), accumulate=True),
        totals.scatter_add(0, index[:, None].expand_as(rows), rows + 1),
        totals.index_put((index[:2],), rows[:2]),  # must still overwrite
        torch.ops.aten.embedding_dense_backward(rows, index, len(totals), -1, False),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_repeated_indices_add_up_as_in_eager(dtype):
    compat.apply("cpu_scatter_add", strict=True)
    width = 37  # whole vectors and a tail
    inputs = torch.randn(3, width, dtype=dtype), torch.randn(6, width, dtype=dtype), torch.arange(6) % 2
    torch.testing.assert_close(torch.compile(sums)(*inputs), sums(*inputs))
