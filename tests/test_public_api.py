"""What has been released stays. public_api.txt may gain lines, and a call optional arguments at its end."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import compat
from compat.__main__ import _parser
from compat._engine import probes, registry

MODULES = ["compat", "compat.autocast", "compat.fsdp", "compat.long_context"]
PINNED = set(Path(__file__).with_name("public_api.txt").read_text().splitlines())
PINNED_FOR_ZERO3 = {line for line in PINNED if line.startswith("compat.zero3.")}
PINNED_FOR_HUGGINGFACE = {line for line in PINNED if line.startswith("compat.huggingface.")}


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def describe(name, value):
    # Torch's own objects differ by release; test_fsdp_internals.py pins their behaviour.
    ours = getattr(value, "__module__", "").startswith("compat")
    if ours and (inspect.isfunction(value) or dataclasses.is_dataclass(value)):
        yield name + parameters(value)
    else:
        yield name
    if ours and inspect.isclass(value):
        for member, method in vars(value).items():
            if not member.startswith("_") and inspect.isfunction(method):
                yield f"{name}.{member}{parameters(method)}"


def exported_by(module):
    for name in module.__all__:
        yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def public_api():
    for module in map(importlib.import_module, MODULES):
        yield from exported_by(module)
    yield from (f"state {state}" for state in compat.State)
    yield from (f"verdict {verdict}" for verdict in probes.Verdict.__args__)
    yield f"variable {registry.DISABLE_VARIABLE}"
    for name, patch in registry.patches.items():
        yield f"patch {name}{parameters(patch.options) if patch.options else ''}"
    status = compat.status().as_dict()
    yield from (f"json {key}" for key in status)
    yield from (f"json patches.{key}" for key in status["patches"]["min_cut"])
    for name, command in _parser()._subparsers._group_actions[0].choices.items():
        yield from (f"command {name} {flag}" for flag in command._option_string_actions)


def test_the_public_api_is_the_pinned_one():
    assert sorted(public_api()) == sorted(PINNED - PINNED_FOR_ZERO3 - PINNED_FOR_HUGGINGFACE)


def test_the_api_of_zero3_is_the_pinned_one():
    pytest.importorskip("deepspeed")
    assert sorted(exported_by(importlib.import_module("compat.zero3"))) == sorted(PINNED_FOR_ZERO3)


def test_the_api_of_huggingface_is_the_pinned_one():
    pytest.importorskip("transformers", minversion="5.17")
    module = importlib.import_module("compat.huggingface")
    assert sorted(exported_by(module)) == sorted(PINNED_FOR_HUGGINGFACE)
