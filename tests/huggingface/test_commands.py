"""`project` on a transformers model, and the commands `fit` and `run --huggingface`."""

import json
import subprocess
import sys

import pytest
import torch
from peak import peak_bytes
from support.tiny_models import batch, step, tiny

import compat.huggingface
from compat.__main__ import main
from compat.long_context import project

_SCRIPT = """
import sys, transformers
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
arguments = transformers.TrainingArguments(sys.argv[1], max_steps=2, save_strategy="no", use_cpu=True)
transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]).train()
"""


def command(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["torch-compat", *map(str, words)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    return main(), capsys.readouterr()


@pytest.mark.every_release
def test_project_takes_the_ordinary_call():
    plan = project(tiny("llama", use_cache=True), kwargs=batch(), min_sequence=1, chunk_tokens=32)
    assert (plan.sequence, plan.chunk_tokens) == (96, 32)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["default", "recompute_attention=True"])
def test_fit_projects_the_peak_that_a_step_has(option, tmp_path, monkeypatch, capsys):
    model = tiny("llama", layers=6)
    model.config.save_pretrained(tmp_path)
    code, printed = command(
        monkeypatch, capsys, "fit", tmp_path, "--tokens=2048", "--dtype=float32", "--json"
    )
    found = json.loads(printed.out)
    assert (code, found["weights"]) == (0, 4 * model.num_parameters())

    compat.huggingface.compile(model, recompute_attention=option != "default")
    step(model, inputs := batch("none", tokens=2048, rows=1))
    model.zero_grad()
    measured = peak_bytes(lambda: model(**inputs).loss.backward(), torch.device("cpu"))
    assert 0.95 < found["plans"][option]["step"] / measured < 1.2


def test_fit_says_what_is_wrong(tmp_path, monkeypatch, capsys):
    tiny("mamba").config.save_pretrained(tmp_path / "mamba")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{")
    for name, tokens, message in [
        ("broken", 8, "cannot read"),
        ("mamba", 8, "recurrent"),
        ("mamba", 0, "positive"),
    ]:
        code, printed = command(monkeypatch, capsys, "fit", tmp_path / name, "--tokens", tokens)
        assert (code, printed.out) == (2, "")
        assert message in printed.err


def test_run_has_the_defaults_of_compile():
    """The patch repeats them, as it may not import transformers before the script does."""
    script = (
        "import json, compat, compat.patches._trainer; compat.apply('huggingface');"
        "print(json.dumps(dict(compat.status()['huggingface'].options)))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(printed) == compat.huggingface.compile.__kwdefaults__ | {"backend": "inductor"}


def test_run_compiles_the_model_of_any_trainer(tmp_path):
    (script := tmp_path / "train.py").write_text(_SCRIPT)
    options = ["--set=huggingface.backend=aot_eager", "--set=huggingface.recompute_attention=True"]
    words = [sys.executable, "-m", "compat", "run", "--huggingface", *options, script, tmp_path]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert printed.count("attention recomputed in 2 of 2 blocks") == 1
    assert "no full logits" in printed
