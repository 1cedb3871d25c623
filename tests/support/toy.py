"""Throw-away modules and patches for the engine's tests."""

import textwrap

import compat

SOURCE = '''
from __future__ import annotations


def double(x, *, offset=0):
    """Twice x."""

    def step(value: NotDefinedAnywhere):
        return value * 2

    return step(x) + offset


def fail(x):
    raise KeyError(x)


def count(n):
    yield from range(n)


class Base:
    def size(self):
        return 1


class Box(Base):
    __hidden = 10

    def size(self):
        text = """a
    b"""
        return super().size() + self.__hidden + len(text)

    @staticmethod
    def plain(x):
        return x

    @staticmethod
    def ragged(
        x,
    ):
        parts = [x, """a
b"""
]
# A comment may stand anywhere.

        return [*parts, "end"]

    @classmethod
    def name(cls):
        return cls.__name__


class Heir(Base):
    pass


def _make(factor):
    def scaled(x):
        return x * factor

    return scaled


scaled = _make(3)
'''


def never_probed():
    raise AssertionError("this patch is not meant to be probed")


def add_patch(name, *edits, **fields):
    fields = {"summary": "a toy", "range": ">=2.6", "probe": compat.Probe(never_probed, None), **fields}
    return compat.register(compat.Patch(name=name, edits=edits, **fields))


def plus_one(original, *args, **kwargs):
    return original(*args, **kwargs) + 1


def times_ten(original, *args, **kwargs):
    return original(*args, **kwargs) * 10


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path
