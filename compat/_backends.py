"""What `torch.compile` would hand its graphs to, for a backend of ours to call."""

from collections.abc import Mapping
from typing import Any

import torch

# torch.compile keeps these for itself.
DYNAMO_OPTIONS = ("guard_filter_fn", "use_aoti")


def backend_for(arguments: Mapping[str, Any]) -> Any:
    """`arguments` are those of `torch.compile`."""
    given = arguments.get("options") or {}
    options = {key: value for key, value in given.items() if key not in DYNAMO_OPTIONS}
    settings = arguments.get("mode"), options, arguments.get("dynamic")
    if (backend := arguments.get("backend") or "inductor") == "inductor":
        return torch._TorchCompileInductorWrapper(*settings)
    return torch._TorchCompileWrapper(backend, *settings)
