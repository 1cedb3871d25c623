"""`apply_all()` never raises the peak of a job under Inductor, and spends FLOPs only where they lower it."""

import pytest
from support import workloads

pytest.importorskip("transformers")


QUICK = [workloads.padded, workloads.large_batch_without_biases, workloads.head_alone]


@pytest.mark.parametrize("workload", workloads.quick_and_slow(*QUICK))
def test_peak_against_stock(workload, device):
    workloads.check_no_harm(workload, device)
