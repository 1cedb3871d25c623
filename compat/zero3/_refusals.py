"""What we do not support, found before anything is changed."""

from collections.abc import Iterable

import torch
import torch._dynamo
from packaging.specifiers import SpecifierSet

from compat._engine.versions import release_of
from compat.autograd import compiled_autograd_enabled
from compat.zero3._deepspeed import TESTED_RANGE, Engine, installed_version, zero3_parameters


class UnsupportedError(RuntimeError):
    """`compat.zero3` cannot run this engine, model or option. The message names which."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"compat.zero3 does not support {what}")


def check_engine(engine: Engine) -> None:
    if release_of(installed_version()) not in SpecifierSet(TESTED_RANGE):
        raise unsupported(f"DeepSpeed {installed_version()}: the tested range is {TESTED_RANGE}")
    check_autograd()
    for what in engine.obstacles():
        raise unsupported(what)
    check_gradient_hooks(engine, zero3_parameters(engine.module))


def check_autograd() -> None:
    if compiled_autograd_enabled() or torch._dynamo.config.compiled_autograd:
        raise unsupported("compiled autograd")


def check_gradient_hooks(engine: Engine, params: Iterable[torch.nn.Parameter]) -> None:
    """Gradients go straight to this engine's optimizer, so no hook on a parameter would see them."""
    own = engine.gradient_hook_ids()
    for param in params:
        if param._backward_hooks or not own.issuperset(param._post_accumulate_grad_hooks or ()):
            name = next((name for name, each in engine.module.named_parameters() if each is param), "?")
            raise unsupported(
                f"gradient hooks on a parameter ({name}): they would never run. A second engine for the "
                "same model adds some, so remove the handle before calling deepspeed.initialize() again"
            )
