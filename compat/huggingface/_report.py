"""What each part got, as text."""

from collections import Counter
from collections.abc import Iterator

from compat.huggingface import _head
from compat.huggingface._compiled import Cost
from compat.huggingface._decoder import STEP, Decoder
from compat.huggingface._notes import Notes
from compat.long_context.plan import format_bytes

_UNUSED = {
    False: "no training step has reached it",
    True: "left to other code, such as the loss of TRL or of Liger",
}


def _plans(cost: Cost) -> list[str]:
    return [str(plan) for plan in cost.plans if plan.sequence]


def _step(decoder: Decoder) -> Iterator[str]:
    if decoder.leaves_all_blocks_alone:
        yield "no blocks are compiled"
    elif decoder.predicted_peak:
        counts = Counter(decoder.ways)
        yield ", ".join(f"{way.value} in {count} of {counts.total()} blocks" for way, count in counts.items())
        yield f"predicted peak {format_bytes(decoder.predicted_peak)} for the last batch, with the gradients"
    if decoder.offloads:
        yield "what the blocks save is kept in pinned host memory"


def describe(decoder: Decoder, head: _head.Head, notes: Notes) -> str:
    parts = {STEP: (STEP, list(_step(decoder)))}
    for kind, count in Counter(decoder.kinds.values()).items():
        plans = [line for cost in kind.costs.values() for line in _plans(cost)]
        lines = [] if kind.is_left_alone or not kind.graphs else [f"compiled; graphs: {kind.graphs}", *plans]
        parts[kind.name] = (f"{count} x {kind.name}", lines)
    lines = ["compiled, with no full logits", *_plans(head.cost)] if head.cost else []
    parts[_head.NAME] = (_head.NAME, lines)
    text = []
    for name, (title, lines) in parts.items():
        unused = _UNUSED[name == _head.NAME and bool(decoder.predicted_peak)]
        text += [f"{title}:", *(f"  {line}" for line in lines + notes.by_part[name] or [unused])]
    return "\n".join(text)
