import subprocess
import sys

import pytest

import compat

SCRIPT = """
import compat
compat.apply_all()
from torch.distributed.tensor._ops.utils import register_op_strategy, register_prop_rule
from torch.distributed.tensor._ops import registration
assert register_op_strategy is registration.register_op_strategy
assert register_prop_rule is registration.register_prop_rule
print(compat.status()["moved_op_strategy"].state == compat.status()["dtensor_partial"].state == "applied")
"""


@pytest.mark.skipif(not compat.torch_matches("==2.10.*"), reason="only 2.10 moved them")
def test_names_are_there_on_the_first_import_of_dtensor():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == ["True"]
