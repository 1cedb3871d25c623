"""`weight.grad` is `None` if a `no_grad` pass used the weight earlier in the same autocast block.

Autocast caches each weight's cast. One that is made under `no_grad`, under `inference_mode` or in the forward
of an `autograd.Function` has no link back to the weight.

We keep such casts out of later passes. The cache is in C++, and Python can only clear it or switch it off.
Casts that have a link must stay, since clearing them would change the rounding and the memory of a job that
uses a weight twice. So while gradients are off, the cache is off if it may hold such casts. If it cannot, it
stays on, and is cleared when gradients come back. Autograd's count of its nodes tells the two apart.

That slows down one pattern: sampling from trainable float32 weights, inside an autocast block that has
already run with gradients or that turns them on between tokens. Each use then casts anew. To avoid it, put
`no_grad` outside `autocast`.
"""

import ast
import threading

import torch

# Dynamo leaves a frame alone if it has no tensor and does not name `torch`.
from torch import (
    autocast_decrement_nesting,
    autocast_increment_nesting,
    clear_autocast_cache,
    is_autocast_cache_enabled,
    is_grad_enabled,
    set_autocast_cache_enabled,
)
from torch._C._autograd import _get_sequence_nr
from torch._guards import CompileContext

from compat._engine.declaration import Patch, Probe, Splice
from compat._engine.errors import Mismatch


class _Cache(threading.local):
    # Autograd's count when the cache was last empty.
    empty_at = -1
    has_unlinked_casts = False
    is_suspended = False


_cache = _Cache()


def _autocast_depth() -> int:
    autocast_increment_nesting()
    return int(autocast_decrement_nesting())


def _resume() -> None:
    if _cache.is_suspended:
        _cache.is_suspended = False
        set_autocast_cache_enabled(True)


def _follow_grad_mode(is_on: bool | None = None) -> None:
    # Dynamo insists that the switch stays as it is while it traces.
    if not _autocast_depth() or CompileContext.try_get():
        return
    if is_grad_enabled() if is_on is None else is_on:
        _resume()
        if _cache.has_unlinked_casts:
            clear_autocast_cache()
            _cache.has_unlinked_casts, _cache.empty_at = False, _get_sequence_nr()
    elif _cache.has_unlinked_casts or _cache.empty_at == _get_sequence_nr():
        _cache.has_unlinked_casts = True
    elif is_autocast_cache_enabled():
        _cache.is_suspended = True
        set_autocast_cache_enabled(False)


def _follow_autocast(has_changed: bool) -> None:
    if CompileContext.try_get():
        return
    if has_changed:
        _follow_grad_mode()
        return
    _resume()
    if not _autocast_depth():
        _cache.has_unlinked_casts, _cache.empty_at = False, _get_sequence_nr()


def _setting_of_the_job() -> bool:
    return _cache.is_suspended or is_autocast_cache_enabled()


def _inherit_the_jobs_setting(tree: ast.FunctionDef, hook: str) -> None:
    # Walking the whole function would slow our start.
    assigned = [step.value for step in tree.body if isinstance(step, ast.Assign)]
    calls = [node for value in assigned for node in ast.walk(value) if isinstance(node, ast.Call)]
    found = [call for call in calls if getattr(call.func, "attr", "") == "is_autocast_cache_enabled"]
    if not found:
        raise Mismatch("a call of is_autocast_cache_enabled", "none")
    for call in found:
        call.func = ast.Name(hook, ast.Load())


def _at_the_end(tree: ast.FunctionDef, hook: str) -> None:
    if any(isinstance(node, ast.Return) for node in ast.walk(tree)):
        raise Mismatch("a function that runs to its end", "a return")
    tree.body += ast.parse(f"{hook}()").body


def _around_the_switch(tree: ast.FunctionDef, hook: str) -> None:
    """TorchScript compiles these methods, but for what stands behind this condition."""
    calls = [ast.unparse(step.value) if isinstance(step, ast.Expr) else "" for step in tree.body]
    places = [
        place for place, call in enumerate(calls) if call.startswith("torch.set_autocast_cache_enabled(")
    ]
    if len(places) != 1:
        raise Mismatch("one call of set_autocast_cache_enabled", str(len(places)))
    for place, has_changed in ((places[0] + 1, True), (0, False)):
        tree.body[place:place] = ast.parse(
            f"if not torch._jit_internal.is_scripting(): {hook}({has_changed})"
        ).body


def _around_the_forward(tree: ast.FunctionDef, hook: str) -> None:
    """C++ turns gradients off for it. A checkpoint first notes the cache's setting, then enters `no_grad`."""
    # Dynamo traces this method when a module holds it, and fails on the name of a class.
    is_ours = "not torch.compiler.is_dynamo_compiling() and cls.__name__ != 'CheckpointFunction'"
    switch = f"if {is_ours}: {hook}(False)"
    before, guarded = ast.parse(f"{switch}\ntry: pass\nfinally: {hook}()").body
    assert isinstance(guarded, ast.Try)
    guarded.body, tree.body = tree.body, [before, guarded]


def _probe() -> torch.Tensor | None:
    layer = torch.nn.Linear(2, 1, bias=False)
    x = torch.ones(1, 2, requires_grad=True) * 1
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            layer(x)
        y = layer(x)
    y.sum().backward()
    return layer.weight.grad


# `no_grad` works through the first.
_SWITCHES = (
    "set_grad_enabled.__init__",
    *(
        f"{kind}.__{end}__"
        for kind in ("set_grad_enabled", "enable_grad", "inference_mode")
        for end in ("enter", "exit")
    ),
)

PATCH = Patch(
    name="autocast_nograd_cache",
    summary="Weights get no gradient after a no_grad pass in the same autocast block",
    range=">=2.6,<2.11",
    upstream="https://github.com/pytorch/pytorch/issues/112583",
    edits=(
        *(Splice(f"torch.autograd.grad_mode:{name}", _at_the_end, _follow_grad_mode) for name in _SWITCHES),
        Splice("torch.amp.autocast_mode:autocast.__init__", _inherit_the_jobs_setting, _setting_of_the_job),
        Splice("torch.amp.autocast_mode:autocast.__enter__", _around_the_switch, _follow_autocast),
        Splice("torch.amp.autocast_mode:autocast.__exit__", _around_the_switch, _follow_autocast),
        Splice("torch.autograd.function:Function.apply", _around_the_forward, _follow_grad_mode),
    ),
    probe=Probe(_probe, [[1.0, 1.0]]),
)
