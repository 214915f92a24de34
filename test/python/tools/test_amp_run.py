"""`step.export`, and `amp-run` as a user runs it."""

import contextlib
import copy
import os
import pty
import re
import signal
import subprocess
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import simulator
import torch
import torch.nn.functional as F
from command_line import TOOLS, amp_run, run_tool, trained, weights_in
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ampc
from support import assert_identical, eager_step, mlp

CLASSIFIER = Path(__file__).parents[3] / "examples/classifier.mlir"
ROWS = 8
CLASS_WEIGHTS = torch.tensor([1.0, 2, 3, 4, 5])


def loss_fn(model, x, labels):
    return F.cross_entropy(model(x), labels, CLASS_WEIGHTS)


def export(model=None, **options):
    model = model or mlp("cpu", dropout=0.2, norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step = ampc.compile_step(loss_fn, model, optimizer, **options)
    step.export("exported", torch.zeros(ROWS, 7), torch.zeros(ROWS, dtype=torch.int64))
    return step, model


def assert_same_training(found, expected):
    """The same batches may lie at other places in other files."""
    place = dict.fromkeys(("amp-run:epoch", "amp-run:row", "amp-run:rows"), 0)
    assert_identical(found | place, expected | place)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, labels = torch.randn(35, 7), torch.randint(5, (35,))
    np.save("x.npy", x.numpy())
    np.save("labels.npy", labels.numpy())
    return x, labels


def test_complex_tensors_are_exported_as_pairs(data):
    def rotated(model, x, turns, repeats):
        z = torch.view_as_complex(model(x)[:, :4].contiguous().view(-1, 2, 2)) * model.table[:ROWS].conj() * turns
        return (z.real.square() + 3).lgamma().repeat_interleave(repeats, 0, output_size=ROWS).mean()

    model = mlp("cpu")
    model.register_buffer("table", torch.randn(20, 2, dtype=torch.complex64), persistent=False)
    batch = data[0][:ROWS], torch.randn(ROWS, 2, dtype=torch.complex64), torch.tensor([2, 0] * (ROWS // 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ampc.compile_step(rotated, model, optimizer, opt_level="O0").export("exported", *batch)
    for name, tensor in zip(("x", "turns", "repeats"), (batch[0], torch.view_as_real(batch[1]), batch[2]), strict=True):
        np.save(f"{name}.npy", tensor.numpy())
    state = trained("exported", "x.npy", "turns.npy", "repeats.npy", "--steps", 3, "--no-shuffle")
    for _ in range(3):
        eager_step(rotated, model, optimizer, batch)
    torch.testing.assert_close(weights_in(state, model), dict(model.state_dict()))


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
        assert_same_training(trained("exported", "x é.npy", "y.npy", "--no-shuffle", name=f"{index}.st"), expected)
    save_file({"input 1": data[1].int(), "input 0": data[0], "spare": torch.zeros(0)}, "data.safetensors")
    assert_identical(trained("exported", "data.safetensors", "--no-shuffle", name="named.st"), expected)


def test_a_checkpoint_keeps_a_tensor_that_replaced_one_from_outside_the_batch():
    export()
    common = "exported", "x.npy", "labels.npy"
    assert_identical(trained(*common, name="plain.st")["input 2"], CLASS_WEIGHTS)
    save_file({"input 2": torch.ones(5)}, "even.safetensors")
    trained(*common, "even.safetensors")
    assert_identical(trained(*common, "--epochs", 2, "--resume")["input 2"], torch.ones(5))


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


def save_shards(*shards):
    for index, shard in enumerate(shards):
        save_file({f"input {at}": x.clone() for at, x in enumerate(shard) if x is not None}, f"part{index}.st")
    return [f"part{index}.st" for index in range(len(shards))]


def test_shards_train_as_the_whole_does(data):
    export()
    shards = list(zip(*(tensor.split([3, 0, 8, 24]) for tensor in data), strict=True))
    shards[2] = shards[2][0].double(), shards[2][1].int()
    expected = trained("exported", "x.npy", "labels.npy", "--epochs", 2)
    assert_identical(trained("exported", *save_shards(*shards), "--epochs", 2, name="shards.st"), expected)


def test_shards_that_do_not_belong_together_are_named(data):
    export(mlp("cpu"))
    x, labels = data
    for shards, message in [
        ([(x[:8], labels[:8]), (x[8:], None)], 'part1.st lacks "input 1", which its fellow shard part0.st has'),
        ([(None, labels[:8]), (x, labels)], 'part0.st lacks "input 0"'),
        ([(x[:9], labels[:8]), (x[9:], labels[8:])], "so their examples do not pair up"),
        ([(x, labels), (x[:, :6], labels)], '"input 0" in part1.st is F32 [35, 6], so they cannot be joined'),
        ([(x, labels), (None, None, None, x)], "part1.st has no tensor that is named as an input"),
    ]:
        assert message in amp_run("exported", *save_shards(*shards), status=1)


def test_an_exported_module_never_trains_without_its_weights():
    export()
    expected = trained("exported", "x.npy", "labels.npy")
    assert_identical(trained("exported/model.mlir", "x.npy", "labels.npy", name="named.st"), expected)
    amp_run("model.mlir", "../x.npy", "../labels.npy", "--checkpoint", "../within.st", cwd="exported")
    assert_identical(load_file("within.st"), expected)
    Path("exported/model.mlir").rename("model.mlir")
    assert "does not hold its weights" in amp_run("model.mlir", "x.npy", "labels.npy", status=1)


def test_names_that_the_ir_escapes_load_into_pytorch():
    names = "head[0]", "a:b", "100%"
    layers = [nn.Linear(7, 6), nn.BatchNorm1d(6), nn.Linear(6, 5)]
    _, model = export(nn.Sequential(OrderedDict(zip(names, layers, strict=True))))
    state = trained("exported", "x.npy", "labels.npy", "--epochs", 2)
    assert not model.load_state_dict(state, strict=False).missing_keys
    trained("exported", "x.npy", "labels.npy", name="resumed.st")
    assert_identical(trained("exported", "x.npy", "labels.npy", "--epochs", 2, "--resume", name="resumed.st"), state)
    save_file(model.state_dict(), "weights.st")
    given = trained("exported", "x.npy", "labels.npy", "--steps", 0, "--weights", "weights.st", name="given.st")
    assert_identical(weights_in(given, model), weights_in(state, model))


def test_a_name_that_is_taken_stays_escaped():
    model = nn.Linear(7, 5)
    model.register_buffer("weight:step", torch.zeros(3))
    model.register_forward_hook(lambda module, *_: module.get_buffer("weight:step").add_(2) is None or None)
    export(model)
    trained("exported", "x.npy", "labels.npy")
    state = trained("exported", "x.npy", "labels.npy", "--epochs", 2, "--resume")
    assert (state["weight:step"], state["weight%3Astep"].tolist()) == (8, [16] * 3)


@contextlib.contextmanager
def endless_run(*data):
    """Gives the process once it has saved its first checkpoint."""
    command = [TOOLS / "amp-run", "exported", *data, "--steps", "1000000000", "--save-every", "50", "--checkpoint", "c"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            while process.poll() is None and not Path("c").exists():
                time.sleep(0.002)
            yield process
        finally:
            process.kill()


def test_small_data_may_be_saved_again_during_a_run(data):
    export(mlp("cpu"))
    for name, tensor in zip(("xs.npy", "ys.npy"), data, strict=True):
        np.save(name, torch.cat([tensor] * 300).numpy())
    expected = Path("xs.npy").read_bytes()
    with endless_run("xs.npy", "ys.npy") as process:
        np.save("xs.npy", data[0].numpy())
        enough = load_file("c")["amp-run:steps"] + 100
        while process.poll() is None and load_file("c")["amp-run:steps"] < enough:
            time.sleep(0.002)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    Path("xs.npy").write_bytes(expected)
    state = load_file("c")
    assert_identical(trained("exported", "xs.npy", "ys.npy", "--steps", int(state["amp-run:steps"])), state)


@pytest.mark.parametrize("cuts_short", [True, False])
def test_large_data_that_changes_ends_the_run_with_a_checkpoint(data, cuts_short):
    export(mlp("cpu"))
    # The files are sparse, and take no room. The first is above the 256 MiB that is copied.
    for name, tensor, dtype in zip(("xs.npy", "ys.npy"), data, (np.float64, np.uint8), strict=True):
        np.lib.format.open_memmap(name, "w+", dtype, (5_000_000, *tensor.shape[1:]))[:35] = tensor.numpy()
    expected = trained("exported", "x.npy", "labels.npy", "--no-shuffle", name="small.st")
    assert_same_training(trained("exported", "xs.npy", "ys.npy", "--no-shuffle", "--steps", 4), expected)
    with endless_run("xs.npy", "ys.npy", "--no-shuffle") as process:
        with Path("xs.npy").open("wb" if cuts_short else "r+b") as file:
            file.write(b"new")
        message = process.stderr.read()
        assert process.wait() == 1
    assert f"step {int(load_file('c')['amp-run:steps'])}: xs.npy has changed since the run began" in message


def test_malformed_data_is_named(data):
    export(mlp("cpu"))

    def entry(first, name="input 0", more=""):
        return f'"{name}":{{"dtype":"F32",{more}"shape":[8,7],"data_offsets":[{first},{first + 224}]}}'

    for entries, size, message in [
        ([entry(4)], 228, 'it has a gap before "input 0"'),
        ([entry(0)], 228, "it has 4 bytes after its last tensor"),
        ([entry(0), entry(220, "other")], 444, '"other" overlaps another tensor'),
        ([entry(0), entry(0)], 224, "its header has the same key twice"),
        ([entry(0, more='"dtype":"I32",')], 224, "its header has the same key twice"),
    ]:
        header = f"{{{','.join(entries)}}}".encode()
        Path("bad.st").write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
        assert f"cannot read bad.st: {message}" in amp_run("exported", "bad.st", "labels.npy", status=1)
    Path("twice.npy").write_bytes(Path("x.npy").read_bytes() * 2)
    assert "bytes after its array" in amp_run("exported", "twice.npy", "labels.npy", status=1)
    np.save("huge.npy", np.full((35, 7), 1e300))
    assert "is 1.00e+300, which is no F32" in amp_run("exported", "huge.npy", "labels.npy", status=1)


def affine(expression):
    return f"module attributes {{x.y = affine_map<(d0) -> ({expression})>}} {{}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (affine("-" * 200_000 + "d0"), "bad.mlir:1.*an expression has more than 4096 operators"),
        (affine("d0" + " mod 7\n" * 200_000), "bad.mlir:4097.*an expression has more than 4096 operators"),
        (affine("d0" + " ceildiv 2 + d0 * 2" * 200_000), "an expression has more than 4096 operators"),
        (f'module attributes {{amp.symbolic_text = "{affine("-" * 200_000 + "d0")}"}} {{}}', "4096 operators|symbolic"),
        ("#a0 = [1]\n" + "".join(f"#a{k + 1} = [#a{k}]\n" for k in range(9999)), "aliases nest more than 1024 deep"),
        ("this is not IR $(n)", '"n" has no value|has symbolic sizes'),
        ("$default(n = 2) this is not IR $(n)", "custom op 'this' is unknown|has symbolic sizes"),
    ],
    ids=["signs", "lines", "sum", "in a string", "aliases", "no size", "no IR"],
)
def test_every_tool_refuses_bad_text(text, message):
    Path("bad.mlir").write_text(text)
    for command in (["amp-run"], ["amp-opt"], ["amp-translate", "--to-ptx"]):
        assert re.search(message, run_tool(*command, "bad.mlir", status=1))


def test_amp_opt_takes_a_byte_order_mark():
    Path("marked.mlir").write_text(CLASSIFIER.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run_tool("amp-opt", "marked.mlir") == run_tool("amp-opt", CLASSIFIER)
