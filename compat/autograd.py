"""Whether compiled autograd is on, on every torch release."""

import sys

__all__ = ["compiled_autograd_enabled"]


def compiled_autograd_enabled() -> bool:
    """True inside a compiled-autograd context, also one that is forced eager, and in a backward it compiled.

    It reads torch's flags at each call, does not import Dynamo, and traces under `fullgraph=True`.
    """
    if "torch._dynamo.compiled_autograd" not in sys.modules:
        return False
    from torch._dynamo import compiled_autograd as flags

    return (
        flags.compiled_autograd_enabled
        or flags.compiled_autograd_enabled_force_eager
        or flags.in_compiled_autograd_region
    )
