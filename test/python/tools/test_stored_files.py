"""Files that release eca2239 stored open whole, and resume to the numbers that it went on to give."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from command_line import amp_run
from safetensors.torch import load_file

import ampc
from ampc._region.watch import PROCESS

STORED = Path(__file__).parents[2] / "Inputs/eca2239"
DATA = STORED / "x.npy", STORED / "labels.npy"
store = SimpleNamespace(**runpy.run_path(STORED / "store.py"))
# The runs are in f16, and CPUs differ in how they sum. One update moves a weight by about 0.03.
CLOSE = {"rtol": 2e-3, "atol": 5e-4}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_state(found, stored):
    found, stored = load_file(found), load_file(stored)
    stored = {name if ":" in name else name.replace("%5B", "["): tensor for name, tensor in stored.items()}
    torch.testing.assert_close({name: found[name] for name in stored}, stored, **CLOSE)


@pytest.mark.parametrize("checkpoint", [None, "run.safetensors"])
def test_an_export_and_a_checkpoint_of_amp_run_resume_within_a_window(checkpoint):
    assert load_file(STORED / (checkpoint or "exported/state.safetensors"))["amp:window"] == 1
    if checkpoint:
        shutil.copy(STORED / checkpoint, "run.st")
    output = amp_run(STORED / "exported", *DATA, "--steps", 11, "--checkpoint", "run.st", "--resume")
    assert "overflow" not in output
    assert_same_state("run.st", STORED / "run-later.safetensors")


@pytest.mark.parametrize("module", ["symbolic.mlir", "symbolic.mlirbc"])
def test_a_module_with_symbolic_sizes_trains(module):
    options = "--sizes", "batch=6", "--steps", 5, "--weights", STORED / "weights.safetensors"
    amp_run(STORED / module, DATA[0], *options, "--dtype", "f16", "--checkpoint", "run.st")
    assert_same_state("run.st", STORED / "symbolic-later.safetensors")


def resumed(parts, name):
    """The states after the calls that the release went on to make, and the release's."""
    for key, state in torch.load(STORED / f"{name}.pt").items():
        parts[key].load_state_dict(state)
    store.train(parts, *(torch.from_numpy(np.load(path)) for path in DATA), store.CALLS_AFTER)
    found, later = store.state_of(parts), torch.load(STORED / f"{name}-later.pt")
    torch.testing.assert_close(found["model"], later["model"], **CLOSE)
    torch.testing.assert_close(found["optimizer"]["state"], later["optimizer"]["state"], **CLOSE)
    return found, later


def test_a_step_checkpoint_resumes_within_a_window_with_its_repairs():
    saved = torch.load(STORED / "step.pt")["step"]
    assert (saved["version"], saved["controls"]["amp:window"]) == (2, 1)
    parts = store.new_step()
    found, later = resumed(parts, "step")
    assert parts["step"].overflows == []
    assert found["scheduler"]["last_epoch"] == later["scheduler"]["last_epoch"]
    for name in ("amp:scale", "amp:growth_tracker", "amp:counter", "amp:seed", "amp:window"):
        assert found["step"]["controls"][name] == later["step"]["controls"][name]


def test_a_state_of_amp_resumes_with_its_repairs():
    assert torch.load(STORED / "amp.pt")["amp"]["loss_scaler0"]["ampc_repairs"]["version"] == 1
    torch.compiler.reset()
    PROCESS.__init__()
    found, later = resumed(store.new_amp(), "amp")
    assert ampc.overflows() == []
    for key in ("loss_scale", "unskipped"):
        assert found["amp"]["loss_scaler0"][key] == later["amp"]["loss_scaler0"][key]
