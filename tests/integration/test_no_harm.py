"""`apply_all()` never raises the peak of a job under Inductor, and spends FLOPs only where they lower it."""

import pytest
from support import workloads

pytest.importorskip("transformers")


@pytest.mark.parametrize("workload", workloads.quick_and_slow(workloads.padded, workloads.head_alone))
def test_peak_against_stock(workload, device):
    workloads.check_no_harm(workload, device)
