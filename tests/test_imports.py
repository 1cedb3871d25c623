"""Which code may import which. The source is read, not run, so imports inside functions count too."""

import ast
import functools
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part of the package imports only from its own layer and from those before it.
LAYERS = [{"_engine", "_graph"}, {"long_context", "zero3"}, {"huggingface", "patches"}]
ADAPTER = "compat.zero3._deepspeed"


def modules_in(folder, package):
    paths = {path.relative_to(ROOT / folder).with_suffix(""): path for path in (ROOT / folder).rglob("*.py")}
    return {".".join([package, *name.parts]).removesuffix(".__init__"): path for name, path in paths.items()}


PACKAGE = modules_in("compat", "compat") | modules_in("patches", "compat.patches")
OUTSIDE = {folder: modules_in(folder, folder) for folder in ("benchmarks", "examples", "tests")}
SOURCES = PACKAGE | {name: path for modules in OUTSIDE.values() for name, path in modules.items()}


def nodes_of(module):
    return ast.walk(ast.parse(SOURCES[module].read_text(encoding="utf-8")))


@functools.cache
def imports_of(module):
    package = module if SOURCES[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{origin}.{alias.name}" for alias in node.names)
            found.update(member if member in SOURCES else origin for member in members)
    return found


def importers(modules, is_forbidden):
    assert modules
    return {module: names for module in modules if (names := set(filter(is_forbidden, imports_of(module))))}


def part_of(module):
    package, _, rest = module.partition(".")
    return rest.partition(".")[0] if package == "compat" else None


@pytest.mark.parametrize(
    ("importer", "imported"),
    [("benchmarks", "tests"), ("tests", "benchmarks"), ("examples", "tests"), ("examples", "benchmarks")],
)
def test_what_benchmarks_and_tests_share_is_in_examples(importer, imported):
    def first_names(folder):
        return {name.split(".")[1] for name in OUTSIDE[folder] if "." in name}

    # With the folder on sys.path, its modules go by their bare names.
    forbidden = {imported} | first_names(imported) - first_names(importer) - first_names("examples")
    assert importers(OUTSIDE[importer], lambda name: name.partition(".")[0] in forbidden) == {}


@pytest.mark.parametrize("layer", range(len(LAYERS) - 1))
def test_imports_run_one_way(layer):
    above = set().union(*LAYERS[layer + 1 :])
    modules = [module for module in PACKAGE if part_of(module) in LAYERS[layer]]
    assert importers(modules, lambda name: part_of(name) in above) == {}


def test_no_patch_imports_another():
    patches = [module for module in PACKAGE if module.startswith("compat.patches.")]
    assert importers(patches, lambda name: name in patches and "._" not in name) == {}


def test_there_is_no_import_circle():
    graphlib.TopologicalSorter({module: imports_of(module) & PACKAGE.keys() for module in PACKAGE}).prepare()


def test_only_huggingface_imports_transformers():
    found = importers(PACKAGE, lambda name: name.partition(".")[0] == "transformers")
    assert set(map(part_of, found)) == {"huggingface"}


def test_one_module_knows_deepspeeds_internals():
    assert list(importers(PACKAGE, lambda name: name.partition(".")[0] == "deepspeed")) == [ADAPTER]

    def names_one(node):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        return isinstance(name, str) and name.startswith("ds_")

    zero3 = [module for module in PACKAGE if part_of(module) == "zero3"]
    assert [module for module in zero3 if any(map(names_one, nodes_of(module)))] == [ADAPTER]
