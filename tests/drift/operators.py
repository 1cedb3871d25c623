"""Values and gradients of torch's operators on OpInfo's samples, as given and moved to ties and bounds."""

import contextlib
import copy
import functools
import io
import itertools
import re

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES_OF_EACH = 12
# Activations have their corners here.
CORNERS = [0.0, 1.0, -1.0, 0.5, -0.5, 3.0, -3.0, 6.0]


def _operators():
    from torch.testing._internal.common_methods_invocations import op_db

    # To 2.14, the entry for `rand_like` calls `randn_like`.
    return {op.full_name: op for op in op_db if "empty" not in op.name and op.name != "rand_like"}


def _at_ties(sample, corners):
    """Every entry is a corner, or one of the call's own numbers."""
    numbers = [each for each in tree_leaves(sample) if type(each) in (int, float) and abs(each) < 100]
    choices = torch.tensor(corners + numbers, dtype=torch.float64)

    def tied(tensor):
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        values = choices[torch.randint(len(choices), tensor.shape)]
        return values.to(tensor.dtype).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, tied, sample)


def _with_unequal_bounds(args, kwargs):
    """Equal bounds had a bug, and its row must not excuse any other difference of `clamp`."""
    if len(args) == 3 and all(isinstance(each, torch.Tensor) for each in args):
        _, low, high = (each.detach() for each in args)
        high += high == low
    return args, kwargs


def _samples_of(op):
    dtype = next(
        (each for each in (torch.float64, torch.float32) if op.supports_dtype(each, "cpu")), torch.int64
    )
    every = list(
        op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd and dtype.is_floating_point)
    )
    for each in every[:: len(every) // SAMPLES_OF_EACH + 1]:
        sample = tree_map_only(
            torch.Tensor,
            lambda t: t.detach().requires_grad_(t.requires_grad),
            ((each.input, *each.args), each.kwargs),
        )
        yield "as given", sample
        # Ties make a matrix singular, and then a decomposition has no one result.
        if not re.match(r"linalg\.(?!vector_norm)|svd|pca", op.name):
            for corners in (CORNERS[:2], CORNERS):
                tied = _at_ties(sample, corners)
                yield "at ties", _with_unequal_bounds(*tied) if op.name == "clamp" else tied


def _samples(path):
    """Each release draws other samples, so all get those of the first."""
    if not path.exists():
        samples = []
        for name, op in _operators().items():
            with contextlib.suppress(Exception):  # some need a GPU, or hold what cannot be saved
                own = [(name, kind, sample) for kind, sample in _samples_of(op)]
                torch.save(own, io.BytesIO())
                samples += own
        torch.save(samples, path)
    return torch.load(path, weights_only=False)


def with_gradients(function, *args, **kwargs):
    args, kwargs = copy.deepcopy((args, kwargs))
    inputs = [each for each in tree_leaves((args, kwargs)) if getattr(each, "requires_grad", False)]
    results = tree_leaves(function(*args, **kwargs))
    outputs = [each for each in results if getattr(each, "requires_grad", False)]
    if not outputs:
        return results
    weights = [torch.arange(1, each.numel() + 1).view(each.shape).to(each.dtype) for each in outputs]
    return results, torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def _foreach():
    first, second = ([torch.tensor(each, requires_grad=True)] for each in (CORNERS, [0.0, 1.0] * 4))
    operands = {"": (), "number": (1.0,), "numbers": ([1.0],), "tensors": (second,)}
    for name in sorted(name for name in dir(torch) if name.startswith("_foreach_")):
        function = functools.partial(_on_copies, getattr(torch, name))
        for kind, more in operands.items():
            yield f"operator {name}: {kind}", functools.partial(with_gradients, function, first, *more)


def _on_copies(function, tensors, *more):
    copies = [each * 1 for each in tensors]
    return function(copies, *more) or copies


def calls(folder):
    yield from _foreach()
    operators, numbers = _operators(), itertools.count()
    for name, kind, (args, kwargs) in _samples(folder / "samples.pt"):
        label = f"operator {name}: {kind} {next(numbers)}"
        if name in operators:
            yield label, functools.partial(with_gradients, operators[name].op, *args, **kwargs)
