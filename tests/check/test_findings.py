"""What `check` reports, and what it passes over."""

import pytest

from compat._check import project

SCRIPT = "torch.jit.script is missing on 2.16; the patch jit_functions mends it"
VERBOSE = "takes no argument verbose on 2.7-2.16; the patch removed_arguments mends it"
RING = "torch.distributed.tensor.experimental"


@pytest.mark.parametrize(
    "source",
    [
        "torch.jit.script(f)",
        "@torch.jit.script\ndef f(): pass",
        "from torch.jit import script\nscript(f)",
        "from torch import jit as j\nj.script",
        "import torch.jit as j\nfrom torch import jit as j\nj.script",
        "j = torch.jit\ndef f(): return j.script",
        "compile = torch.jit.script\ncompile(f)",
        "def f(x=torch.jit.script): pass",
        "def f(x: torch.jit.script): pass",
        "[torch.jit.script(m).eval() for m in models]",
        "mock.patch('torch.jit.script')",
        "mock.patch.object(torch.jit, 'script')",
        "monkeypatch.setattr('torch.jit.script', f)",
        "getattr(torch.jit, 'script')",
        "before = torch.jit.script\ntorch.jit.script = f",
        "if fast: torch.jit.script(f)",
        "try: torch.jit.script(f)\nexcept KeyError: pass",
        "try: pass\nexcept ImportError: pass\nfinally: torch.jit.script(f)",
        "assert torch.__version__ >= '1.12'\ntorch.jit.script(f)",
        "if torch.__version__ < (2, 1): raise ImportError\ntorch.jit.script(f)",
        "def f():\n  if not hasattr(torch, 'x'): return\ndef g(): torch.jit.script(f)",
        "torch.jit.script('# compat: ignore')",
        "try:\n  import apex\n  HAS_APEX = True\nexcept ImportError: HAS_APEX = False\n"
        "if HAS_APEX: torch.jit.script(f)",
        "try: from apex import script\nexcept ImportError: from torch.jit import script",
        "def has_ao(): return parse(metadata.version('torchao')) > NEW\nif has_ao(): torch.jit.script(f)",
        "if find_spec('apex'): torch.jit.script(f)",
    ],
)
def test_each_way_to_use_a_name_is_reported_once(findings, source):
    assert findings(source) == [SCRIPT]


@pytest.mark.parametrize(
    "source",
    [
        "try: torch.jit.script(f)\nexcept AttributeError: pass",
        "try: from torch.jit import script\nexcept (OSError, ImportError): script = None\nscript(f)",
        "with contextlib.suppress(Exception): torch.jit.script(f)",
        "if hasattr(torch.jit, 'script'): torch.jit.script(f)",
        "hasattr(torch.jit, 'script') and torch.jit.script(f)",
        "getattr(torch.jit, 'script', None)",
        "if typing.TYPE_CHECKING: from torch.jit import script",
        "from __future__ import annotations\ndef f(x: torch.jit.script): pass",
        "if torch.__version__ >= '2.16': pass\nelse: torch.jit.script(f)",
        "torch.jit.script(f) if compat.torch_matches('<2.16') else f",
        "OLD = parse(torch.__version__) < parse('2.16')\nif OLD: torch.jit.script(f)",
        "def is_old(): return torch.__version__ < '2.16'\nif is_old(): torch.jit.script(f)",
        "try:\n  import torch.jit.supported_ops\n  OK = True\nexcept ImportError: OK = False\n"
        "if OK: torch.jit.script(f)",
        "def f():\n  if torch.__version__ >= '2.16': return\n  torch.jit.script(g)",
        "@unittest.skipIf(TORCH_2_16, '')\ndef test(): torch.jit.script(f)",
        "if not hasattr(torch.jit, 'script'): torch.jit.script = f\ntorch.jit.script(g)",
        "torch.jit.script(f)  # compat: ignore",
        "from torch.jit import (\n  script,  # compat: ignore\n)",
        "def f(torch): torch.jit.script(g)",
        "from mine import jit\njit.script(f)",
        "from .torch.jit import script",
        "mock.patch('torch.jit.script', create=True)",
        "torch.mine = 1\ndef f(): return torch.mine",
        # In a CUDA build only, after another import only, or made up on demand.
        "torch._C._cuda_getDeviceCount(), torch.distributed.ProcessGroupNCCL, torch.cuda.nvtx.range_push('')",
        "torch._C._mps_get_default_generator(), torch.distributed.ProcessGroupMPI",
        "torch.distributed.fsdp.FullyShardedDataParallel, torch._dynamo.config.suppress_errors",
        "OLD = RequirementCache('torch<2.16')\nif OLD: torch.jit.script(f)",
        "OLD = installed('torch') < '2.16'\nif OLD: torch.jit.script(f)",
        "from torch import __version__\nOLD = __version__ < '2.16'\nif OLD: torch.jit.script(f)",
        "import torch as th\nOLD = th.__version__ < '2.16'\nif OLD: torch.jit.script(f)",
        "from torch import __version__ as v\nif v < '2.16': torch.jit.script(f)",
        "def f():\n  raw = metadata.version('torch')\n  now = Version(raw)\n"
        "  if now < Version('2.16'): torch.jit.script(g)",
        "def f():\n  raw = torch.__version__\n  now = Version(raw)\n  if now < LAST: torch.jit.script(g)",
        "if is_npu_available(): torch.version.cann",
        "if find_spec('torch.jit.supported_ops'): torch.jit.script(f)",
        "pytest.importorskip('torch.jit.supported_ops')\ntorch.jit.script(f)",
        "torch.__file__, torch.nn.__dict__, torch.nn.Linear.__name__, torch.nn.Linear.__call__",
        "torch.npu.synchronize(), torch.ops.mine.op(), torch.classes.mine.Thing",
        "torch.backends.flags_frozen(), torch.backends.cudnn.benchmark",
        "torch.backends.cuda.matmul.allow_tf32",
        "torch.optim.lr_scheduler.StepLR(*args), torch.optim.lr_scheduler.StepLR(**kwargs)",
        "torch.sum(x, axis=0, keepdims=True), torch.zeros(1, requires_grad=True)",
        "class A(Mine, torch.utils.data.Sampler):\n  def __init__(self): super().__init__(1, 2)",
    ],
)
def test_no_false_alarm(findings, source):
    assert findings(source) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "from torch.optim.lr_scheduler import StepLR as S\nS(o, 1, verbose=True)",
            f"torch.optim.lr_scheduler.StepLR {VERBOSE}",
        ),
        (
            "class A(torch.optim.lr_scheduler._LRScheduler):\n"
            "  def __init__(self, o): super().__init__(o, verbose=False)",
            f"torch.optim.lr_scheduler._LRScheduler.__init__ {VERBOSE}",
        ),
        (
            "torch.utils.data.Sampler.__init__(self, data)",
            "torch.utils.data.Sampler.__init__ takes fewer positional arguments on 2.10-2.16; "
            "the patch removed_arguments mends it",
        ),
        (
            "torch.onnx.export(m, x, fallback=False)",
            "torch.onnx.export takes no argument fallback on 2.11-2.16; the patch onnx_fallback mends it",
        ),
        (
            "torch.qr(x)",
            "torch.qr raises that it was removed on 2.14-2.16; the patch removed_names mends it",
        ),
        (
            f"from {RING}._context_parallel._attention import _AttentionOp",
            f"{RING}._context_parallel is missing on 2.6-2.9; the patch moved_names mends it",
        ),
        (
            "from torch.utils._sympy.value_ranges import ValueRangeAnalysis",
            "torch.utils._sympy.value_ranges.ValueRangeAnalysis is missing on 2.7-2.16; "
            "there it is torch._inductor.bounds.ValueRangeAnalysis",
        ),
        ("torch.onnx.ExportOptions", "torch.onnx.ExportOptions is missing on 2.9-2.16; it is gone"),
        (
            "import torch.ao.quantization.pt2e.utils",
            "torch.ao.quantization.pt2e is missing on 2.11-2.16; it is gone",
        ),
        ("torch.Tensor.align_to", "torch.Tensor.align_to is missing on 2.13-2.16; it is gone"),
        (
            "torch._dynamo.config.skip_fsdp_hooks = False",
            "torch._dynamo.config.skip_fsdp_hooks is missing on 2.13-2.16; it is gone",
        ),
        ("torch.optim.Muon(p)", "torch.optim.Muon is missing on 2.6-2.8; it needs torch 2.9"),
        (
            "torch.mm(a, b, out_dtype=t)",
            "torch.mm takes no argument out_dtype on 2.6-2.7; it needs torch 2.8",
        ),
        ("import torch._six", "torch._six is missing on 2.6-2.16; no known release takes it"),
        (
            "torch.nn.Linear(1)",
            "torch.nn.Linear needs the argument out_features on 2.6-2.16; no known release takes it",
        ),
        (
            "from torch._functorch.partitioners import _extract_graph_with_inputs_outputs as f\nf(a, b, c)",
            "torch._functorch.partitioners._extract_graph_with_inputs_outputs needs the argument "
            "outputs_descs on 2.9-2.16; it is gone",
        ),
    ],
)
def test_a_finding_gives_the_releases_and_the_remedy(findings, source, expected):
    assert findings(source) == [expected]


def test_a_patch_is_not_credited_with_a_call_that_still_breaks(findings):
    assert "mends" not in " ".join(findings("torch.optim.lr_scheduler.StepLR(o, 1, verbose=True, gama=0.5)"))


@pytest.mark.parametrize("paths", [["."], ["lib/model.py", "train.py"], ["train.py"]])
def test_a_flag_from_another_file_guards_even_if_that_file_is_not_named(write, paths):
    write("lib/__init__.py", "")
    write("lib/flags.py", "import torch\nCAN = hasattr(torch.jit, 'script')\nFAST = True")
    uses = "import torch\nif CAN: torch.jit.script(f)\nif FAST: torch.jit.trace(f, x)"
    write("lib/model.py", f"from .flags import CAN, FAST\n{uses}")
    write("train.py", f"from lib.flags import CAN, FAST\n{uses}")
    assert {finding.fault.name for finding in project.check(paths).findings} == {"torch.jit.trace"}
