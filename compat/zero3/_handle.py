"""The entry point, and the handle that it returns."""

from typing import Any

from compat.zero3._backend import compiler_for
from compat.zero3._deepspeed import Engine
from compat.zero3._ledger import Stats
from compat.zero3._limits import Limits
from compat.zero3._refusals import check_engine
from compat.zero3._runtime import Runtime


class Handle:
    """What `compile` returns. The engine stays compiled whether or not it is kept."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def stats(self) -> Stats:
        """What this rank has gathered so far. It does not communicate."""
        return self._runtime.ledger.stats()

    def remove(self) -> None:
        """Return the engine to eager ZeRO-3. Call it on every rank; a second call does nothing."""
        self._runtime.uninstall()


def compile(engine: Any, **compile_arguments: Any) -> Handle:
    """Compile the forward of a ZeRO stage 3 engine in place. Call it on every rank.

    The keyword arguments are those of `torch.compile`. What is not supported raises
    `UnsupportedError` and leaves the engine as it was.
    """
    adapted = Engine(engine)
    check_engine(adapted)
    runtime = Runtime(adapted, compiler_for(Limits.of(adapted).reuse_distance, **compile_arguments))
    runtime.install()
    return Handle(runtime)
