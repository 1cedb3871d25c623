"""Which lines of a file break on the installed torch, found by asking torch itself.

It shares no code with `check`, and reads more simply: a name means what the file imports under it, and a use
is guarded only by an enclosing `try` or test that plainly asks.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import re
import warnings
from dataclasses import dataclass

# `is_xpu_available` imports Intel's extension, which adds names to torch.xpu.
GUARD = re.compile(
    r"version|hasattr\((?!self)|TYPE_CHECKING|is_xpu_available|torch_?\d|_PT\d|torch_\w*(greater|less|after|_ge_|_lt_)",
    re.IGNORECASE,
)
CATCHES = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|TypeError|\b(Base)?Exception")
# These appear once another package is imported: a device's, or one that registers operators.
ADDED = re.compile(r"torch\.((\w+\.)*(npu|mlu|musa|hpu|xla|sdaa|cann)\b|ops\.(?!aten\.))")
ABSENT, OPAQUE = object(), object()


@dataclass(frozen=True)
class Use:
    line: int
    name: str
    breaks: bool
    is_guarded: bool
    assigns: bool


@functools.cache
def lookup(path):
    parent, _, name = path.rpartition(".")
    owner = lookup(parent) if parent else None
    if owner is ABSENT or owner is OPAQUE:
        return owner
    if parent and not (inspect.ismodule(owner) or inspect.isclass(owner)):
        return OPAQUE
    try:
        return getattr(owner, name)
    except AttributeError:
        return load(path)
    except Exception:  # a property that needs a device
        return OPAQUE


def load(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        return ABSENT if (error.name or "").partition(".")[0] == "torch" else OPAQUE
    except Exception:
        return OPAQUE


def refuses(function, call, extra=0):
    """Whether the call does not bind. `extra` counts a `self` that the call passes without writing it."""
    if function is object.__init__:
        return bool(call.args or call.keywords) and "*" not in ast.unparse(call)
    if getattr(function, "__module__", None) == "torch._linalg_utils":
        return "is now removed" in inspect.getsource(function)
    if inspect.isclass(function):
        if function.__init__ is object.__init__:
            return function.__new__ is object.__new__ and refuses(object.__init__, call)
        return refuses(function.__init__, call, extra=1)
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    given = [None for argument in call.args if not isinstance(argument, ast.Starred)]
    named = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    signature = inspect.signature(function)
    is_whole = len(given) + len(named) == len(call.args) + len(call.keywords)
    try:
        (signature.bind if is_whole else signature.bind_partial)(*given, *[None] * extra, **named)
    except TypeError:
        return True
    return False


class Reader:
    def __init__(self, tree):
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.imports, self.rebound = {}, set()
        for node in self.parents:
            if isinstance(node, ast.alias):
                origin = self.parents[node]
                first = node.name.partition(".")[0]
                path = node.name if node.asname else first
                if isinstance(origin, ast.ImportFrom):
                    path = f"{'.' * origin.level}{origin.module}.{node.name}"
                self.imports.setdefault(node.asname or first, set()).add(path)
            elif isinstance(node, ast.arg) or (
                isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ):
                name = node.arg if isinstance(node, ast.arg) else node.id
                self.rebound.add((name, self.enclosing(node, ast.FunctionDef | ast.Lambda)))

    def ancestors(self, node):
        while node := self.parents.get(node):
            yield node

    def enclosing(self, node, kind):
        return next((above for above in self.ancestors(node) if isinstance(above, kind)), None)

    def path_of(self, node):
        if isinstance(node, ast.Attribute):
            return (owner := self.path_of(node.value)) and f"{owner}.{node.attr}"
        if not isinstance(node, ast.Name) or len(paths := self.imports.get(node.id, ())) != 1:
            return None
        if any((node.id, above) in self.rebound for above in self.ancestors(node)):
            return None
        (path,) = paths
        return path if path.partition(".")[0] == "torch" else None

    def is_guarded(self, node):
        for above in self.ancestors(node):
            if isinstance(above, ast.Try):
                if any(not h.type or CATCHES.search(ast.unparse(h.type)) for h in above.handlers):
                    return True
            elif isinstance(above, ast.If | ast.IfExp | ast.BoolOp):
                test = above.values[0] if isinstance(above, ast.BoolOp) else above.test
                if GUARD.search(ast.unparse(test)):
                    return True
        return False

    def judge(self, node):
        """The name that the node uses, and whether that breaks."""
        parent = self.parents[node]
        if isinstance(node, ast.alias):
            is_from = isinstance(parent, ast.ImportFrom)
            module = "." * parent.level + (parent.module or "") if is_from else node.name
            if module.partition(".")[0] == "torch":
                found = load(module)
                if is_from and node.name != "*" and inspect.ismodule(found) and not hasattr(found, node.name):
                    found = load(f"{module}.{node.name}")
                yield f"{module}.{node.name}" if is_from else module, found is ABSENT
        elif isinstance(node, ast.Attribute) and not isinstance(parent, ast.Attribute):
            root = next(
                part for part in reversed([*ast.walk(node)]) if not isinstance(part, ast.Load | ast.Store)
            )
            if (path := self.path_of(node)) and lookup(self.path_of(root)) is not ABSENT:
                owner = lookup(path.rpartition(".")[0])
                may_create = isinstance(node.ctx, ast.Store) and "ConfigModule" not in type(owner).__name__
                yield path, (owner if may_create else lookup(path)) is ABSENT
        elif isinstance(node, ast.Call):
            yield from self.judge_call(node)

    def judge_call(self, call):
        text = ast.unparse(call.func) if isinstance(call.func, ast.Name | ast.Attribute) else ""
        if path := self.path_of(call.func):
            yield path, refuses(lookup(path), call)
        elif re.fullmatch(r"super\([\w, ]*\)\.\w+", text) and (cls := self.enclosing(call, ast.ClassDef)):
            bases = [base.value if isinstance(base, ast.Subscript) else base for base in cls.bases]
            if len(bases) == 1 and (base := self.path_of(bases[0])) and inspect.isclass(lookup(base)):
                method = lookup(f"{base}.{call.func.attr}")
                yield base, method is ABSENT or refuses(method, call, extra=inspect.isfunction(method))
        elif text.endswith("patch") and (target := re.match(r"[\w.]+\('(torch\.[\w.]+)'", ast.unparse(call))):
            yield target[1], lookup(target[1]) is ABSENT


def uses_in(file):
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError):
        warnings.simplefilter("ignore")
        source = file.read_bytes()
        if b"torch" in source:
            reader = Reader(ast.parse(source))
            for node in reader.parents:
                for name, breaks in reader.judge(node):
                    assigns = isinstance(getattr(node, "ctx", None), ast.Store) and not breaks
                    breaks = breaks and not ADDED.match(name)
                    yield Use(node.lineno, name, breaks, breaks and reader.is_guarded(node), assigns)
