"""Small jobs for DDP and `torch.compile` that meet none of the faults that we patch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler


class TinyLanguageModel(nn.Module):
    def __init__(self, width: int = 16, layers: int = 1) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(16, width), nn.Linear(width, 16)
        self.mix = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.mix:
            query, key, value = layer(F.layer_norm(x, x.shape[-1:]))[:, None].chunk(3, -1)
            x = x + F.dropout(F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0], 0.1)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Job:
    """A model, AdamW and a warm-up. `dcp.save` and `dcp.load` take it as it is."""

    def __init__(self, device: torch.device, *, ddp: bool = False, width: int = 16, layers: int = 1) -> None:
        torch.manual_seed(0)
        self.device = device
        self.model: nn.Module = TinyLanguageModel(width, layers).to(device)
        if ddp:
            self.model = nn.parallel.DistributedDataParallel(self.model, static_graph=True)
        self.forward: Any = self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        phases: list[lr_scheduler.LRScheduler] = [
            lr_scheduler.LinearLR(self.optimizer, 0.5, total_iters=2),
            lr_scheduler.ExponentialLR(self.optimizer, 0.99),
        ]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, phases, [2])

    def step(self, seed: int, length: int = 16) -> float:
        torch.manual_seed(seed)
        loss = self.forward(torch.randint(16, (2, length)).to(self.device))
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return float(loss.detach())

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.scheduler.load_state_dict(state["scheduler"])
