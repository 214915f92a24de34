"""`step.export`, and `amp-run` as a user runs it."""

import copy
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import simulator
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ampc
from support import assert_identical, eager_step, mlp

TOOLS = Path(__file__).parents[3] / "build/bin"
CLASSIFIER = Path(__file__).parents[3] / "examples/classifier.mlir"
ROWS = 8
CLASS_WEIGHTS = torch.tensor([1.0, 2, 3, 4, 5])


def loss_fn(model, x, labels):
    return F.cross_entropy(model(x), labels, CLASS_WEIGHTS)


def amp_run(*arguments, status=0, **options):
    command = [TOOLS / "amp-run", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def export(model=None, **options):
    model = model or mlp("cpu", dropout=0.2, norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step = ampc.compile_step(loss_fn, model, optimizer, **options)
    step.export("exported", torch.zeros(ROWS, 7), torch.zeros(ROWS, dtype=torch.int64))
    return step, model


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, labels = torch.randn(35, 7), torch.randint(5, (35,))
    np.save("x.npy", x.numpy())
    np.save("labels.npy", labels.numpy())
    return x, labels


def trained(*arguments, name="run.safetensors", **options):
    amp_run(*arguments, "--checkpoint", name, **options)
    return load_file(name)


def weights_in(state, model):
    return {name: state[name] for name in model.state_dict()}


def test_an_exported_step_goes_on_as_it_would_have_in_python(data):
    step, model = export(dtype=torch.float16, accumulate=2, max_grad_norm=1.0)
    batches = list(zip(*(tensor.split(ROWS) for tensor in data), strict=True))
    for batch in reversed(batches[2:]):
        step(*batch)
    step(*batches[0])
    step.export("exported")
    state = trained("exported", "x.npy", "labels.npy", "--steps", 8, "--no-shuffle")
    for index in range(8):
        step(*batches[index % 4])
    assert_identical(weights_in(state, model), dict(model.state_dict()))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_updates_match_eager_pytorch(device, data):
    _, model = export(mlp("cpu"), opt_level="O0")
    twin, environment = copy.deepcopy(model), os.environ | {"LD_LIBRARY_PATH": str(simulator.BUILT)}
    state = trained(
        "exported", "x.npy", "labels.npy", "--no-shuffle", "--lr", 0.02, "--device", device, env=environment
    )
    optimizer = torch.optim.AdamW(twin.parameters(), lr=0.02)
    for first in range(0, 32, ROWS):
        eager_step(loss_fn, twin, optimizer, [tensor[first : first + ROWS] for tensor in data])
    torch.testing.assert_close(weights_in(state, twin), dict(twin.state_dict()), rtol=1e-3, atol=1e-4)


def test_every_way_of_saving_the_data_gives_one_result(data):
    export()
    x, labels = (tensor.numpy() for tensor in data)
    expected = trained("exported", "x.npy", "labels.npy", "--no-shuffle")
    forms = [
        (np.asfortranarray(x), labels.astype(np.uint8)),
        (x.astype(np.float64), labels.astype(np.float32)),
        (x.astype(">f4"), labels.astype(">i2")),
        (np.asfortranarray(x[:32].reshape(4, ROWS, 7).astype(">f8")), labels[:32].reshape(4, ROWS)),
    ]
    for index, arrays in enumerate(forms):
        for name, array in zip(("x é.npy", "y.npy"), arrays, strict=True):
            with Path(name).open("wb") as file:
                np.lib.format.write_array(file, array, version=(1 + index % 3, 0))
        assert_identical(trained("exported", "x é.npy", "y.npy", "--no-shuffle", name=f"{index}.st"), expected)
    save_file({"input 1": data[1].int(), "input 0": data[0], "spare": torch.zeros(0)}, "data.safetensors")
    assert_identical(trained("exported", "data.safetensors", "--no-shuffle", name="named.st"), expected)


def test_a_kill_at_any_moment_leaves_a_checkpoint_that_resumes_exactly():
    export(nn.Sequential(nn.Linear(7, 4000), nn.Dropout(), nn.Linear(4000, 5)))
    common = "exported", "x.npy", "labels.npy", "--resume"
    for delay, number in [(0.013, signal.SIGKILL), (0.031, signal.SIGKILL), (0.02, signal.SIGINT), (0, signal.SIGKILL)]:
        saved = Path("killed.st")
        before = saved.stat().st_mtime_ns if saved.exists() else None
        command = [TOOLS / "amp-run", *common, "--steps", "1000000", "--save-every", "1", "--checkpoint", saved]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and (not saved.exists() or saved.stat().st_mtime_ns == before):
                time.sleep(0.002)
            time.sleep(delay)
            process.send_signal(number)
        assert process.returncode in (-number, 128 + number)
    total = int(load_file(saved)["amp-run:steps"]) + 6
    assert_identical(trained(*common, "--steps", total, name=saved), trained(*common, "--steps", total))


@pytest.fixture
def blobs():
    labels = np.arange(640) % 3
    np.save("points.npy", np.random.default_rng(0).normal(labels[:, None] * 2.0, 0.3, (640, 2)))
    np.save("classes.npy", labels)
    return "points.npy", "classes.npy", "--epochs", 20, "--dtype", "f16"


def test_a_written_module_trains_from_text_or_bytecode(blobs):
    output = amp_run(CLASSIFIER, *blobs, "--checkpoint", "text.st")
    assert float(output.split("loss ")[1].split(",")[0]) < 0.05
    Path("windows.mlir").write_bytes(b"\xef\xbb\xbf" + CLASSIFIER.read_bytes().replace(b"\n", b"\r\n"))
    subprocess.run([TOOLS / "amp-opt", CLASSIFIER, "--emit-bytecode", "-o", "step.mlirbc"], check=True)
    for model in ("windows.mlir", "step.mlirbc"):
        assert_identical(trained(model, *blobs, name=f"{model}.st"), load_file("text.st"))
    assert_identical(
        trained(CLASSIFIER, *blobs[:2], "--steps", 0, "--weights", "text.st")["w1"], load_file("text.st")["w1"]
    )


def test_a_terminal_gets_a_bar_and_help_lists_the_options(blobs):
    ours, theirs = pty.openpty()
    subprocess.run([TOOLS / "amp-run", CLASSIFIER, *map(str, blobs)], stderr=theirs, stdout=theirs, check=True)
    assert b"\r\33[K[......" in os.read(ours, 65536)
    assert "--checkpoint=<FILE>" in amp_run("--help")


def test_an_overflow_is_repaired_and_the_repair_is_kept(data):
    model = mlp("cpu")
    model[0].weight.detach().fill_(3e4)
    export(model, dtype=torch.float16, loss_scale=ampc.LossScale(init=8))
    arguments = "exported", "x.npy", "labels.npy", "--checkpoint", "run.st", "--resume"
    first = amp_run(*arguments)
    assert "forward overflow: the matmul in 0 " in first
    assert ", 1 skipped" in first.splitlines()[0]
    with safe_open("run.st", "pt") as file:
        assert (file.metadata()["dtype"], file.metadata()["repairs"]) == ("f16", '{"0#0":"widen-result"}')
    assert "overflow" not in amp_run(*arguments, "--epochs", 2)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gradient_that_no_scale_can_mend_is_repaired(data, accumulate):
    model = mlp("cpu")
    export(model, dtype=torch.float16, loss_scale=2.0**24, accumulate=accumulate)
    output = amp_run("exported", "x.npy", "labels.npy", "--steps", 20)
    assert re.search(r"gradient overflow: the gradient of the matmul in 4 .* widened the op to f32", output)


def changed(state, metadata=None, **tensors):
    with safe_open(state, "pt") as file:
        before = file.metadata()
    content = {name: tensor for name, tensor in (load_file(state) | tensors).items() if tensor is not None}
    save_file(content, "run.st", before | (metadata or {}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: Path("run.st").write_bytes(state.read_bytes()[:-3]), "run.st: it is cut short"),
        (lambda state: Path("run.st").write_bytes(state.read_bytes()[:40]), "run.st: it is cut short"),
        (lambda state: Path("run.st").touch(), "run.st: it is empty"),
        (lambda state: torch.save({}, "run.st"), "it is a zip archive"),
        (lambda state: save_file(load_file(state), "run.st"), "is no checkpoint of ampc's"),
        (lambda state: changed(state, {"version": "3"}), "format version 3"),
        (lambda state: changed(state, {"repairs": '{"0#0 dtype=f16": "widen"}'}), "damaged repairs"),
        (lambda state: changed(state, {"repairs": "[" * 10**5}), "damaged repairs"),
        (lambda state: changed(state, **{"4.bias": None}), 'it lacks "4.bias"'),
        (lambda state: changed(state, **{"4.bias": torch.zeros(6)}), "is F32 [6], and not F32 [5]"),
    ],
)
def test_a_bad_checkpoint_is_named_and_left_alone(damage, message):
    export()
    damage(Path("exported/state.safetensors"))
    before = Path("run.st").read_bytes()
    assert message in amp_run("exported", "x.npy", "labels.npy", "--checkpoint", "run.st", "--resume", status=1)
    assert Path("run.st").read_bytes() == before


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (np.zeros(34), [], "do not pair up"),
        (np.zeros((35, 2)), [], 'neither examples nor batches for the input "input 1" (I64 [8])'),
        (np.zeros(3), [], "less than one batch"),
        (np.full(35, 0.5), [], "is 0.500000, which is no I64"),
        (np.full(35, 5), [], "a class label is outside [0, 5)"),
        (np.array(["cat"] * 35), [], "not plain numbers"),
        (np.zeros(35), ["x.npy"], "no input left for x.npy"),
        (np.zeros(35), ["--checkpoint", "x.npy"], "x.npy exists. Add --resume"),
        (np.zeros(35), ["--checkpoint", "absent/run.st"], "cannot write absent/run.st: No such file"),
        (np.zeros(35), ["--dtype", "fp16"], "expected dtype to be one of f16, bf16"),
    ],
)
def test_bad_data_and_options_are_named(labels, arguments, message):
    export(mlp("cpu"))
    np.save("labels.npy", labels)
    assert message in amp_run("exported", "x.npy", "labels.npy", *arguments, status=1)


def test_export_needs_a_batch():
    model = mlp("cpu")
    with pytest.raises(ampc.Error, match="export needs a batch"):
        ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters())).export("exported")
