"""On a GPU, Inductor's kernel for a reduction reads memory that it has not finished writing.

A kernel that loops over a row twice may store values in the first loop and load them in the second. Triton
can give an entry to another warp in each loop, and nothing makes the reader wait. It then gets whatever the
memory held. The backward of Gemma 3's query and key norms is such a kernel. We put a barrier between the
loops, as torch does from 2.14. Other kernels are unchanged.
"""

import re
from collections.abc import Callable
from typing import Any

from compat._engine.declaration import Patch, Probe, Wrap

_BARRIER = "tl.debug_barrier()"


def _wait_for_stores(original: Callable[..., Any], self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    # The body holds the loops that are finished, and the one with this load follows it.
    if name in self.cse.invalidated_stores:
        self.body.writeline(_BARRIER)
    return original(self, name, *args, **kwargs)


def _probe() -> list[str]:
    """It needs no GPU, since it only has Inductor write the two loops."""
    import sympy
    import torch._inductor.select_algorithm
    from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
    from torch._inductor.codegen.triton import TritonKernel
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    from compat._engine.versions import torch_matches

    graph: Any = GraphLowering(torch.fx.symbolic_trace(lambda: None))
    graph.current_device = torch.device("meta")  # Inductor would ask a GPU for its properties
    graph.constants.update(given=torch.empty(0), stored=torch.empty(0))
    rows, width = sympy.Integer(8), sympy.Integer(4096)
    tiling = {"x": rows, "r" if torch_matches("<2.7") else "r0_": width}
    with V.set_graph_handler(graph):
        features = SIMDKernelFeatures([], rows, width)
        kernel: Any = TritonKernel(tiling, features=features, override_persistent_reduction=False)
        with V.set_kernel_handler(kernel):
            (row,), (column,) = kernel.set_ranges([rows], [width])
            index = row * width + column
            kernel.cse.store_cache["stored"] = value = kernel.load("given", index)
            kernel.store("stored", index, value)
            kernel.codegen_body()
            kernel.load("stored", index)
            kernel.codegen_body()
        code = kernel.body.getvalue()
    return re.findall(r"tl\.(load|store|debug_barrier)\(", code)


PATCH = Patch(
    name="cuda_reduction_race",
    summary="On a GPU, Inductor's reduction loads what another warp has not stored yet",
    range=">=2.6,<2.14",
    upstream="https://github.com/pytorch/pytorch/pull/190519",
    edits=(Wrap("torch._inductor.codegen.triton:TritonKernel.load", _wait_for_stores),),
    changes_compiled_code=True,
    probe=Probe(_probe, ["load", "store", "debug_barrier", "load"]),
)
