"""Single calls that the release notes name, or whose default changed, to see whether that matters."""

import array
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from operators import with_gradients
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor

from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu
from compat.patches.old_behaviour._onnx import exported, opset_of


class TellsDynamo(nn.Module):
    def forward(self, x):
        return x + torch.compiler.is_dynamo_compiling()


def export_traces_with_dynamo():
    return torch.export.export(TellsDynamo(), (torch.zeros(1),)).module()(torch.zeros(1))


def onnx_exporter():
    return exported().graph.node[0].name


def onnx_opset_of_torchscript():
    return opset_of(exported(dynamo=False))


def onnx_opset_with_dynamo():
    return opset_of(exported(dynamo=True))


def onnx_optimizes():
    return len(exported(dynamo=True).graph.node) < len(exported(dynamo=True, optimize=False).graph.node)


def setting_in_another_thread():
    config = torch._dynamo.config
    before, config.cache_size_limit = config.cache_size_limit, 99
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: config.cache_size_limit).result()
    finally:
        config.cache_size_limit = before


def _sharded(**options):
    return fully_shard(nn.Linear(1, 1, bias=False), mesh=init_device_mesh("cpu", (1,)), **options)


def _is_resharded(**options):
    (model := _sharded(**options))(torch.ones(1))
    return isinstance(model.weight, DTensor)


def root_reshards_by_default():
    return _is_resharded()


def root_reshards_if_asked():
    return _is_resharded(reshard_after_forward=True)


def fsdp_gradient_sum():
    model = _sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for value in (256.0, 1.0):
        model.set_requires_gradient_sync(value == 1)
        model(torch.tensor([value])).backward()
    return model.weight.grad.to_local()


def pipeline_gradient():
    layer = nn.Linear(1, 1, bias=False)
    schedule = ScheduleGPipe(PipelineStage(layer, 0, 1, torch.device("cpu")), 2, lambda y, _: y.sum())
    schedule.step(torch.ones(2, 1), target=torch.ones(2, 1))
    return layer.weight.grad


def ddp_broadcasts_buffers():
    return nn.parallel.DistributedDataParallel(nn.BatchNorm1d(1)).will_sync_module_buffers()


def compile_uses_inductor():
    with mock.patch(
        "torch._inductor.compile_fx.compile_fx", side_effect=lambda graph, *_, **__: graph
    ) as inductor:
        torch.compile(lambda x: x + 1)(torch.ones(1))
    return inductor.call_count


def fork_rng_rewinds():
    with torch.random.fork_rng():
        torch.rand(1)
    return torch.rand(1)


def grad_scaler_is_on():
    return torch.amp.GradScaler().is_enabled()


def profiler_records_modules():
    return bool(torch.profiler.profile().with_modules)


def float8_overflow():
    return torch.tensor([1000.0]).to(torch.float8_e4m3fn)


def bfloat16_with_complex():
    return torch.result_type(torch.ones(1, dtype=torch.bfloat16), 1j)


def default_device_in_a_block():
    with torch.device("meta"):
        return torch.get_default_device()


def new_tensor_device():
    return torch.empty(1, device="meta").new_tensor(torch.ones(1)).device


def asarray_requires_grad():
    return torch.asarray(torch.ones(1, requires_grad=True), copy=True).requires_grad


def asarray_of_a_buffer():
    return torch.asarray(array.array("i", [1, 2])).dtype


def channels_last_reset():
    layer = nn.Conv3d(2, 2, 2).to(memory_format=torch.channels_last_3d)
    layer.reset_parameters()
    return layer.weight


def fmax_beside_nan():
    first, second = (torch.tensor(each, requires_grad=True) for each in ([1, torch.nan], [torch.nan, 1]))
    return with_gradients(torch.fmax, first, second)


def ldexp_gradient():
    return with_gradients(torch.ldexp, torch.ones(1, requires_grad=True), torch.tensor([-1]))


def integer_arange():
    return torch.arange(0, 1.5, 1, dtype=torch.int64)


def integer_clamp():
    return torch.zeros(1, dtype=torch.uint8).clamp(min=-255)


def clamp_between_equal_bounds():
    return with_gradients(torch.clamp, *(torch.tensor(each, requires_grad=True) for each in (0.0, 1.0, 1.0)))


def half_linspace():
    return torch.linspace(0, 10, 38, dtype=torch.half)


def fused_sgd_in_bfloat16():
    weight = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    return weight


def calls():
    let_fsdp_run_on_cpu()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name, function in list(globals().items()):
        if getattr(function, "__module__", "") == __name__ and name[0].islower() and function is not calls:
            yield f"behaviour {name}", function
    dist.destroy_process_group()
