"""`ImportError: cannot import name 'register_op_strategy'` from `torch.distributed.tensor._ops.utils`.

Torch 2.10 keeps it and `register_prop_rule` in `_ops.registration`; the releases before and after keep them
in `_ops.utils`. We provide both there.
"""

import importlib
from typing import Any

from compat._engine.declaration import Patch, Probe, Provide

_OPS = "torch.distributed.tensor._ops"


def _register_op_strategy() -> Any:
    return importlib.import_module(f"{_OPS}.registration").register_op_strategy


def _register_prop_rule() -> Any:
    return importlib.import_module(f"{_OPS}.registration").register_prop_rule


def _probe() -> list[bool]:
    from torch.distributed.tensor._ops.utils import register_op_strategy, register_prop_rule

    return [callable(register_op_strategy), callable(register_prop_rule)]


PATCH = Patch(
    name="moved_op_strategy",
    summary="register_op_strategy cannot be imported from DTensor's _ops.utils",
    range=">=2.10,<2.11",
    upstream="https://github.com/meta-pytorch/autoparallel/pull/267",
    edits=(
        Provide(f"{_OPS}.utils:register_op_strategy", _register_op_strategy),
        Provide(f"{_OPS}.utils:register_prop_rule", _register_prop_rule),
    ),
    probe=Probe(_probe, [True, True]),
)
