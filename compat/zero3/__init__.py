"""Compile a DeepSpeed ZeRO-3 engine: `handle = compat.zero3.compile(engine, fullgraph=True)`."""

from compat.zero3._handle import Handle, compile
from compat.zero3._ledger import Stats
from compat.zero3._refusals import UnsupportedError

__all__ = ["Handle", "Stats", "UnsupportedError", "compile"]
