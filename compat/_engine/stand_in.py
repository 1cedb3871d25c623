"""The function that takes a wrapped name's place. To `inspect` it looks like the one that it replaces."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

Function = Callable[..., Any]
# The file name of the code that has the parameters of its original.
GENERATED = "<compat stand-in>"


class StandIn:
    def __init__(self, original: Function, signature: inspect.Signature | None) -> None:
        self.original = original
        call = original

        # A plain closure, because Dynamo traces past a wrapt proxy.
        def function(*args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        self.function: Any = functools.wraps(original)(function)
        self._plain_code = function.__code__
        # `getfullargspec` does not follow `__wrapped__`.
        if signature is not None and not hasattr(original, "__wrapped__"):
            vars(function)["__signature__"] = signature

    def send_to(self, call: Function, *, same_parameters: bool) -> None:
        function, original = self.function, self.original
        if same_parameters and isinstance(original, FunctionType):
            function.__defaults__, function.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
            function.__code__ = _code_like(original.__code__)
            call = _without_defaults(call, original.__kwdefaults__ or {})
        else:
            function.__code__ = self._plain_code
            function.__defaults__ = function.__kwdefaults__ = None
        function.__closure__[0].cell_contents = call


def _code_like(code: CodeType) -> CodeType:
    """Code with these parameters that takes any others too, and passes all to its one free variable."""
    given = inspect.getargs(code)
    positional, keyword = given.args[: code.co_argcount], given.args[code.co_argcount :]
    rest, options = f"*{given.varargs or '_args'}", f"**{given.varkw or '_kwargs'}"
    parameters = [*positional, rest, *keyword, options]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    passed = [*positional, rest, *(f"{name}={name}" for name in keyword), options]
    source = f"lambda _call: lambda {', '.join(parameters)}: _call({', '.join(passed)})"
    made: CodeType = eval(compile(source, GENERATED, "eval"))(None).__code__
    return made.replace(co_name=code.co_name)


def _without_defaults(call: Function, defaults: dict[str, Any]) -> Function:
    def call_with_given(*args: Any, **kwargs: Any) -> Any:
        given = {
            key: value for key, value in kwargs.items() if key not in defaults or value is not defaults[key]
        }
        return call(*args, **given)

    return call_with_given if defaults else call


class LastConstructor:
    """Stands for `object.__init__` in a class, and so comes after the other bases of each subclass."""

    def __init__(self, owner: type, function: Any) -> None:
        self.owner, self.__wrapped__ = owner, function
        # `object.__init__` shows `*args` and `**kwargs` but takes none, and pickle finds a function by name.
        function.__signature__ = inspect.signature(lambda self, /: None)
        function.__module__, function.__qualname__ = owner.__module__, f"{owner.__qualname__}.__init__"

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        # `inspect.signature` passes the class as the instance.
        subclass = kind if instance is None else instance if isinstance(instance, type) else type(instance)
        later: Any = super(self.owner, subclass).__init__  # type: ignore[misc,arg-type]
        return (self.__wrapped__ if later is object.__init__ else later).__get__(instance, kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
