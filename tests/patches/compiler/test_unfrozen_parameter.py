import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import compat


@pytest.fixture(autouse=True)
def patched():
    compat.apply("unfrozen_parameter", strict=True)


def gradients(run, tensors, device):
    run(torch.ones(3, 4, device=device, requires_grad=True)).sum().backward()
    found = [each.grad for each in tensors]
    for each in tensors:
        each.grad = None
    return found


@pytest.mark.parametrize("by_block", [False, True])
def test_blocks_that_are_unfrozen_one_by_one_get_eagers_gradients(by_block, device):
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(*(Block(4, 4) for _ in range(3))).to(device).requires_grad_(False)
    reference = copy.deepcopy(model)
    run = model if by_block else torch.compile(model, backend="aot_eager", fullgraph=True)
    for block in model if by_block else ():
        block.compile(backend="aot_eager", fullgraph=True)
    for place in (None, 2, 1, 0):
        for each in (model, reference) if place is not None else ():
            each[place].requires_grad_(True)
        torch.testing.assert_close(
            gradients(run, list(model.parameters()), device),
            gradients(reference, list(reference.parameters()), device),
        )


@pytest.mark.parametrize("turns_gradients_on", [False, True])
def test_a_plain_tensor_in_a_dict(turns_gradients_on, device):
    tensors = {"scale": torch.ones(4, device=device)}

    @torch.compile(backend="aot_eager", fullgraph=True)
    def scaled(x):
        with torch.enable_grad():
            return x * tensors["scale"]

    def run(x):
        with torch.set_grad_enabled(not turns_gradients_on):
            return scaled(x)

    assert gradients(run, [tensors["scale"]], device) == [None]
    tensors["scale"].requires_grad = True
    assert gradients(run, [tensors["scale"]], device)[0].tolist() == [3.0] * 4


@pytest.mark.skipif(compat.torch_matches(">=2.12"), reason="torch itself compiles again")
@pytest.mark.parametrize("is_trained", [False, True], ids=["unfrozen in an evaluation", "frozen in training"])
def test_a_job_that_stock_gets_right_compiles_once(is_trained, device):
    layer, counter = nn.Linear(4, 4).to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter)
    for requires_grad in (is_trained, not is_trained):
        layer.weight.requires_grad_(requires_grad)
        with torch.set_grad_enabled(is_trained):
            compiled(torch.ones(4, device=device))
    assert counter.frame_count == 1


def under_no_grad(layer, x):
    with torch.no_grad():
        return layer(x)


def under_inference_mode(layer, x):
    with torch.inference_mode():
        return layer(x)


@pytest.mark.skipif(compat.torch_matches(">=2.12"), reason="torch itself compiles again")
@pytest.mark.parametrize(
    "teach",
    [
        under_no_grad,
        under_inference_mode,
        lambda layer, x: x @ layer.weight.detach(),
        lambda layer, x: x @ layer.weight.data,
    ],
    ids=["no_grad", "inference_mode", "detach", "data"],
)
def test_unfreezing_a_teacher_compiles_no_more_than_in_stock(teach, device):
    def graphs():
        torch.compiler.reset()
        teacher, student = (nn.Linear(4, 4).to(device) for _ in range(2))
        counter = CompileCounterWithBackend("eager")
        compiled = torch.compile(lambda x: student(x) - teach(teacher, x), backend=counter, fullgraph=True)
        for requires_grad in (False, True):
            teacher.requires_grad_(requires_grad)
            compiled(torch.ones(4, device=device))
        return counter.frame_count

    ours = graphs()
    compat.revert("unfrozen_parameter")
    assert ours <= graphs()


def test_a_penalty_on_the_trained_parameters_follows_freezing(device):
    layer = nn.Linear(4, 4).to(device)

    def penalty():
        return sum(each.square().sum() for each in layer.parameters() if each.requires_grad)

    compiled = torch.compile(penalty, backend="aot_eager", fullgraph=True)
    for requires_grad in (True, False, True):
        layer.weight.requires_grad_(requires_grad)
        torch.testing.assert_close(compiled(), penalty())


def test_inputs_that_dynamo_turns_into_tensors():
    settings = {"array": torch.ones(2).numpy()}

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def scaled(x):
        return x * torch.from_numpy(settings["array"]) * settings["rate"]

    for rate in (2.0, 3.0):
        settings["rate"] = rate
        assert scaled(torch.ones(2, requires_grad=True)).tolist() == [rate] * 2


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.detach().sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def clamped_in_place(weight):
    with torch.no_grad():
        return weight.clamp_(-1, 1)


def doubled_if_trained(weight):
    return weight * (2 if (weight + 1).requires_grad else 1)


@pytest.mark.parametrize("use", [lambda w: StraightThrough.apply(w), clamped_in_place, doubled_if_trained])
def test_a_flag_that_matters_indirectly(use, device):
    layer = nn.Linear(4, 4).to(device)

    def run(x):
        return x @ use(layer.weight)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for requires_grad in (use is doubled_if_trained, use is not doubled_if_trained):
        layer.weight.requires_grad_(requires_grad)
        torch.testing.assert_close(*(gradients(each, [layer.weight], device) for each in (compiled, run)))
        torch.testing.assert_close(*(each(torch.ones(4, device=device)) for each in (compiled, run)))


SCALE = torch.ones(4)


def test_a_global_tensor():
    compiled = torch.compile(lambda x: x * SCALE, backend="aot_eager", fullgraph=True)
    for requires_grad in (False, True):
        (found,) = gradients(compiled, [SCALE.requires_grad_(requires_grad)], "cpu")
    assert found.tolist() == [3.0] * 4
