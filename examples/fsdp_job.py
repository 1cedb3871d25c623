"""A small FSDP2 job that meets none of the faults that we patch. It runs inside a rank."""

import torch
import torch.distributed as dist

from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu


def sharded_llama(
    device: torch.device, width: int = 32, layers: int = 2
) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """A Hugging Face Llama with dropout, checkpointing and mixed precision, sharded over all ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    let_fsdp_run_on_cpu()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def train_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, seed: int, length: int = 16
) -> float:
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    tokens = torch.randint(16, (2, length)).to(next(model.parameters()).device)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
