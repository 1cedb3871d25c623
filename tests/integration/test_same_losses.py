"""Real jobs train to the same losses with and without `apply_all()`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from deepspeed_on_cpu import prepare_deepspeed
from healthy_jobs import Job
from support.ranks import rank_device, run_ranks
from support.workloads import skip_unless_whole_models_compile

import compat

transformers = pytest.importorskip("transformers")


def train_zero3(patched):
    import deepspeed

    prepare_deepspeed()
    if patched:
        compat.apply_all(strict=True)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        config={
            "train_micro_batch_size_per_gpu": 2,
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 20,
                "reduce_bucket_size": 10**5,
            },
        },
    )
    engine.compile(backend="aot_eager")
    torch.manual_seed(torch.distributed.get_rank())
    ids, losses = torch.randint(64, (2, 8), device=rank_device()), []
    for _ in range(4):
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def test_stock_engine_compile_on_zero3():
    pytest.importorskip("deepspeed")
    skip_unless_whole_models_compile()
    stock, patched = run_ranks(train_zero3, False), run_ranks(train_zero3, True)
    assert stock[0][-1] < stock[0][0]
    torch.testing.assert_close(patched, stock, rtol=1e-6, atol=0)


def train_gpt2_with_dropout(device):
    torch.compiler.reset()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0.3
    )
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    model.loss_type = "ForCausalLM"  # or a warning breaks the graph
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    compiled, ids, losses = torch.compile(model), torch.randint(64, (2, 32), device=device), []
    for _ in range(4):
        loss = compiled(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_hugging_face_model_with_dropout_under_inductor(any_plan_gains, device):
    from compat.long_context import plans

    skip_unless_whole_models_compile()
    compat.apply("cpu_scatter_add")  # where it is selected, stock's gradient of the embedding is wrong
    stock = train_gpt2_with_dropout(device)
    compat.apply_all(strict=True)
    compat.apply("min_cut", min_sequence=32)
    patched = train_gpt2_with_dropout(device)
    assert plans()[-1].extra_flops > 0
    assert stock[-1] < stock[0]
    torch.testing.assert_close(patched, stock, rtol=1e-5, atol=0)


@pytest.fixture
def repeatable(device):
    """On a GPU, the sums of an embedding's gradient come in any order."""
    torch.use_deterministic_algorithms(device.type == "cuda", warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_compiled_job_is_bit_identical_whichever_side_of_the_save_is_patched(device, repeatable, tmp_path):
    def start(patched):
        torch.compiler.reset()
        compat.apply_all(strict=True) if patched else compat.revert_all()
        compat.apply("cpu_scatter_add")  # where it is selected, stock's gradient of the embedding is wrong
        job = Job(device)
        job.forward = torch.compile(job.model, fullgraph=True)
        return job

    runs = []
    for patched in (False, True):
        job = start(patched)
        runs.append([job.step(seed) for seed in range(3)])
        dcp.save({"job": job}, checkpoint_id=tmp_path / str(patched))
        runs[-1] += [job.step(seed) for seed in range(3, 6)]
        job = start(not patched)
        dcp.load({"job": job}, checkpoint_id=tmp_path / str(patched))
        assert [job.step(seed) for seed in range(3, 6)] == runs[-1][3:]
        assert not any(entry.mattered for entry in compat.status().values())
    assert runs[0] == runs[1] and runs[0][-1] < runs[0][0]
