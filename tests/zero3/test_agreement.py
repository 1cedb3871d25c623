"""`Agreement` on simulated ranks: threads that meet at each collective, with no process group."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("deepspeed")

from compat.zero3._agreement import Agreement, Round

pytestmark = pytest.mark.integration

WEIGHTS = 5
VOTE = "vote"


class Network:
    """Matches each rank's nth collective with the others' nth, and fails where a real job would hang."""

    def __init__(self, world):
        self._sent = [[] for _ in range(world)]
        self._gone = set()
        self._changed = threading.Condition()

    def meet(self, rank, collective, payload=None):
        with self._changed:
            number = len(self._sent[rank])
            self._sent[rank].append((collective, payload))
            self._changed.notify_all()
            for other, sent in enumerate(self._sent):
                while len(sent) <= number:
                    assert other not in self._gone, f"rank {rank} waits in {collective} for rank {other}"
                    self._changed.wait()
            collectives, payloads = zip(*(sent[number] for sent in self._sent), strict=True)
        assert set(collectives) == {collective}, f"the ranks are in different collectives: {collectives}"
        return payloads

    def leave(self, rank):
        with self._changed:
            self._gone.add(rank)
            self._changed.notify_all()


@dataclasses.dataclass
class Record:
    """What one rank issued in one pass."""

    rounds: list = dataclasses.field(default_factory=list)
    votes: int = 0


def union_of(rounds):
    gathers = frozenset().union(*(each.gathers for each in rounds))
    return Round(gathers, frozenset().union(*(each.reductions for each in rounds)))


def run_rank(network, rank, passes):
    records = []

    def unite(marks):
        records[-1].votes += 1
        return [max(column) for column in zip(*network.meet(rank, VOTE, bytes(marks)), strict=True)]

    def run(agreed):
        records[-1].rounds.append(agreed)
        network.meet(rank, agreed)

    try:
        agreement = Agreement(WEIGHTS, unite, run)
        for kind, wishes in passes:
            records.append(record := Record())
            agreement.begin(kind)
            for wish in wishes[rank]:
                # A round that ran before the wish does not serve it: its buffer is gone, or held zeros.
                before = len(record.rounds)
                agreement.obtain(wish)
                served = union_of(record.rounds[before:])
                assert wish.gathers <= served.gathers
                assert wish.reductions <= served.reductions
            assert agreement.has_communicated == bool(record.rounds)
            agreement.finish()
        return records
    finally:
        network.leave(rank)


def simulate(passes):
    """A pass is its kind and each rank's wishes. Returns each pass's record, which all ranks share."""
    world = len(passes[0][1])
    network = Network(world)
    with ThreadPoolExecutor(world) as pool:
        ranks = [pool.submit(run_rank, network, rank, passes) for rank in range(world)]
    assert [rank.exception() for rank in ranks] == [None] * world
    assert all(rank.result() == ranks[0].result() for rank in ranks)
    return ranks[0].result()


@st.composite
def jobs(draw):
    """Each rank has a habit for each kind of pass, so scripts form. Then some ranks stray from it."""
    indices = st.frozensets(st.integers(0, WEIGHTS - 1), max_size=2)
    wishes = st.lists(st.builds(Round, indices, indices), max_size=4)
    ranks = range(draw(st.integers(1, 4)))
    habits = {kind: [draw(wishes) for _ in ranks] for kind in ("forward", "backward")}
    passes = []
    for _ in range(draw(st.integers(1, 4))):
        passes += list(habits.items()) * draw(st.integers(0, 3))
        kind = draw(st.sampled_from(list(habits)))
        strays = draw(st.dictionaries(st.sampled_from(ranks), wishes))
        passes.append((kind, [strays.get(rank, habits[kind][rank]) for rank in ranks]))
    return passes


@settings(max_examples=100)
@given(jobs())
def test_all_ranks_run_the_same_rounds_and_each_wish_is_served(passes):
    history = {}
    for (kind, wishes), record in zip(passes, simulate(passes), strict=True):
        earlier = history.setdefault(kind, [])
        if [wishes_then for wishes_then, _ in earlier[-2:]] == [wishes, wishes]:
            assert record == Record(earlier[-1][1].rounds, votes=1)
        earlier.append((wishes, record))


def gathers(*indices):
    return [Round(gathers=frozenset({index})) for index in indices]


def test_a_round_is_the_union_of_the_wishes():
    reduction = Round(reductions=frozenset({0}))
    (record,) = simulate([("forward", [gathers(0, 1), [*gathers(4), reduction], []])])
    assert record.rounds == [union_of(gathers(0, 4)), union_of([*gathers(1), reduction])]


def test_a_rank_that_strays_plays_the_script_out_and_then_asks():
    usual, strayed = [gathers(0, 1, 2)] * 2, [gathers(0, 1, 2), gathers(1, 0)]
    records = simulate([("forward", wishes) for wishes in [*[usual] * 3, strayed, *[usual] * 3]])
    assert records[3].rounds == gathers(0, 1, 2, 0)
    # The script is dropped, and forms again without the stray round.
    assert [record.votes for record in records] == [4, 4, 1, 2, 4, 4, 1]
    assert records[-1].rounds == gathers(0, 1, 2)


def test_each_kind_of_pass_has_its_own_script():
    step = [("forward", [gathers(0, 1)] * 2), ("backward", [gathers(1, 0)] * 2)]
    assert simulate(step * 3)[-2:] == [Record(gathers(0, 1), votes=1), Record(gathers(1, 0), votes=1)]
