"""`doctor` on a Python without `fork`, and on a torch built without `torch.distributed`."""

import os

import pytest
from support.doctor import verdicts
from support.toy import write

import compat

# Torch decides by these functions whether it was built with torch.distributed.
WITHOUT_DISTRIBUTED = """
    import sys

    class Remover:
        def find_spec(self, name, *_):
            if name == "torch.distributed":
                for function in ["_c10d_init", "_rpc_init", "_dist_autograd_init"]:
                    vars(sys.modules["torch._C"]).pop(function, None)

    sys.meta_path.insert(0, Remover())
"""

OWN_PATCHES = """
    import compat

    def answer(): return 41
    def mend(original): return original() + 1
    def spoil(original): return 0
    def ask(): return answer()
    def ask_fsdp():
        import torch.distributed.fsdp
        return answer()

    for name, wrapper, probe in [
        ("alone", mend, compat.Probe(ask, 42)),
        ("bad", spoil, compat.Probe(ask, 42)),
        ("on_ranks", mend, compat.Probe(ask, 42, ranks=2)),
        ("imports_fsdp", mend, compat.Probe(ask_fsdp, 42)),
    ]:
        edits = (compat.Wrap("own:answer", wrapper),)
        compat.register(compat.Patch(name=name, summary="", range=">=2.6", edits=edits, probe=probe))
"""


def doctor_after(start_up, folder, *names, code=0):
    write(folder / "own.py", OWN_PATCHES)
    site = write(folder / "site/sitecustomize.py", start_up).parent
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return verdicts("--import", "own", *names, cwd=folder, code=code, PYTHONPATH=path)


@pytest.mark.slow
def test_without_fork_the_verdicts_are_the_same(tmp_path):
    assert doctor_after("import os; del os.fork", tmp_path, "on_ranks") == {"on_ranks": "holds"}


def test_without_distributed_only_the_probes_that_need_it_cannot_run(tmp_path):
    expected = {"alone": "holds", "bad": "broken", "on_ranks": "cannot run", "imports_fsdp": "cannot run"}
    expected["optim_state_dict_step"] = "cannot run"
    if compat.torch_matches(">=2.12"):
        expected["compiled_autograd"] = "cannot run"
    assert doctor_after(WITHOUT_DISTRIBUTED, tmp_path, *expected, code=1) == expected
