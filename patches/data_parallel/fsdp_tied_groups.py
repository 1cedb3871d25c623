"""FSDP2 silently unties a weight that modules in two of its groups share, such as an embedding and a head.

Each group makes its own shard of the weight, and the two then train apart. We raise at the end of the first
backward in which that matters. From 2.12 torch raises by itself, but only if both groups have one root. A job
that ties the shards again, or that does not train the weight, goes on.

Where the ranks do not divide the weight, one group of such a tied shard went on with a padded copy that no
step updated. We give both the same one.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.data_parallel._fsdp import groups_of
from compat.patches.data_parallel._fsdp_probe import ones_linear, shard

_FSDP = "torch.distributed.fsdp._fully_shard"

# By the weight that a model had before sharding, each `FSDPParam` that was made from it.
_made_from: Any = WeakIdKeyDictionary()
# By `FSDPParam`, the others of the same weight. It is empty in a job with no such weight.
_twins: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()


def _note_origin(original: Callable[..., None], self: Any, param: Any, *args: Any, **kwargs: Any) -> None:
    original(self, param, *args, **kwargs)
    earlier = _made_from.setdefault(param, weakref.WeakSet())
    for twin in earlier:
        _twins.setdefault(self, weakref.WeakSet()).add(twin)
        _twins.setdefault(twin, weakref.WeakSet()).add(self)
    earlier.add(self)


def _share_padded_shard(original: Callable[..., None], self: Any) -> None:
    original(self)
    for twin in () if torch.compiler.is_dynamo_compiling() else _twins.get(self, ()):
        if twin.sharded_param is self.sharded_param:
            twin._sharded_param_data = self._sharded_param_data


def _train_apart(first: Any, second: Any, of_this_model: set[Any]) -> bool:
    """Two roots may be two models, so there we wait until both shards have a gradient."""
    shards = first.sharded_param, second.sharded_param
    if shards[0] is shards[1]:
        return False
    if of_this_model.issuperset((first, second)):
        return any(each.requires_grad for each in shards)
    return all(each.grad is not None for each in shards)


def _refuse_untied(original: Callable[..., None], self: Any) -> None:
    original(self)
    if torch.compiler.is_dynamo_compiling() or not _twins:
        return
    groups = [group for state in self._state_ctx.all_states for group in groups_of(state)]
    of_this_model = {each for group in groups for each in group.fsdp_params}
    for first in of_this_model.intersection(_twins):
        for second in _twins[first]:
            if _train_apart(first, second, of_this_model):
                raise ValueError(
                    f"compat: {_name(first)} and {_name(second)} were one shared weight, but are in two "
                    "FSDP2 groups, which would train them apart. Put both modules in one group, with "
                    "fully_shard([first, second]), or tie them again after sharding"
                )


def _name(parameter: Any) -> str:
    return f"{parameter._param_fqn} of a {type(parameter._module_info.module).__name__}"


def _probe() -> str:
    model: Any = torch.nn.Sequential(ones_linear(), ones_linear())
    model[1].weight = model[0].weight
    for layer in model:
        shard(layer)
    try:
        model(torch.ones(1, 2)).sum().backward()
    except ValueError as error:
        return "refused" if "shared" in str(error) else str(error)
    return "untied"


PATCH = Patch(
    name="fsdp_tied_groups",
    summary="FSDP2 silently unties a weight that two groups share",
    range=">=2.6",
    upstream="https://github.com/huggingface/accelerate/pull/4171",
    edits=(
        Wrap(f"{_FSDP}._fsdp_param:FSDPParam.__init__", _note_origin),
        Wrap(f"{_FSDP}._fsdp_param:FSDPParam.reset_sharded_param", _share_padded_shard),
        Wrap(f"{_FSDP}._fsdp_state:FSDPState._root_post_backward_final_callback", _refuse_untied),
    ),
    probe=Probe(_probe, "refused", ranks=1),
)
