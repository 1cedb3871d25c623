"""Gradients are too small when pipeline steps accumulate, or too large if a schedule splits its backward.

At its end, `schedule.step()` divides each `.grad` by the number of microbatches, including what earlier steps
left there. Up to 2.9, `ScheduleDualPipeV` and the other schedules on torch's private runtime do not divide at
all for a stage whose last backward is split in two. From 2.12, each change between training and `eval()` also
drops the gradients of FSDP stages, as it infers their shapes anew.

We multiply the earlier gradients by the same number first, which needs no memory, so steps without
`zero_grad` add up. We divide for a split backward too, and never in `eval()`. With `scale_grads=False`
nothing is scaled. The gradients of FSDP stages are kept, whatever `scale_grads` is.

- If your job makes up for the wrong scale, take that out.
- To free the gradients for an evaluation, call `zero_grad()` first.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches

_PACKAGE = "torch.distributed.pipelining"


def _gradients(stage: Any) -> list[torch.Tensor]:
    # After an evaluation, FSDP may show gathered parameters in place of the shards that hold the gradients.
    divided = (reference() for reference in getattr(stage, "_compat_divided", ()))
    parameters = dict.fromkeys([*stage.submod.parameters(), *divided])
    return [p.grad for p in parameters if p is not None and p.grad is not None]


def _is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _forgets_to_divide(schedule: Any, stage: Any) -> bool:
    """To 2.9, the runtime divides only if a stage's last backward is whole, not split in two."""
    order = getattr(schedule, "pipeline_order_with_comms", None)
    if not order or not torch_matches("<2.10"):
        return False
    for action in reversed(order[schedule.rank]):
        for part in reversed(getattr(action, "sub_actions", None) or [action]):
            kind = part.computation_type.name
            if part.stage_index == stage.stage_index and kind in ("FULL_BACKWARD", "BACKWARD_WEIGHT"):
                return bool(kind == "BACKWARD_WEIGHT")
    return False


@torch.no_grad()
def _scale_up_earlier_gradients(schedule: Any, stage: Any) -> bool:
    """True if there were any."""
    # A schedule of the user's own may never divide, and FSDP stages may put it off to a later step.
    is_torchs_own = type(schedule)._step_microbatches.__module__.startswith(_PACKAGE)
    has_divided = getattr(stage, "_compat_has_divided", is_torchs_own)
    stage._compat_has_divided = False
    gradients = _gradients(stage) if has_divided else []
    for gradient in gradients:
        gradient.mul_(schedule._n_microbatches)
    # Once only, since it waits for the device, and `zero_grad` may leave zeros at every step.
    if gradients and not hasattr(stage, "_compat_was_checked") and not _is_captured(gradients[0]):
        stage._compat_was_checked = True
        if any(getattr(gradient, "_local_tensor", gradient).any() for gradient in gradients):
            mattered(
                "pipeline_accumulate", "a pipeline step would have shrunk the gradients of earlier steps"
            )
    return bool(gradients)


@torch.no_grad()
def _scale_back(schedule: Any, stage: Any) -> None:
    if not stage._compat_has_divided:
        for gradient in _gradients(stage):
            gradient.div_(schedule._n_microbatches)
        stage._compat_has_divided = True


def _sharded_modules(stages: Any) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule

    return [each for stage in stages for each in stage.submod.modules() if isinstance(each, FSDPModule)]


def _held_parameters(module: Any) -> list[Any]:
    return [each for group in module._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]


def _step(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    stages = self._stages if hasattr(self, "_stages") else [self._stage]
    is_scaled = self.scale_grads and self._n_microbatches > 1
    run = functools.partial(original, self, *args, **kwargs)
    result = _run_scaled(run, self, stages) if is_scaled else run()
    # From 2.15 an evaluation leaves modules gathered, and their `zero_grad` would miss the shards.
    for module in _sharded_modules(stages) if not self._has_backward and torch_matches(">=2.15") else ():
        if any(each.sharded_param.grad is not None for each in _held_parameters(module)):
            module.reshard()
    return result


def _run_scaled(run: Callable[[], Any], schedule: Any, stages: list[Any]) -> Any:
    for stage in stages:
        stage._compat_evaluates = not schedule._has_backward
    scaled = [
        stage for stage in stages if schedule._has_backward and _scale_up_earlier_gradients(schedule, stage)
    ]
    try:
        result = run()
    except Exception:  # the job may skip this batch and use the gradients that it has
        for stage in scaled:
            _scale_back(schedule, stage)
        raise
    finally:
        for stage in stages:
            stage._compat_evaluates = False
    for stage in stages:
        if schedule._has_backward and not stage._compat_has_divided and _forgets_to_divide(schedule, stage):
            stage.scale_grads(schedule._n_microbatches)
            mattered(
                "pipeline_accumulate", "a stage whose last backward is split would have ignored scale_grads"
            )
    return result


def _divide(original: Callable[..., None], self: Any, grad_scale_factor: int) -> None:
    if not getattr(self, "_compat_evaluates", False):
        original(self, grad_scale_factor)
        self._compat_has_divided = True
        self._compat_divided = [weakref.ref(parameter) for parameter in self.submod.parameters()]


def _keep_sharded_gradients(
    original: Callable[..., Any],
    self: Any,
    stages: Any,
    args: Any,
    kwargs: Any,
    target: Any,
    fwd_initialized: bool,
    bwd_initialized: bool,
    *rest: Any,
    **options: Any,
) -> Any:
    kept = {}
    if not fwd_initialized or self._has_backward != bwd_initialized:
        held = [each for module in _sharded_modules(stages) for each in _held_parameters(module)]
        # A step with `finalize_gradients=False` leaves its gradients on the gathered copies.
        copies = [each._unsharded_param for each in held if hasattr(each, "_unsharded_param")]
        kept = {p: p.grad for p in [*(each.sharded_param for each in held), *copies] if p.grad is not None}
    for parameter in kept:
        parameter.grad = None  # or the trial backward could add to it
    try:
        return original(
            self, stages, args, kwargs, target, fwd_initialized, bwd_initialized, *rest, **options
        )
    finally:
        for parameter, gradient in kept.items():
            parameter.grad = gradient


def _probe() -> float:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer: Any = torch.nn.Linear(1, 1, bias=False)
    example = torch.ones(1, 1)
    stage = PipelineStage(layer, 0, 1, example.device, input_args=(example,), output_args=(layer(example),))
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, target: output.mean())
    gradients = []
    for _ in range(2):
        schedule.step(torch.ones(2, 1), target=torch.ones(2, 1))
        gradients.append(float(layer.weight.grad))
    return gradients[1] / gradients[0]


PATCH = Patch(
    name="pipeline_accumulate",
    summary="A pipeline step shrinks the gradients that earlier steps have accumulated",
    range=">=2.7",
    edits=(
        Wrap(f"{_PACKAGE}.schedules:PipelineScheduleSingle.step", _step, same_parameters=True),
        Wrap(f"{_PACKAGE}.schedules:PipelineScheduleMulti.step", _step, same_parameters=True),
        Wrap(f"{_PACKAGE}.stage:_PipelineStageBase.scale_grads", _divide),
        Wrap(
            f"{_PACKAGE}.schedules:_PipelineSchedule._initialize_pp_stages",
            _keep_sharded_gradients,
            range=">=2.12",
        ),
    ),
    probe=Probe(_probe, 2.0, ranks=1),
)
