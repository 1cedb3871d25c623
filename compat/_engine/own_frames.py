"""Have Dynamo treat the patches' code as it treats torch's: it inlines a call, but compiles no frame.

After a graph break, as at `backward()` in a compiled step, torch runs in eager mode with Dynamo watching.
It would take each of our wrappers there for the user's code.
"""

import os
from collections.abc import Callable
from types import CodeType
from typing import Any

from compat._engine import stand_in
from compat._engine.declaration import Wrap
from compat._engine.edits import MadeEdit, make_edit

MODULE = "torch._dynamo.trace_rules"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_STAND_INS = (stand_in.__file__, stand_in.GENERATED)
_PARTS = (*(folder + os.sep for folder in ("_engine", "_graph", "long_context", "patches")), "autograd.py")
_OURS = (*(os.path.join(_PACKAGE, part) for part in _PARTS), *_STAND_INS)
_edit: MadeEdit | None = None
# The files whose functions were given to `torch.compile`, as a probe's are.
_compiled_on_purpose: set[str] = set()


def _is_skipped(
    original: Callable[..., bool], obj: Any, is_inlined_call: bool, *args: Any, **kwargs: Any
) -> bool:
    file = getattr(getattr(obj, "__code__", obj), "co_filename", "")
    if not is_inlined_call and isinstance(file, str) and file.startswith(_OURS):
        if not isinstance(obj, CodeType) and file not in _STAND_INS:
            _compiled_on_purpose.add(file)
        if file not in _compiled_on_purpose:
            return True
    return original(obj, is_inlined_call, *args, **kwargs)


def skip() -> None:
    global _edit
    _edit = _edit or make_edit(Wrap(f"{MODULE}:check", _is_skipped, in_place=True))


def stop_skipping() -> None:
    global _edit
    if _edit:
        _edit.undo()
    _edit = None
    _compiled_on_purpose.clear()
