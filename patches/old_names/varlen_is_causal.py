"""`TypeError: varlen_attn() got an unexpected keyword argument 'is_causal'`.

Torch 2.11 spells causal attention as `window_size=(-1, 0)`, and from that tells the same kernel to be causal.
We pass that window. It is tested by what the kernel is told, and not on a GPU.
"""

import importlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.errors import CannotProbe
from compat._engine.versions import torch_matches
from compat.patches.old_names._old_arguments import Function, OldArgument

_MODULE = "torch.nn.attention.varlen"


def _as_window(is_causal: bool, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    # No release took both arguments, so passing both stays an error.
    return original(*args, **kwargs, window_size=(-1, 0 if is_causal else -1))


def _probe() -> list[bool]:
    """The kernel needs a GPU, so this looks at what it is told."""
    if torch_matches("<2.10"):
        raise CannotProbe("this torch has no varlen_attn")
    told = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            told.append(len(args) > 7 and args[7])
            return args[0], args[0], args[0]

    attend = importlib.import_module(_MODULE).varlen_attn
    tokens, bounds = torch.ones(4, 1, 8), torch.tensor([0, 4], dtype=torch.int32)
    with Listener():
        for is_causal in (True, False):
            attend(tokens, tokens, tokens, bounds, bounds, 4, 4, is_causal=is_causal)
    return told


PATCH = Patch(
    name="varlen_is_causal",
    summary="varlen_attn refuses the argument is_causal",
    range=">=2.11",
    edits=(
        Wrap(
            f"{_MODULE}:varlen_attn",
            OldArgument("is_causal", "varlen_attn", _as_window, position=7),
            same_parameters=True,
        ),
    ),
    probe=Probe(_probe, [True, False]),
)
