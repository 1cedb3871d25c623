"""What the DDP patches share."""

import sys
from typing import Any

SINK = "torch.nn.parallel.distributed:_DDPSink"


def is_learning(ddp: Any) -> bool:
    """Whether DDP has a static graph, and has yet to end its first iteration."""
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


def first_iteration() -> Any:
    from compat.patches.data_parallel import _first_iteration

    return _first_iteration


def stop_watching() -> None:
    if "compat.patches.data_parallel._first_iteration" in sys.modules:
        first_iteration().stop()
