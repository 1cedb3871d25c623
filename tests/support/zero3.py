"""Models, engines and a training loop for the ZeRO-3 tests. All of it runs inside a rank."""

import contextlib
import gc
import os
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed_on_cpu import prepare_deepspeed

from support.ranks import rank_device, run_ranks

VOCABULARY = 97  # prime, so that shards are padded


def hf_model(name, layers=2, **changes):
    import transformers

    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "use_cache": False, "bos_token_id": 0, "eos_token_id": None}
    if name == "gpt2":
        sizes = {"n_embd": 32, "n_layer": layers, "n_head": 2, "n_positions": 64}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**common | sizes | no_dropout | changes))
        model.loss_type = "ForCausalLM"  # unset, transformers logs in forward, which breaks any graph
        return model
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**common | sizes | changes))


class Stack(torch.nn.Module):
    """Layers of width 16 in a row. `layer` makes one from the width; the default is Linear."""

    def __init__(self, layer=None, depth=12):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(layer(16) if layer else _linear(16) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def _linear(width):
    layer = torch.nn.Linear(width, width)
    torch.nn.init.orthogonal_(layer.weight, gain=1.2)  # so that gradients reach the first layer
    return layer


def config_for(zero=(), **changes):
    """Norms and biases are persistent, matrices are not."""
    zero = {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10**6, **dict(zero)}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0, **changes}


def make_engine(model, zero=(), optimize=True, **changes):
    import deepspeed

    # Unlike Adam, SGD passes a gradient of the wrong scale on to the losses.
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(trainable, lr=0.1, momentum=0.5) if optimize else None
    config = config_for(
        zero, zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False, **changes
    )
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def tokens(step, length=12):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randint(VOCABULARY, (2, length), generator=generator).to(rank_device())


def lm_loss(engine, step, length=12):
    ids = tokens(step, length)
    return engine(input_ids=ids, labels=ids).loss


def features(step, width=16):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(4, width, generator=generator).to(rank_device())


def plain_loss(engine, step):
    return engine(features(step)).float().square().mean()


def full_gradients(engine):
    from deepspeed.utils import safe_get_full_grad

    params = engine.module.named_parameters()
    return {name: safe_get_full_grad(param).cpu() for name, param in params if param.requires_grad}


def train(engine, loss_of=lm_loss, steps=range(4), backward=None):
    """The loss of each step, and the whole gradients of the last. By the fourth, collectives are replayed."""
    losses = []
    for step in steps:
        loss = loss_of(engine, step)
        (backward or engine.backward)(loss)
        if step == steps[-1]:
            gradients = full_gradients(engine)
        engine.step()
        losses.append(loss.item())
    return {"losses": torch.tensor(losses), "gradients": gradients}


def train_unsharded(model, loss_of, steps=range(4)):
    """Like `train`, with whole weights and no DeepSpeed: the reference where eager ZeRO-3 cannot run."""
    optimizer = torch.optim.SGD(model.to(rank_device()).parameters(), lr=0.1, momentum=0.5)
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        for param in model.parameters():
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad / dist.get_world_size()
            dist.all_reduce(param.grad)
        optimizer.step()
        losses.append(loss.item())
    gradients = {name: param.grad.cpu() for name, param in model.named_parameters()}
    return {"losses": torch.tensor(losses), "gradients": gradients}


def assert_same_training(actual, expected, tolerance=1e-5):
    assert any(gradient.any() for gradient in expected["gradients"].values())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def compile_engine(engine, backend="aot_eager", fullgraph=True, **arguments):
    import compat.zero3

    return compat.zero3.compile(engine, backend=backend, fullgraph=fullgraph, **arguments)


def graphs_and_breaks():
    counters = torch._dynamo.utils.counters
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def check_against_eager(build, loss_of=lm_loss, steps=range(4), tolerance=1e-5, graphs=1, **arguments):
    """Train two engines from `build`, one eagerly and one compiled. Returns the second and its handle."""
    expected = train(build(), loss_of, steps)
    engine = build()
    handle = compile_engine(engine, **arguments)
    assert_same_training(train(engine, loss_of, steps), expected, tolerance)
    if graphs is not None:
        assert graphs_and_breaks() == (graphs, 0)
    return engine, handle


def settled_stats(handle):
    """gloo's threads may hold a buffer for a moment after its collective has been waited for."""
    deadline = time.monotonic() + 2
    while handle.stats().held_param_ids and time.monotonic() < deadline:
        time.sleep(0.01)
    return handle.stats()


def model_bytes(engine):
    return sum(param.ds_numel * param.element_size() for param in engine.module.parameters())


@contextlib.contextmanager
def recorded_collectives():
    """Yields a list that is filled, on exit, with the name of each collective."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events() if event.name.startswith("c10d::")]


def _run_scenarios(scenarios, folder):
    prepare_deepspeed()
    for number, (function, arguments) in enumerate(scenarios):
        workspace = Path(folder, str(number))
        workspace.mkdir(exist_ok=True)
        os.chdir(workspace)
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        gc.collect()
        gc.freeze()  # DeepSpeed collects for each new engine, which over the whole heap outlasts most tests
        started = time.monotonic()
        try:
            function(*arguments)
        except pytest.skip.Exception as skip:
            (workspace / "skipped").write_text(skip.msg)
        except BaseException:
            (workspace / f"failed-{dist.get_rank()}").write_text(traceback.format_exc())
            raise  # the ranks may now be out of step
        dist.barrier()
        (workspace / "passed").touch()
        if dist.get_rank() == 0:
            print(f"{function.__qualname__}{arguments} took {time.monotonic() - started:.1f} s", flush=True)


_outcomes = {}


def _launch(items):
    """Run these tests in one set of ranks, up to the first that fails."""
    scenarios = [(item.function.on_ranks, item.callspec.params["case"]) for item in items]
    with tempfile.TemporaryDirectory() as folder:
        error = None
        try:
            run_ranks(_run_scenarios, scenarios, folder, world=items[0].function.world, timeout=1800)
        except Exception as raised:
            error = raised
        for number, item in enumerate(items):
            workspace = Path(folder, str(number))
            if not (workspace / "passed").exists():
                reports = [f"{path.name}: {path.read_text()}" for path in sorted(workspace.glob("failed-*"))]
                _outcomes[item.nodeid] = "failed", "\n".join(reports) or repr(error)
                return
            skipped = workspace / "skipped"
            _outcomes[item.nodeid] = ("skipped", skipped.read_text()) if skipped.exists() else ("passed", "")


def on_ranks(*cases, world=2):
    """Make a test of a function that runs on every rank, once for each tuple of arguments in `cases`.

    Starting ranks takes longer than most of the tests, so all that are selected share one launch.
    Each runs in an empty working directory that the ranks share.
    """

    def decorate(function):
        @pytest.mark.parametrize("case", cases or [()], ids=lambda case: "-".join(map(str, case)) or "ranks")
        def test(case, request):
            if request.node.nodeid not in _outcomes:
                items = request.session.items
                if hasattr(request.config, "workerinput"):  # xdist gives the other files to other workers
                    items = [item for item in items if item.path == request.node.path]
                peers = [
                    item for item in items if getattr(getattr(item, "function", None), "world", None) == world
                ]
                _launch(
                    [request.node, *(i for i in peers if i is not request.node and i.nodeid not in _outcomes)]
                )
            outcome, message = _outcomes[request.node.nodeid]
            if outcome == "failed":
                pytest.fail(message, pytrace=False)
            if outcome == "skipped":
                pytest.skip(message)

        test.on_ranks, test.world = function, world
        function.__qualname__ += ".on_ranks"  # where pickle finds it, now that the test has its name
        return test

    return decorate
