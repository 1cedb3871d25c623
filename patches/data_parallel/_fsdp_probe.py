"""What the FSDP2 probes share. They run in child processes, on a CPU mesh."""

from typing import Any

import torch


def ones_linear() -> torch.nn.Linear:
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.ones_(layer.weight)
    return layer


class TwoExperts(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.experts = torch.nn.ModuleList([ones_linear(), ones_linear()])

    def forward(self, x: torch.Tensor, expert: int) -> Any:
        return self.experts[expert](x).sum()


def let_fsdp_run_on_cpu() -> None:
    """FSDP2 orders its work with two stream methods that the CPU stream of 2.6 lacks."""
    for name in ("record_event", "wait_event"):
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, lambda *args: None)


def shard(module: torch.nn.Module, *, mixed_precision: bool = False, **options: Any) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    let_fsdp_run_on_cpu()
    if mixed_precision:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return fully_shard(module, mesh=mesh, **options)


def first_gradient(parameter: Any) -> float | None:
    return None if parameter.grad is None else parameter.grad.to_local().flatten()[0].item()
