"""GPT-2 124M, whose sizes reach schedules and library algorithms that a tiny model does not."""

import pytest
import torch

from benchmarks.workloads import gpt
from support import DTYPES, compiled_gradients, eager_gradients, relative_error


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_at_full_size(dtype, device):
    workload = gpt("gpu", dropout=0.0)
    # Two sequences, so that the fp32 reference leaves room on the card for other tests.
    model, batch = workload.model.to(device), [x[:2].to(device) for x in workload.batch]
    _, expected = eager_gradients(workload.loss_fn, model, batch)
    _, autocast = eager_gradients(workload.loss_fn, model, batch, dtype)
    _, found = compiled_gradients(workload.loss_fn, model, batch, dtype=dtype)
    assert relative_error(found, expected) <= 1.5 * relative_error(autocast, expected)
