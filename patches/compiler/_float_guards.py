"""What a trace has assumed about Python floats, for the keys of AOTAutograd's cache."""

import hashlib
import weakref
from typing import Any, NamedTuple

import sympy
from torch._guards import TracingContext
from torch.utils._sympy.symbol import SymT, symbol_is_type

from compat._engine.outcomes import mattered


class _Lookup(NamedTuple):
    shape_env: weakref.ref[Any]
    stock_key: str
    assumed: frozenset[str]


# By our key. A backward is compiled and cached at its first run, so several lookups may be open at once.
_lookups: dict[str, list[_Lookup]] = {}
_first_assumed: dict[str, frozenset[str]] = {}


def _is_float(symbol: sympy.Symbol) -> bool:
    return symbol_is_type(symbol, SymT.FLOAT)


def _assumptions(shape_env: Any) -> frozenset[str]:
    guards = (guard.expr for guard in shape_env.guards)
    # `str` would round the constants.
    return frozenset(sympy.srepr(guard) for guard in guards if any(map(_is_float, guard.free_symbols)))


def key_with_assumptions(stock_key: str) -> str:
    context = TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    if not shape_env or not any(map(_is_float, shape_env.var_to_range)):
        return stock_key
    key, assumed = stock_key, _assumptions(shape_env)
    if assumed:
        key += hashlib.sha256("\n".join(sorted(assumed)).encode()).hexdigest()[:24]
    open_lookups = [lookup for lookup in _lookups.get(key, ()) if lookup.shape_env()]
    _lookups[key] = [*open_lookups, _Lookup(weakref.ref(shape_env), stock_key, assumed)]
    return key


def key_tells_all(key: str) -> bool:
    """Whether the graph compiled for this key assumes no more than was known when the key was made."""
    if key not in _lookups:
        return True
    verdicts = []
    for lookup in _lookups[key]:
        if shape_env := lookup.shape_env():
            assumed = _assumptions(shape_env)
            verdicts.append(assumed == lookup.assumed)
            if _first_assumed.setdefault(lookup.stock_key, assumed) != assumed:
                mattered("stale_float", "the cache would have served a graph made for another float")
    return bool(verdicts) and all(verdicts)
