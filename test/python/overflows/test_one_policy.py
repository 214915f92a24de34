"""Every host follows one overflow policy, and one rule for the loss scale."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import simulator
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ampc
from ampc.amp._scaler import Scaler
from support import sgd_step

AMP_RUN = Path(__file__).parents[3] / "build/bin/amp-run"
pytestmark = pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")


def amp_run(folder, batches, device="cpu"):
    np.save(folder / "batches.npy", batches)
    command = [AMP_RUN, "exported", "batches.npy", "--no-shuffle", "--checkpoint", "run.st", "--device", device]
    environment = os.environ | {"LD_LIBRARY_PATH": str(simulator.BUILT)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)


def exported_step(folder, init, **options):
    """An input of 3e4 overflows the layer's result, and a scale above 2**15 its gradient."""
    model = nn.Linear(8, 8, bias=False)
    model.weight.detach().fill_(1)
    scale = ampc.LossScale(init=init)
    step = sgd_step(lambda m, x: m(x).sum(), model, lr=1e-9, dtype=torch.float16, loss_scale=scale, **options)
    step.export(folder / "exported", torch.ones(4, 8))
    return step, model


@pytest.mark.parametrize(
    ("first", "count", "accumulate"), [(torch.nan, 12, 1), (torch.nan, 52, 1), (3e4, 40, 1), (3e4, 40, 2)]
)
def test_compile_step_and_amp_run_skip_the_same_updates(first, count, accumulate, tmp_path, caplog, recwarn):
    step, model = exported_step(tmp_path, 2.0**20, accumulate=accumulate)
    batches = torch.cat([torch.full((count, 4, 8), first), torch.ones(30, 4, 8)])
    skips = sum(step(x).skipped for x in batches)
    done, state = amp_run(tmp_path, batches), step.state_dict()
    assert 0 < skips < len(batches) // accumulate
    assert f", {skips} skipped" in done.stdout
    # The count of clean updates tells where the last skip was.
    saved = load_file(tmp_path / "run.st")
    for name in ("amp:scale", "amp:growth_tracker"):
        assert saved[name] == state["controls"][name]
    assert torch.equal(saved["weight"], model.weight)
    assert bool(state["repairs"]) == (first == 3e4)
    said = [*caplog.messages, *(str(each.message) for each in recwarn if each.category is ampc.OverflowWarning)]
    assert done.stderr.count("Remedy: ") == len(said)
    assert ("training has stalled" in done.stderr) == (count > 50)


def test_amp_run_reloads_a_repaired_step_on_a_gpu(tmp_path):
    exported_step(tmp_path, 2.0**-4)
    done = amp_run(tmp_path, torch.full((4, 4, 8), 3e4), "cuda")
    assert ", 1 skipped" in done.stdout
    assert "step 0: forward overflow: the matmul" in done.stderr


def test_a_state_file_of_version_1_keeps_its_repairs(tmp_path):
    exported_step(tmp_path, 2.0**-4)
    path = tmp_path / "exported/state.safetensors"
    options = "opt-level=O2 dtype=f16 widen-result=#0"
    old = {"format": "ampc.state", "version": "1", "accumulate": "1", "options": options}
    save_file({name: x.clone() for name, x in load_file(path).items()}, path, old)
    assert ", 0 skipped" in amp_run(tmp_path, torch.full((2, 4, 8), 3e4)).stdout
    with safe_open(tmp_path / "run.st", "pt") as file:
        assert (file.metadata()["version"], file.metadata()["repairs"]) == ("2", '{"#0":"widen-result"}')


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_a_step_and_the_apex_scaler_follow_one_rule(in_pieces, device):
    def loss_fn(model, x, factor):
        y = model(x)
        if in_pieces and y.sum() > 1e9:
            y = y * 2
        return (y * factor).sum()

    rule = ampc.LossScale(init=8, growth_factor=4, backoff_factor=0.25, growth_interval=3, min=1.5, max=100)
    options = {"dtype": torch.float16, "loss_scale": rule, "repair": False}
    step, scaler = sgd_step(loss_fn, nn.Linear(4, 2).to(device), lr=0.0, **options), Scaler(0, rule)
    # Clean, an overflow at any of these scales, and a NaN that is not the scale's fault.
    factors = {".": 1.0, "O": 1e6, "N": torch.nan}
    scales = set()
    for kind in "..N.......O..O.NN..OOOO...N...":
        result = step(torch.ones(1, 4, device=device), torch.tensor(factors[kind], device=device))
        assert (result.skipped, result.scale) == (kind != ".", float(scaler.scale))
        scaler.adjust(torch.tensor(kind != "."), torch.tensor(False), torch.tensor(kind == "N"))
        scales.add(result.scale)
    assert {rule.min, rule.max} < scales
    assert step.state_dict()["controls"]["amp:growth_tracker"] == scaler.save()["unskipped"]
