import random

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import compat
from compat._engine.outcomes import what_mattered

NAME = "python_random"


def numbers(x, own):
    return x * own.random() + own.randint(0, 999) + own.uniform(1, 2) + own.randrange(99)


def shuffle_between_draws(x, own):
    order = [0, 1, 2]
    before = own.random()
    random.shuffle(order)
    own.shuffle(order)
    return x * before + order[0] + own.random()


def sample(x, own):
    return x + sum(random.sample([1, 2, 4, 8], 2)) + own.sample([16, 32, 64], 1)[0]


def peek(x, own):
    state = own.getstate()
    ahead = own.randint(0, 999)
    own.setstate(state)
    return x + ahead - own.randint(0, 999) + own.randint(0, 999)


def in_a_loop(x, own):
    for _ in range(3):
        x = x + own.randint(0, 999)
    return x


def seeded_inside(x, own):
    own.seed(5)
    return x + own.randint(0, 999) + random.Random(1).randint(0, 999)


def five_calls(function):
    own = random.Random(3)
    random.seed(1)
    return [function(torch.ones(()), own).item() for _ in range(5)], own.random(), random.random()


@pytest.fixture(autouse=True)
def patched():
    compat.apply(NAME, strict=True)


@pytest.mark.parametrize("function", [numbers, shuffle_between_draws, sample, peek, in_a_loop])
def test_draws_and_later_draws_equal_eagers(function):
    torch.testing.assert_close(five_calls(torch.compile(function, backend="eager")), five_calls(function))


@pytest.mark.parametrize(
    "draw", [lambda own: random.Random().random(), lambda own: own.seed() or own.random()]
)
def test_a_generator_without_a_seed_differs_in_each_call(draw):
    results, *_ = five_calls(torch.compile(lambda x, own: x.double() * draw(own), backend="eager"))
    assert len(set(results)) == 5
    assert what_mattered(NAME)


@pytest.mark.parametrize("function", [seeded_inside, lambda x, own: x.sin() * random.randint(1, 9)])
def test_draws_that_torch_gets_right_stay_in_one_graph(function):
    counter = CompileCounter()
    five_calls(torch.compile(function, backend=counter))
    assert counter.frame_count == 1
    assert not what_mattered(NAME)


def test_fullgraph_warns_and_still_compiles(caplog):
    def pick(x, own):
        return x + (own.sample([1, 2], 1)[0] if newer else own.randint(1, 2))

    newer = compat.torch_matches(">=2.15")
    results, *_ = five_calls(torch.compile(pick, backend="eager", fullgraph=True))
    assert len(set(results)) == 1
    assert "same result in every call" in caplog.text
    assert "test_python_random.py" in caplog.text
