"""CUDA code for tensors of over 2^32 elements. `tools/dev stress` has the CPU's."""

import mmap
import re

import pytest
import simulator
import torch

from ampc._native import runtime
from support import Weights, compiled_gradients

ROWS, COLUMNS = 2**22 + 8, 1024
# The last eight rows, which all lie beyond 2^32.
TAIL = 8 * COLUMNS


@pytest.fixture
def table(card, monkeypatch):
    """The card has only the first row and the tail, so an index that wraps finds zeros or faults."""
    table = torch.frombuffer(mmap.mmap(-1, ROWS * COLUMNS, mmap.MAP_PRIVATE), dtype=torch.bool).view(ROWS, COLUMNS)
    table[-8:] = torch.rand(8, COLUMNS) < 0.5
    head, tail = simulator.Loan(card, table.data_ptr(), COLUMNS), simulator.Loan(card, table[-8].data_ptr(), TAIL)
    lend = card.library._lend
    monkeypatch.setattr(card.library, "_lend", lambda tensor: head if tensor.data == table.data_ptr() else lend(tensor))
    yield table
    tail.end()


@pytest.mark.parametrize(
    "read",
    [
        lambda table, rows: table[-8:],
        lambda table, rows: table.T[:, -8:].reshape(8, COLUMNS),
        lambda table, rows: table[rows],
        lambda table, rows: table.flatten()[rows[:, None] * COLUMNS + torch.arange(COLUMNS).flip(0)],
    ],
    ids=["slice", "transpose", "gathered rows", "gathered elements"],
)
def test_the_simulator_reads_the_far_end(read, table):
    model, rows = Weights(torch.ones(8, COLUMNS)), ROWS - 1 - torch.randperm(8)
    model.register_buffer("table", table)
    _, found = compiled_gradients(lambda m, rows: (m.w[0] * read(m.table, rows)).sum(), model, [rows], opt_level="O0")
    assert torch.equal(found["w.0"], read(table, rows).float())


STEP = """
amp.optimizer @opt sgd {lr = 1.0}
amp.state parameter @w trained_by @opt : T
func.func @train(%x: T) -> tensor<f32> {
  %w = amp.load @w : T
  %product = arith.mulf %w, %x : T
  %y = math.tanh %product : T
  %sums = amp.reduce sum %y [1] : T -> R
  %squares = arith.mulf %sums, %sums : R
  %loss = amp.reduce sum %squares [0] : R -> tensor<f32>
  return %loss : tensor<f32>
}
"""


@pytest.mark.parametrize("shape", [(1, 2**33 + 1), (2**33 + 1, 3), (2**17, 2**16)], ids=str)
def test_whole_kernels_count_in_64_bits(shape):
    """They are too long to simulate. LLVM narrows only what it can prove small, so this looks at what LLVM gets."""
    source = STEP.replace(" T", f" tensor<{shape[0]}x{shape[1]}xf32>").replace(" R", f" tensor<{shape[0]}xf32>")
    lowered = runtime.lower(source, "target=sm_90 opt-level=O0")
    counting = re.findall(r"= llvm\.(?:add|sub|mul|[su]div|[su]rem|shl|icmp|trunc) .* (i\d+) loc", lowered)
    assert set(counting) - {"i1"} == {"i64"}
    launches = re.findall(r"amp\.launch @\w+ \[(\d+), (\d+)", lowered)
    assert max(int(rows) * int(columns) for rows, columns in launches) >= shape[0] * shape[1]
