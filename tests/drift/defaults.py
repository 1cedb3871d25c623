"""Default arguments of public functions and methods, and the defaults of torch's settings."""

import contextlib
import enum
import functools
import importlib
import inspect
import operator

import torch

from compat._engine.old_default import _NotGiven

MODULES = """
    amp autograd autograd.functional compiler cuda distributed distributed.checkpoint
    distributed.checkpoint.state_dict distributed.device_mesh distributed.fsdp distributed.pipelining
    distributed.tensor distributed.tensor.parallel distributions export func hub nn nn.attention
    nn.attention.flex_attention nn.functional nn.init nn.parallel nn.utils nn.utils.parametrizations
    nn.utils.rnn onnx optim optim.lr_scheduler optim.swa_utils profiler random testing utils.checkpoint
    utils.data
"""
CONFIGS = "_dynamo.config _functorch.config _inductor.config compiler.config fx.experimental._config"
FLAGS = """
    backends.cuda.matmul.allow_tf32 backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    backends.cuda.matmul.allow_fp16_reduced_precision_reduction backends.cudnn.allow_tf32
    backends.cudnn.benchmark backends.cudnn.deterministic backends.mkldnn.enabled backends.opt_einsum.strategy
    backends.cuda.cudnn_sdp_enabled backends.cuda.flash_sdp_enabled backends.mha.get_fastpath_enabled
    backends.cuda.fp16_bf16_reduction_math_sdp_allowed get_default_dtype get_float32_matmul_precision
    is_autocast_cache_enabled are_deterministic_algorithms_enabled
    __future__.get_swap_module_params_on_conversion
"""
_PLAIN = (bool, int, float, str, type(None), enum.Enum, torch.dtype)


def public(module):
    return [(name, each) for name, each in sorted(vars(module).items()) if name[0] != "_" and callable(each)]


def _functions(module):
    for name, each in public(module):
        if (getattr(each, "__module__", None) or "").startswith("torch"):
            yield f"{module.__name__}.{name}", each
            for method, function in public(each) if isinstance(each, type) else ():
                yield f"{module.__name__}.{name}.{method}", function


def _flag(path):
    value = operator.attrgetter(path)(torch)
    return value() if callable(value) else value


def calls():
    for module in [torch, *(importlib.import_module(f"torch.{name}") for name in MODULES.split())]:
        for name, function in _functions(module):
            with contextlib.suppress(TypeError, ValueError):
                for each in inspect.signature(function).parameters.values():
                    default = each.default.old if isinstance(each.default, _NotGiven) else each.default
                    if isinstance(default, _PLAIN):
                        yield f"default {name}({each.name})", functools.partial(str, default)
    for name in CONFIGS.split():
        for key, entry in importlib.import_module(f"torch.{name}")._config.items():
            if isinstance(entry.default, _PLAIN) and "/" not in str(entry.default):  # paths differ by install
                yield f"setting torch.{name}.{key}", functools.partial(str, entry.default)
    for path in FLAGS.split():
        yield f"setting torch.{path}", functools.partial(_flag, path)
