"""Find Python files and notebooks, and parse them."""

import ast
import io
import itertools
import json
import os
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

_SUFFIXES = (".py", ".ipynb")
_NOT_THE_PROJECTS = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_SILENCER = re.compile(r"#\s*compat:\s*ignore\b")
_IPYTHON_LINE = re.compile(
    r"^([ \t]*)(?:(?:[\w, ]+= *)?[%!](?!=)(?:.*\\\n)*.*|\?+[\w.]+|[\w.]+\?+ *)$", re.MULTILINE
)
_MAGICS_AROUND_PYTHON = re.compile(r"\s*%%(time|timeit|capture|prun)\b")


@dataclass(frozen=True)
class Cell:
    """A whole script, with the number 0, or one cell of a notebook."""

    number: int
    tree: ast.Module
    text: str

    def silenced_lines(self) -> set[int]:
        if not _SILENCER.search(self.text):
            return set()
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        return {t.start[0] for t in tokens if t.type == tokenize.COMMENT and _SILENCER.search(t.string)}


def find_files(paths: Iterable[str]) -> list[Path]:
    """A file that is named is read whatever its suffix, and a folder that is named whatever it is."""
    roots = [Path(path) for path in paths]
    if missing := [str(root) for root in roots if not root.exists()]:
        raise ValueError(f"there is no file or folder {', '.join(missing)}")
    found = [file for root in roots for file in files_under(root)]
    if not found:
        raise ValueError(f"there is no Python file or notebook in {', '.join(map(str, roots))}")
    return list({file.resolve(): file for file in found}.values())


def neighbours(file: Path, imported: set[str]) -> list[Path]:
    """The package that holds the file, and those of the modules beside that package which it imports."""
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents))
    top = packages[-1] if packages else file
    if top.parent.name in _NOT_THE_PROJECTS:
        return [top]
    beside = [
        top.with_name(name + suffix) for name in sorted(imported - {"", "torch"}) for suffix in ("", ".py")
    ]
    return [path for path in [top, *beside] if path.is_file() or (path / "__init__.py").exists()]


def files_under(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ValueError(f"cannot read the folder {error.filename}: {error.strerror}")

    if not root.is_dir():
        yield root
        return
    for folder, children, names in os.walk(root, onerror=refuse):
        children[:] = sorted(child for child in children if not _is_skipped(Path(folder, child)))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(_SUFFIXES))


def _is_skipped(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder.name.startswith(".") or folder.name in _NOT_THE_PROJECTS


def read_cells(path: Path) -> tuple[list[Cell], list[str]]:
    """What parses, and why the rest does not."""
    try:
        content = path.read_bytes()
        texts = _notebook_cells(content) if path.suffix == ".ipynb" else {0: decode_source(content)}
    except (OSError, SyntaxError, ValueError) as error:
        return [], [str(error)]
    cells, errors = [], []
    for number, text in texts.items():
        try:
            cells.append(_parse(number, text))
        except (SyntaxError, ValueError, RecursionError) as error:
            cause = f"line {error.lineno}: {error.msg}" if getattr(error, "lineno", None) else error  # type: ignore[union-attr]
            errors.append(f"cell {number}: {cause}" if number else str(cause))
    return cells, errors


def _parse(number: int, text: str) -> Cell:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of invalid escapes and the like
        try:
            return Cell(number, ast.parse(text), text)
        except SyntaxError:
            if not number:
                raise
        # Only now, since a line of plain Python may begin with the operator %.
        text = _IPYTHON_LINE.sub(lambda line: line[1] + "pass" + "\n" * line[0].count("\n"), text)
        return Cell(number, ast.parse(text), text)


def _notebook_cells(content: bytes) -> dict[int, str]:
    try:
        notebook = json.loads(content)
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        texts = {
            number: "".join(cell["source"]).replace("\r\n", "\n")
            for number, cell in enumerate(notebook["cells"], start=1)
            if cell["cell_type"] == "code" and language.lower().startswith("python")
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"not a notebook of format 4: {error!r}") from None
    return {
        number: text
        for number, text in texts.items()
        if not text.lstrip().startswith("%%") or _MAGICS_AROUND_PYTHON.match(text)
    }
