"""Have Inductor free each buffer at its last use, in the graphs that have loops.

Otherwise it holds spent buffers for later ones of their size, up to what it takes for the graph's peak. It
cannot see a loop's own memory, which then comes on top.

A patch waits for the modules of all its edits, and other backends never load this one. So this edit is made
by the first plan that needs it.
"""

import importlib
from collections.abc import Callable
from typing import Any

from compat._engine.declaration import Edit, Wrap
from compat._engine.edits import MadeEdit, make_edits, undo_edits
from compat.long_context._chunk.op import chunk_loop


def _plan_memory(original: Callable[..., Any], *args: Any) -> Any:
    from torch._inductor import config
    from torch._inductor.virtualized import V

    module: Any = V.graph.module
    if not module.graph.find_nodes(op="call_function", target=chunk_loop()):
        return original(*args)
    with config.patch(allow_buffer_reuse=False):
        return original(*args)


_EDIT = Wrap("torch._inductor.codegen.wrapper:PythonWrapperCodegen.memory_plan_reuse", _plan_memory)
_made: list[tuple[Edit, MadeEdit]] = []


def free_promptly() -> None:
    if not _made:
        importlib.import_module(_EDIT.module)
        _made.extend(make_edits([_EDIT], None))


def undo(options: object) -> None:
    undo_edits(_made)
