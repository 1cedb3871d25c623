"""Hugging Face models train under compat.zero3 as they do under eager ZeRO-3."""

import pytest
from support.zero3 import check_against_eager, hf_model, make_engine, on_ranks

pytest.importorskip("deepspeed")
pytest.importorskip("transformers")


@pytest.mark.every_release
@on_ranks(("llama", "aot_eager"), ("gpt2", "aot_eager"), ("llama", "inductor"), ("gpt2", "inductor"))
def test_trains_in_one_graph(name, backend):
    _, handle = check_against_eager(lambda: make_engine(hf_model(name)), backend=backend)
    assert handle.stats().total_gathers == 0
