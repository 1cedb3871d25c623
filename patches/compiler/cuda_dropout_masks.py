"""On CUDA, Inductor's dropout repeats parts of its mask, and a backward that recomputes it gets another.

A kernel with one dimension draws four numbers at a time, from its smallest offset on. That is right only if
its offsets are consecutive, which a transposed tensor's are not. A tiled kernel draws one number for each
offset, so two kernels disagree about the same entry. We have every kernel draw by offset, as the releases
before and after do.
"""

from collections.abc import Callable
from typing import Any

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered


def _draw_by_offset(original: Callable[[], bool]) -> bool:
    if original():
        mattered("cuda_dropout_masks", "Inductor would have drawn random numbers that depend on the kernel")
    return False


def _probe() -> dict[str, int]:
    """It needs no GPU, since it only asks what Inductor would write into two kernels."""
    from unittest import mock

    import torch._inductor.select_algorithm
    from torch._inductor.codegen.triton import TritonKernel, TritonOverrides
    from torch._inductor.virtualized import V

    kernel: Any = mock.Mock(spec=TritonKernel)
    graph, draws = mock.Mock(), set()
    graph.get_current_device_or_throw.return_value = torch.device("cuda")
    for sizes in (["XBLOCK"], ["YBLOCK", "XBLOCK"]):
        kernel.triton_tensor_ndim.return_value, kernel.dense_size_list.return_value = len(sizes), sizes
        with V.set_kernel_handler(kernel), V.set_graph_handler(graph):
            draws.add(TritonOverrides.rand("seed", "offset"))
    return {"ways to draw one entry": len(draws)}


PATCH = Patch(
    name="cuda_dropout_masks",
    summary="On CUDA, Inductor's dropout repeats its mask, and recomputes another",
    range=">=2.13,<2.15",
    upstream="https://github.com/pytorch/pytorch/issues/198333",
    edits=(Wrap("torch._inductor.codegen.triton:TritonOverrides._can_use_4x_random", _draw_by_offset),),
    changes_compiled_code=True,
    probe=Probe(_probe, {"ways to draw one entry": 1}),
)
