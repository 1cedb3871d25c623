"""Python generators whose state is not known while Dynamo traces. Each call repeats their draws for real."""

import random
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.user_defined import call_random_fn


class LiveGenerator:
    """Stands for one `RandomVariable`. Torch runs what `_each_call` gets once now, and before each run."""

    def __init__(self, variable: Any) -> None:
        self.source, self.current, self.name = variable.source, threading.local(), ""

    def _each_call(self, tx: Any, action: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        return call_random_fn(tx, lambda *a, **k: action(self.current.generator, *a, **k), args, kwargs or {})

    def _prepare(self, tx: Any, variable: Any) -> None:
        tx.output.side_effects.check_allowed_side_effect(variable)
        if not self.name:
            self.name = tx.output.install_global("__compat_generator", self.current)
            if self.source is None:
                call_random_fn(tx, self._renew, (), {})
            else:
                codegen = PyCodegen(tx.output.root_tx)
                codegen(self.source)
                store = create_instruction("STORE_ATTR", argval="generator")
                codegen.extend_output([codegen.create_load_global(self.name, add=True), store])
                tx.output.pregraph_bytecode.extend(codegen.get_instructions())
        self.current.generator = variable.random  # the tracer's own copy

    def _renew(self) -> int:
        self.current.generator = random.Random()
        return 0

    def draw(self, tx: Any, variable: Any, method: str, args: Any, kwargs: Any) -> Any:
        self._prepare(tx, variable)
        return self._each_call(
            tx, lambda generator, *a, **k: getattr(generator, method)(*a, **k), args, kwargs
        )

    def reseed(self, tx: Any, variable: Any) -> None:
        self._prepare(tx, variable)
        self._each_call(tx, lambda generator: generator.seed() or 0)

    def freeze(self, tx: Any, variable: Any, trace: Callable[[Any], Any], call: str) -> Any:
        """Keep what `trace` gives now, and raise in a call for which it does not hold."""
        self._prepare(tx, variable)
        before, twin = (
            variable.random.getstate(),
            type(variable)(variable.random, mutation_type=ValueMutationNew()),
        )
        result = trace(twin)
        after, place = twin.random.getstate(), f"{tx.f_code.co_filename}:{tx.lineno}"

        def check(generator: random.Random) -> int:
            if generator.getstate() != before:
                raise RuntimeError(
                    f"{call} at {place} would repeat the result of the first compiled call, as no graph "
                    "break is allowed there. Draw outside the compiled function, and pass the result in"
                )
            generator.setstate(after)
            return 0

        self._each_call(tx, check)
        return result

    def load(self, codegen: Any) -> None:
        if self.name:
            codegen.extend_output([codegen.create_load_global(self.name, add=True)])
            codegen.load_attr("generator")
        else:
            codegen.add_push_null(lambda: codegen.load_import_from("random", "Random"))
            codegen.call_function(0, False)


# By the tracer's copy of the generator.
live: weakref.WeakKeyDictionary[random.Random, LiveGenerator] = weakref.WeakKeyDictionary()
