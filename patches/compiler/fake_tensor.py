"""Compiled code sees a DeepSpeed ZeRO-3 parameter as empty: shapes come out wrong, or a matmul refuses it.

Such a parameter, which has `ds_id` and `ds_shape`, is `empty(0)` while it is not gathered. We have Dynamo and
AOTAutograd trace a stand-in of shape `ds_shape` instead, which takes no memory and may have any dtype.
`fake_tensor_guards` then keeps one graph whether the parameter is gathered or not.

Neither patch gathers the parameter at run time. That is up to DeepSpeed's hooks, your own backend, or
[`compat.zero3`](zero3.md).
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.compiler._partitioned import TracedAtFullShape, full_form, released_parameter, stand_in


def _record_full_shape(original: Callable[..., Any], e: Any, tx: Any, *, source: Any, **kwargs: Any) -> Any:
    form = full_form(e)
    if form is None:
        return original(e, tx, source=source, **kwargs)
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    full = stand_in(e, form)
    fake = original(full, tx, source=source, **kwargs)
    contexts = tx.output.tracing_context.tensor_to_context
    contexts[e] = contexts[full]
    # Torch's guard reads the real tensor, on which all released parameters look alike.
    record = tx.output.input_source_to_sizes_strides[source] = TracedAtFullShape(
        size=e.size(), stride=e.stride()
    )
    record.form = form
    install_guard(AttrSource(source, "ds_shape").make_guard(GuardBuilder.EQUALS_MATCH))
    return fake


def _fake_at_full_shape(original: Callable[..., Any], self: Any, tensor: Any, **kwargs: Any) -> Any:
    form = full_form(tensor)
    return original(self, tensor if form is None else stand_in(tensor, form), **kwargs)


def _probe() -> list[int]:
    count_rows = torch.compile(lambda x, weight: x * weight.shape[0], backend="aot_eager")
    return [int(count_rows(torch.ones(()), released_parameter(rows, 2))) for rows in (3, 7)]


PATCH = Patch(
    name="fake_tensor",
    summary="A released ZeRO-3 parameter is traced as an empty tensor",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/115484",
    edits=(
        Wrap("torch._dynamo.variables.builder:wrap_to_fake_tensor_and_record", _record_full_shape),
        Wrap("torch._subclasses.fake_tensor:FakeTensorMode.from_tensor", _fake_at_full_shape),
    ),
    probe=Probe(_probe, [3, 7]),
    changes_compiled_code=True,
)
