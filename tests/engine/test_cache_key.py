from concurrent.futures import ThreadPoolExecutor

import torch
from torch._inductor.codecache import compiled_fx_graph_hash
from torch.compiler import config

import compat


def tag_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: config.cache_key_tag).result()


def test_tag_names_patch_options_and_version_in_every_thread():
    stock_class = type(config)
    compat.apply("min_cut", min_sequence=7)
    for tag in (config.cache_key_tag, tag_in_another_thread()):
        assert f"{compat.__version__} min_cut(min_sequence=7," in tag
    compat.revert_all()
    assert (config.cache_key_tag, tag_in_another_thread(), type(config)) == ("", "", stock_class)


@config.patch(cache_key_tag="before")
def test_users_tag_comes_first_whenever_it_is_set():
    compat.apply("min_cut")
    ours = config.cache_key_tag.removeprefix("before")
    assert "min_cut" in ours
    with config.patch(cache_key_tag="inside"):
        assert config.cache_key_tag == "inside" + ours
    config.cache_key_tag += "-after"
    assert config.cache_key_tag == "before-after" + ours
    compat.revert_all()
    assert config.cache_key_tag == "before-after"


def test_inductors_key_follows_the_options():
    graph = torch.fx.symbolic_trace(lambda x: x + 1)
    keys = []
    for step in (
        int,
        lambda: compat.apply("min_cut"),
        lambda: compat.apply("min_cut", chunk_tokens=8),
        compat.revert_all,
    ):
        step()
        keys.append(compiled_fx_graph_hash(graph, [torch.ones(1)], {}, [])[0])
    assert len(set(keys)) == 3
    assert keys[0] == keys[-1]
