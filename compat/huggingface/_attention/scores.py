"""One description of an attention: what it does between its two products."""

import dataclasses
import functools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Among the arguments of a `ScoreOp`. The others are numbers.
SCORES = "scores"


def _selected(index: Tensor, sees: Tensor) -> Tensor:
    """`sees` gives the number of keys, and an index of that size selects none."""
    return sees.new_zeros(*index.shape[:3], sees.shape[3] + 1).scatter_(3, index, True)[..., :-1]


ON_SCORES: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "tanh": torch.tanh,
    "where": torch.where,
    "masked_fill": torch.masked_fill,
    "max": lambda scores, least: torch.maximum(scores, scores.new_full((), least)),
}
# A bias may be worked out with these too.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **ON_SCORES,
    **{name: vars(operator)[name] for name in ("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "neg")},
    "to": lambda scores: scores,
    "selected": _selected,
    "abs": torch.abs,
    "clamp": torch.clamp,
    "gather": lambda table, index: table.gather(3, index.expand(*table.shape[:3], -1)),
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Operand(NamedTuple):
    """One of the op's tensors, which broadcasts to rows by heads by queries by keys."""

    place: int
    # Then its last dimension is not the keys', and a bias is looked up in it.
    is_table: bool = False


class MaskValues(NamedTuple):
    """The mask that the op's layout stands for, by its entries."""

    seen: float
    hidden: float
    dtype: str

    def to(self, dtype: torch.dtype) -> "MaskValues":
        seen, hidden = torch.tensor(self[:2], dtype=torch.float64, device="cpu").to(dtype).tolist()
        return MaskValues(seen, hidden, name_of(dtype))

    def dense(self, sees: Tensor) -> Tensor:
        if self == SEES:
            return sees
        hidden = torch.full_like(sees, self.hidden, dtype=getattr(torch, self.dtype))
        return hidden.masked_fill_(sees, self.seen)


SEES = MaskValues(True, False, "bool")


def _is_vanishing(score: Any) -> bool:
    return isinstance(score, float) and score <= torch.finfo(torch.float16).min


class ScoreOp(NamedTuple):
    function: str
    # Among them may be other such ops, which work out a bias.
    arguments: tuple[Any, ...]
    # Of its result.
    dtype: str

    def leaves(self) -> Iterator[Any]:
        for each in self.arguments:
            yield from each.leaves() if isinstance(each, ScoreOp) else [each]

    @property
    def hidden_score(self) -> float | None:
        """What it gives the keys that the layout hides, if it leaves all others alone."""
        match self.function, *self.arguments:
            case ("add", "scores", MaskValues(0, score)) | ("add", MaskValues(0, score), "scores"):
                pass
            case "masked_fill", "scores", MaskValues(False, True), score:
                pass
            case "where", MaskValues(True, False), "scores", score:
                pass
            case _:
                return None
        return float(score) if _is_vanishing(score) else None

    @property
    def factor(self) -> float | None:
        """None unless it only scales the scores that count."""
        match self.function, *self.arguments:
            case ("mul", "scores", int() | float() as factor) | ("mul", int() | float() as factor, "scores"):
                return factor
            case "div", "scores", int() | float() as divisor:
                return 1 / divisor
        return 1 if self.changes_nothing else None

    @property
    def changes_nothing(self) -> bool:
        return self.function == "to" or (self.function == "max" and _is_vanishing(self.arguments[1]))


def _value_of(argument: Any, scores: Tensor, operands: Sequence[Tensor], sees: Tensor) -> Any:
    if isinstance(argument, Operand):
        return operands[argument.place]
    if isinstance(argument, MaskValues):
        return argument.dense(sees)
    if isinstance(argument, ScoreOp):
        values = (_value_of(each, scores, operands, sees) for each in argument.arguments)
        return FUNCTIONS[argument.function](*values).to(getattr(torch, argument.dtype))
    return scores if argument == SCORES else argument


@dataclasses.dataclass(frozen=True)
class Scores:
    # Of the product of queries and keys.
    dtype: str
    ops: tuple[ScoreOp, ...]
    dropout: float = 0.0
    # The last operand is then one more score for each query, of a key that has no value.
    has_sinks: bool = False
    # Of a call with no layout.
    is_causal: bool = False
    # Whether the ops are those of `scaled_dot_product_attention`: a scale, and then any mask.
    is_sdpa: bool = False

    @classmethod
    def of_sdpa(cls, dtype: torch.dtype, scale: float, mask: Any, **rest: Any) -> "Scores":
        """`mask` is an `Operand` or `MaskValues`, with whether it is boolean, or None."""
        exact = name_of(torch.promote_types(dtype, torch.float32))
        ops = [ScoreOp("mul", (SCORES, scale), exact)]
        if mask is not None:
            entries, is_boolean = mask
            arguments = (entries, SCORES, -math.inf) if is_boolean else (SCORES, entries)
            ops.append(ScoreOp("where" if is_boolean else "add", arguments, exact))
        return cls(exact, tuple(ops), is_sdpa=True, **rest)

    @functools.cached_property
    def _around_the_mask(self) -> tuple[Sequence[ScoreOp], float | None]:
        """The ops before the layout's mask, and a hidden key's score. Or all ops, and None."""
        for place, op in enumerate(self.ops):
            if op.hidden_score is not None and all(each.changes_nothing for each in self.ops[place + 1 :]):
                return self.ops[:place], op.hidden_score
        return self.ops, None

    @property
    def skips_hidden_keys(self) -> bool:
        """Whether they get no weight beside a key that is seen. An operand could be a second mask."""
        before, hidden = self._around_the_mask
        has_tensors = any(isinstance(each, Operand | MaskValues) for op in before for each in op.leaves())
        return hidden is not None and not has_tensors

    @property
    def blind_queries_get_zeros(self) -> bool:
        """Otherwise a query that sees no key weighs all alike, as left padding does in `"eager"` models."""
        return self.has_sinks or self._around_the_mask[1] == -math.inf

    @property
    def scale(self) -> float | None:
        """None if a fused kernel cannot compute these scores."""
        factors = [op.factor for op in self._around_the_mask[0]]
        scale = None if None in factors else math.prod(factors)  # type: ignore[arg-type]
        return float(scale) if scale and scale > 0 else None

    @functools.cached_property
    def tables(self) -> set[int]:
        """The places of those operands."""
        leaves = (each for op in self.ops for each in op.leaves())
        return {each.place for each in leaves if isinstance(each, Operand) and each.is_table}

    def for_sdpa(self, operands: Sequence[Tensor], sees: Tensor) -> tuple[float, Tensor | None]:
        """Its scale and its mask."""
        scaling, *masking = self.ops
        entries = (each for op in masking for each in op.arguments if isinstance(each, tuple))
        return scaling.arguments[1], next((_value_of(each, sees, operands, sees) for each in entries), None)

    def changed(self, scores: Tensor, operands: Sequence[Tensor], sees: Tensor) -> Tensor:
        for op in self.ops:
            scores = _value_of(op, scores, operands, sees)
        return scores

    def __str__(self) -> str:
        """An op takes no other objects than tensors, numbers and text."""
        return json.dumps([getattr(self, field.name) for field in dataclasses.fields(self)])

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Scores":
        def argument(value: Any) -> Any:
            if not isinstance(value, list):
                return value
            if isinstance(value[0], str):
                return ScoreOp(value[0], tuple(map(argument, value[1])), value[2])
            return Operand(*value) if len(value) == 2 else MaskValues(*value)

        dtype, lines, *rest = json.loads(text)
        return Scores(dtype, tuple(map(argument, lines)), *rest)
