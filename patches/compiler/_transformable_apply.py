"""Run the two graphs that Dynamo made of an `autograd.Function` as a Function that `torch.func` accepts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter


class _Place(int):
    """An index into a Function's inputs and then its outputs."""


class _Differentiable(Interpreter):
    """Dynamo turns gradients off in both graphs, but a second derivative needs them."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target is torch._C._set_grad_enabled else super().call_function(target, args, kwargs)


def _with_derivative(value: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """The value stays, as the twin may have drawn other random numbers."""
    return value + (twin - twin.detach()).nan_to_num() if value.is_floating_point() else value


def apply(forward_graph: GraphModule, backward_graph: GraphModule, args: Sequence[Any], options: Any) -> Any:
    # Older graphs take a place for `ctx`, and give a gradient only for their first arguments.
    context = [None] if "args_tensor_mask" in options else []
    # For each value that the backward takes: its place among the inputs and outputs, or the value itself.
    places: list[Any] = []
    result_count, is_single = 0, False

    def tensor_places() -> list[int]:
        return [place for place in places if isinstance(place, _Place)]

    def is_own(place: Any) -> bool:
        """Torch 2.11 returns all that the forward computes, and then ignores the gradients for it."""
        if not isinstance(place, _Place) or place < len(args):
            return False
        gradients = backward_graph.graph.find_nodes(op="placeholder")[len(context) :]
        return place >= len(args) + result_count or not gradients[place - len(args)].users

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> tuple[Any, ...]:
            """A transform lets a Function save only its inputs and outputs, so the rest become outputs."""
            nonlocal result_count, is_single
            results, saved = Interpreter(forward_graph).run(*context, *inputs)
            is_single = isinstance(results, torch.Tensor)
            known = [*inputs, *([results] if is_single else results)]
            result_count = len(known) - len(inputs)
            places.clear()
            for value in saved:
                if isinstance(value, torch.Tensor) and not any(value is other for other in known):
                    known.append(value)
                found = (_Place(place) for place, other in enumerate(known) if value is other)
                places.append(next(found) if isinstance(value, torch.Tensor) else value)
            # Autograd refuses to save an input that is also returned.
            is_input = {id(value) for value in inputs if isinstance(value, torch.Tensor)}
            return tuple(x.view_as(x) if id(x) in is_input else x for x in known[len(inputs) :])

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            known = [*inputs, *output]
            has_own_values = any(map(is_own, places))
            ctx.kept = [
                place
                for place, value in enumerate(known)
                if isinstance(value, torch.Tensor) and (has_own_values or place in tensor_places())
            ]
            ctx.save_for_backward(*(known[place] for place in ctx.kept))
            constant = [output[place] for place in options["non_differentiable_idx"]]
            ctx.mark_non_differentiable(*constant, *output[result_count:])

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            known = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
            saved = [known[place] if isinstance(place, _Place) else place for place in places]
            if any(map(is_own, places)) and torch.is_grad_enabled():
                inputs = [known.get(place, arg) for place, arg in enumerate(args)]
                _, again = _Differentiable(forward_graph).run(*context, *inputs)
                triples = zip(saved, again, map(is_own, places), strict=True)
                saved = [_with_derivative(value, twin) if own else value for value, twin, own in triples]
            given = _Differentiable(backward_graph).run(*context, *gradients[:result_count], *saved)
            given = tuple(given) if isinstance(given, tuple | list) else (given,)
            return given + (None,) * (len(args) - len(given))

    outputs = Transformable.apply(*args)
    return outputs[0] if is_single else outputs[:result_count]
