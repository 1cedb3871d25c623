"""FSDP2 adds one parameter's gradient to another's, or hangs, when ranks use different parameters of a group.

Each rank packs the gradients that it has, and the reduction takes the packs to be alike. A rank cannot know
what the others used without a collective in every backward. Zeros for the missing gradients mend it, but a
parameter that no rank used then gets weight decay and momentum, so that changes healthy jobs.

We warn when a rank first lacks some gradients of a group. The option `zero_fill` gives the zeros.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered, unmended, what_mattered
from compat.patches.data_parallel._fsdp import give_zero_gradient, has_gradient
from compat.patches.data_parallel._fsdp_probe import TwoExperts, first_gradient, shard

_NAME = "fsdp_experts_by_rank"


@dataclasses.dataclass(frozen=True)
class Options:
    zero_fill: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.zero_fill, bool):
            raise ValueError(f"zero_fill must be True or False, not {self.zero_fill!r}")


def _lacking_gradients(group: Any, *, even_all: bool) -> list[Any]:
    gathered = [p for p in group.fsdp_params if hasattr(p, "_unsharded_param")]
    lacking = [p for p in gathered if p._unsharded_param.requires_grad and not has_gradient(p)]
    # A group is also finished when it did not run, and again after it has been reduced.
    ran = even_all and group._training_state.name == "PRE_BACKWARD"
    took_part = lacking and (ran or any(map(has_gradient, gathered)))
    return lacking if took_part and group.mesh_info.mesh.size() > 1 else []


def _check_gradients(options: Options, original: Callable[..., None], self: Any, *args: Any) -> None:
    torch_fills = getattr(self, "reduce_scatter_unused_params", False)
    will_reduce = self.reduce_grads and not torch_fills and not torch.compiler.is_dynamo_compiling()
    # To have none at all is no cause to warn: a module that ran twice gets them with its last backward.
    if will_reduce and (lacking := _lacking_gradients(self, even_all=options.zero_fill)):
        name = lacking[0]._param_fqn
        if options.zero_fill:
            for parameter in lacking:
                give_zero_gradient(parameter)
            mattered(_NAME, f"{name} had no gradient on this rank, and got zeros")
        else:
            unmended(
                _NAME,
                f"{name} has no gradient on this rank. That is harmless if it has none on any rank. If it "
                f"has, FSDP2 mixes up gradients or hangs: use compat.apply('{_NAME}', zero_fill=True)",
            )
    original(self, *args)


def _probe() -> str:
    model = shard(TwoExperts())
    model(torch.ones(1, 2), torch.distributed.get_rank()).backward()
    is_right = [first_gradient(parameter) for parameter in model.parameters()] == [0.5, 0.5]
    return "right or reported" if is_right or what_mattered(_NAME) else "silently wrong"


PATCH = Patch(
    name=_NAME,
    summary="FSDP2 silently mixes up gradients when ranks use different parameters; we warn",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/158719",
    options=Options,
    edits=(
        Wrap(
            "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward",
            _check_gradients,
        ),
    ),
    probe=Probe(_probe, "right or reported", ranks=2),
)
