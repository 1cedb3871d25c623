import pytest
import torch

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches(">=2.7"), reason="torch accumulates")


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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
