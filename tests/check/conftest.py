import functools
import textwrap

import pytest

from compat._check import project
from compat._check.index import Index

load_index = functools.cache(Index.load)


@pytest.fixture(autouse=True)
def index(monkeypatch):
    """The real one, unpacked once."""
    monkeypatch.setattr(Index, "load", load_index)
    return load_index()


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return name

    return write


@pytest.fixture
def findings(write):
    """Each finding's line without its place, for source that follows `import torch`."""

    def findings(source):
        report = project.check([write("a.py", f"import torch\n{textwrap.dedent(source)}")])
        assert not report.unreadable
        return [str(finding).partition(" ")[2] for finding in report.findings]

    return findings
