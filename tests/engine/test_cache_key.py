import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.processes import script
from support.toy import write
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


TAGS = """
    import sys, torch, compat, own_patch
    compat.apply_all()
    assert "compat._engine.source_digest" not in sys.modules
    print(*torch.compiler.config.cache_key_tag.split()[2:])
"""
OWN_PATCH = """
    import sys, compat

    sys.modules["blocked"] = None
    try:
        import blocked
    except ImportError:
        pass

    def wrapper(original, *args, **kwargs):
        from own_helpers import inner
        return inner.run(original, *args, **kwargs)

    edit = compat.Wrap("colorsys:rgb_to_hsv", wrapper)
    probe = compat.Probe(int, 0)
    fields = dict(summary="", range=">=2.6", probe=probe, edits=(edit,), changes_compiled_code=True)
    compat.register(compat.Patch(name="own", **fields))
"""


@pytest.mark.integration
def test_the_key_follows_the_source_of_each_patch_and_its_helpers(tmp_path):
    def tags():
        return dict(tag.split("(") for tag in script(TAGS, tmp_path).stdout.split())

    shutil.copytree(Path(compat.__file__).parent, tmp_path / "compat")
    write(tmp_path / "own_patch.py", OWN_PATCH)
    write(tmp_path / "own_helpers/inner.py", "from .folder.deep import run")
    write(tmp_path / "own_helpers/folder/deep.py", "run = min")
    before = tags()
    # The second is imported inside a function, and the third by no patch.
    for name in [
        "own_helpers/folder/deep.py",
        "compat/patches/compiler/_random_nodes.py",
        "compat/zero3/_ops.py",
    ]:
        with (tmp_path / name).open("a") as file:
            file.write("\nchanged = True\n")
    same = tmp_path / "compat/patches/compiler/function_alias_zero_grad.py"
    same.write_bytes(b"\xef\xbb\xbf" + same.read_bytes().replace(b"\n", b"\r\n"))
    assert {name for name, tag in tags().items() if tag != before[name]} == {"own", "budget_rng"}
