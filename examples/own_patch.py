"""`parameters_to_vector` raises for a model in the channels-last format."""

from collections.abc import Callable, Iterable

import torch

import compat


def flatten_any_layout(
    original: Callable[..., torch.Tensor], parameters: Iterable[torch.Tensor]
) -> torch.Tensor:
    return original(parameter.contiguous() for parameter in parameters)


def probe() -> torch.Tensor:
    weight = torch.arange(4.0).reshape(1, 2, 1, 2).to(memory_format=torch.channels_last)
    return torch.nn.utils.parameters_to_vector([weight])


PATCH = compat.register(
    compat.Patch(
        name="channels_last_vector",
        summary="parameters_to_vector raises for channels-last weights",
        range=">=2.6",
        edits=(
            compat.Wrap(
                "torch.nn.utils.convert_parameters:parameters_to_vector", flatten_any_layout, in_place=True
            ),
        ),
        probe=compat.Probe(probe, want=[0, 1, 2, 3]),
    )
)
