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


def test_fullgraph_draws_anew_from_each_generator_that_it_is_given():
    counter = CompileCounter()
    compiled = torch.compile(numbers, backend=counter, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(five_calls(compiled), five_calls(numbers))
    assert counter.frame_count == 1


class Jitter(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.own = random.Random(seed)

    def forward(self, x):
        return x * 2 + self.own.randint(0, 999)


def test_fullgraph_draws_from_the_generators_of_modules():
    eager, model = (torch.nn.Sequential(Jitter(1), Jitter(2)) for _ in range(2))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert [compiled(torch.ones(())) for _ in range(4)] == [eager(torch.ones(())) for _ in range(4)]


def test_fullgraph_raises_once_a_frozen_state_is_wrong():
    def peek_and_draw(x, own):
        first = own.randint(0, 999)
        return x + first + own.getstate()[1][-1] + own.randint(0, 999)

    compiled, x = torch.compile(peek_and_draw, backend="eager", fullgraph=True), torch.ones(())
    for _ in range(2):
        ours, theirs = random.Random(3), random.Random(3)
        assert (compiled(x, ours), ours.random()) == (peek_and_draw(x, theirs), theirs.random())
    with pytest.raises(RuntimeError, match=r"getstate\(\) at .*test_python_random.py.* would repeat"):
        compiled(x, ours)


@pytest.mark.skipif(compat.torch_matches("<2.14"), reason="torch refuses a shuffle under fullgraph")
def test_fullgraph_raises_once_a_frozen_shuffle_is_wrong():
    def pick(x):
        order = list(range(9))
        random.shuffle(order)
        return x + order[0]

    compiled, results = torch.compile(pick, backend="eager", fullgraph=True), []
    for function in (pick, compiled, compiled):
        random.seed(0)
        results.append((function(torch.ones(())), random.random()))
    assert results == results[:1] * 3
    with pytest.raises(RuntimeError, match="would repeat"):
        compiled(torch.ones(()))


def test_a_generator_that_is_seeded_before_its_first_draw_stays_inside_cond():
    def branch(x):
        own = random.Random()
        own.seed(1)
        return x * own.randint(1, 9)

    compiled = torch.compile(lambda x: torch.cond(x.sum() > 0, branch, torch.neg, (x,)), backend="aot_eager")
    assert compiled(torch.ones(())) == branch(torch.ones(()))
    assert not what_mattered(NAME)


@pytest.mark.parametrize("draws", [False, True])
def test_a_generator_without_a_seed_leaves_the_graph_as_a_new_one(draws):
    def make(x):
        own = random.Random()
        return x + own.random() if draws else x, own

    compiled = torch.compile(make, backend="eager", fullgraph=True)
    assert len({compiled(torch.ones(()))[1].random() for _ in range(4)}) == 4


@pytest.mark.parametrize("method", ["gauss", "betavariate"])
def test_other_methods_draw_anew(method):
    def draw(x, own):
        return x + own.randint(0, 9) + getattr(own, method)(1, 2) + own.choice([1, 2, 3])

    torch.testing.assert_close(five_calls(torch.compile(draw, backend="eager")), five_calls(draw))
