"""Sizes as expressions that hold in every call of a graph. Comparing them adds no guard."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node

from compat._graph import read

# An int, or an expanded sympy expression of the graph's symbols. So equal polynomials compare equal.
Size = Any
# By their names in sympy.
FUNCTIONS: dict[str, Any] = {"FloorDiv": operator.floordiv, "Min": torch.sym_min, "Max": torch.sym_max}


def normalized(size: Size) -> Size:
    return size if isinstance(size, int) else _normalized(size)


@functools.lru_cache(maxsize=4096)
def _normalized(expression: sympy.Expr) -> Size:
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


def of(size: int | torch.SymInt) -> Size:
    return _normalized(size.node.expr) if isinstance(size, torch.SymInt) else size


def shape(node: Node) -> tuple[Size, ...]:
    """Of the node's first tensor."""
    return read.shape(node, of)


def strides(tensor: torch.Tensor) -> tuple[Size, ...]:
    """For a tensor that is not empty."""
    return tuple(step if isinstance(step, int) else _without_floor(step) for step in map(of, tensor.stride()))


@functools.lru_cache(maxsize=4096)
def _without_floor(stride: sympy.Expr) -> Size:
    """Torch multiplies up strides from Max(1, size)."""

    def is_floor(part: Any) -> bool:
        return type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1

    return _normalized(stride.replace(is_floor, lambda part: part.args[1]))


def product(sizes: Iterable[Size]) -> Size:
    return normalized(math.prod(sizes))


@functools.lru_cache(maxsize=4096)
def is_polynomial(size: Size) -> bool:
    """With whole coefficients, so that sums and products of its variables give it.

    A variable is a symbol, or one of `FUNCTIONS` of such sizes.
    """
    if isinstance(size, int) or size.is_Integer or size.is_Symbol:
        return True
    is_known = size.is_Add or size.is_Mul or _is_power(size) or type(size).__name__ in FUNCTIONS
    return is_known and all(map(is_polynomial, size.args))


def _is_power(part: sympy.Expr) -> bool:
    return bool(part.is_Pow and part.exp.is_Integer and part.exp > 0)


@functools.lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division leaves no remainder in any call."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    if divisor == 0 or not (is_polynomial(size) and is_polynomial(divisor)):
        return None
    # Sympy would look inside the functions.
    plain = {
        each: sympy.Dummy() for part in (size, divisor) for _, factors in terms(part) for each in factors
    }
    ratio = sympy.sympify(size).xreplace(plain) / sympy.sympify(divisor).xreplace(plain)
    result = _normalized(sympy.cancel(ratio).xreplace({new: old for old, new in plain.items()}))
    return result if is_polynomial(result) else None


def symbols(size: Size) -> set[sympy.Symbol]:
    return set() if isinstance(size, int) else size.free_symbols


def terms(size: Size) -> list[tuple[int, list[sympy.Symbol]]]:
    """A polynomial's coefficients, each with the variables that it multiplies, repeats included."""
    if isinstance(size, int):
        return [(size, [])]
    found = []
    for term in sympy.sympify(size).as_ordered_terms():
        coefficient, factors = term.as_coeff_mul()
        powers = [factor.as_base_exp() for factor in factors]
        found.append((int(coefficient), [base for base, exponent in powers for _ in range(int(exponent))]))
    return found
