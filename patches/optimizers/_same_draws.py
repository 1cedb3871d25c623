"""Keep a dummy step's random draws out of the job's own streams."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from compat.patches import _generators


@contextlib.contextmanager
def generators_kept(parameters: list[Any]) -> Iterator[None]:
    torchs, pythons = _generators.read(_generators.sources_of(parameters)), random.getstate()
    numpy = sys.modules.get("numpy.random")
    numpys = numpy.get_state(legacy=False) if numpy else None
    try:
        yield
    finally:
        for source, state in torchs.items():
            _generators.restore(source, state)
        random.setstate(pythons)
        if numpy:
            numpy.set_state(numpys)
