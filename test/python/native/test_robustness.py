"""Hostile surroundings: interrupts, forks, other compilers, a spoilt cache, and modules beyond the limits."""

import copy
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import ampc
from ampc._capture import cache as _plans
from ampc._native import library, runtime
from support import (
    assert_identical,
    assert_same_weights,
    classify,
    eager_step,
    make_batch,
    mlp,
    sgd_step,
    training_state,
)

ROOT = Path(__file__).parents[3]
CLASSIFIER = (ROOT / "examples/classifier.mlir").read_text()


@pytest.fixture
def _interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_during_compilation_loses_nothing(device, monkeypatch):
    def interrupted(*arguments):
        threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(1000):
            runtime.Program(*arguments)

    model, batches = mlp(device, norm=True), [make_batch(device, rows) for rows in (9, 6)]
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin))
    step = ampc.compile_step(classify, model, optimizer, opt_level="O0")
    for batch in batches:
        before = training_state(model, optimizer)
        with monkeypatch.context() as patch:
            patch.setattr(_plans, "Program", interrupted)
            with pytest.raises(KeyboardInterrupt):
                step(*batch)
        assert_identical(training_state(model, optimizer), before)
        step(*batch)
        eager_step(classify, twin, twin_optimizer, batch)
    assert_same_weights(model, twin)


def test_an_arena_beyond_memory_loses_nothing():
    def loss_fn(model, x, labels, repeats):
        tall = x[:1].expand(repeats, 7)
        return classify(model, x, labels) + model(tall).mean()

    model, batch = mlp("cpu"), make_batch("cpu")
    step = sgd_step(loss_fn, model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ampc.Error, match="out of memory"):
        step(*batch, 2**38)
    assert_identical(model.state_dict(), before)
    assert not step(*batch, 2).skipped


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_forked_loaders_down_to_a_batch_of_one():
    model, data = mlp("cpu"), TensorDataset(*make_batch("cpu", 9))
    twin, step = copy.deepcopy(model), sgd_step(classify, model, opt_level="O0")
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    # The second epoch forks a process that has compiled and trained.
    for _ in range(2):
        for batch in DataLoader(data, 4, num_workers=2, multiprocessing_context="fork", timeout=60):
            step(*batch)
            eager_step(classify, twin, optimizer, batch)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("triton_is_first", [True, False])
def test_beside_tritons_llvm(triton_is_first):
    pytest.importorskip("triton")
    triton = "from triton._C.libtriton import ir, llvm; llvm.init_targets(); ir.load_dialects(ir.context())"
    train = "import support as s; assert not s.sgd_step(s.classify, s.mlp('cpu'))(*s.make_batch('cpu')).skipped"
    load = f"import ctypes; ctypes.CDLL({str(Path(ampc.__file__).parent / 'lib/libampc.so')!r})"
    lines = [triton, train] if triton_is_first else [load, triton, train, triton]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=Path(__file__).parents[1], check=True)


def train_with_cache(folder):
    command = [ROOT / "build/bin/train-classifier", ROOT / "examples/classifier.mlir"]
    return subprocess.Popen(command, env={"AMPC_CACHE_DIR": str(folder)}, stdout=subprocess.PIPE)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def test_a_shared_spoilt_or_unusable_cache_changes_no_result(tmp_path):
    cache, expected = tmp_path / "cache", output_of(train_with_cache(""))
    assert [output_of(each) for each in [train_with_cache(cache) for _ in range(2)]] == [expected] * 2
    assert cache.stat().st_mode & 0o077 == 0
    files = sorted(cache.glob("llvmcache-*"))
    for index, file in enumerate(files):
        content = file.read_bytes()
        file.write_bytes([content[:-9], b"", content[:-99] + bytes(99)][index % 3])
    assert len(files) > 3
    # Not even root can make a folder within a file.
    assert [output_of(train_with_cache(folder)) for folder in (cache, files[0] / "cache")] == [expected] * 2


# Root ignores modes, so it becomes the folder's owner once it has loaded what only root may be able to read.
COMPILE_AS_OWNER = """
import ctypes, os, sys
library = ctypes.CDLL(sys.argv[1])
class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("built", "in_memory", "on_disk")]
library.ampc_program_kernel_counts.restype = Counts
folder = os.environ["AMPC_CACHE_DIR"]
os.setuid(os.stat(folder).st_uid)
source, program = sys.stdin.buffer.read(), ctypes.c_void_p()
assert not library.ampc_compile(source, ctypes.c_size_t(len(source)), b"step.mlir", b"", ctypes.byref(program))
counts = library.ampc_program_kernel_counts(program)
print(counts.built, counts.on_disk, int(os.access(folder, os.W_OK)))
"""


def test_a_read_only_cache_gives_what_it_has():
    # Only pytest's own user may enter its folders.
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        os.chown(cache, os.geteuid() or 65534, -1)

        def compile_as_owner():
            command = [sys.executable, "-c", COMPILE_AS_OWNER, ROOT / "build/lib/libampc.so"]
            environment = {**os.environ, "AMPC_CACHE_DIR": folder}
            done = subprocess.run(
                command, input=CLASSIFIER, env=environment, capture_output=True, text=True, check=False
            )
            assert (done.returncode, done.stderr) == (0, "")
            return [int(word) for word in done.stdout.split()]

        kernels, *rest = compile_as_owner()
        assert rest == [0, True]
        for file in (next(cache.glob("llvmcache-*")), cache / "llvmcache.timestamp"):
            file.unlink()
        files = {file: file.read_bytes() for file in cache.iterdir()}
        for path in (*files, cache):
            path.chmod(0o500)
        assert compile_as_owner() == [1, kernels - 1, False]
        assert {file: file.read_bytes() for file in cache.iterdir()} == files


def test_a_cache_that_others_can_write_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    output_of(train_with_cache(tmp_path))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("opening", ["[", "{a = ", "tuple<", "(() -> ", "$(("])
def test_deep_nesting_is_refused_with_its_line(opening):
    source = f"// {'(' * 999}\nmodule attributes {{my.deep = {opening * 100_000}}} {{}}"
    with pytest.raises(ampc.Error, match=r"step\.mlir:2: error: brackets nest more than 128 deep"):
        runtime.Program(source, "")
    done = subprocess.run([ROOT / "build/bin/amp-opt"], input=source, capture_output=True, text=True, check=False)
    assert (done.returncode, "nest more than 128 deep" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "text",
    [
        "// A carriage return ends a comment.\r" + "[" * 129,
        "$(n // 2) " + "[" * 129,
        "tuple<tensor<1xf32, affine_set<(d) : (d >= 0)>>, " * 129,
    ],
    ids=["comment", "division", "comparison"],
)
def test_deep_nesting_cannot_hide(text):
    with pytest.raises(ampc.Error, match="brackets nest more than 128 deep"):
        runtime.Program(text, "sizes=n=2")


def test_a_requirement_does_not_join_its_neighbours():
    """As `//`, they would hide brackets from the parser that the limit has counted as closed."""
    with pytest.raises(ampc.Error, match=r"step\.mlir:1:\d+: error"):
        runtime.Program("/$require(n > 1)/\n" + CLASSIFIER, "sizes=n=2")


def test_a_text_beyond_the_limit_is_refused_unread():
    unreadable = mmap.mmap(-1, 2**30 + 1, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(unreadable))
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(start + mmap.PAGESIZE), ctypes.c_size_t(2**30 - mmap.PAGESIZE), 0
    )
    with pytest.raises(
        ampc.Error, match=r"huge\.mlir:1: error: the source has 1073741825 bytes, and the limit is 1 GiB"
    ):
        library.library().ampc_compile(
            ctypes.c_char_p(start), len(unreadable), b"huge.mlir", b"", ctypes.byref(ctypes.c_void_p())
        )


def test_too_many_ops_are_refused():
    body = "".join(f"%{index} = math.sin %x : tensor<f32>\n" for index in range(500_000))
    source = f"func.func @train(%x: tensor<f32>) -> tensor<f32> {{\n{body}return %0 : tensor<f32>\n}}"
    with pytest.raises(
        ampc.Error, match=r"step\.mlir:1:1: error: the step has at least 500001 ops, and the limit is 500000"
    ):
        runtime.Program(source, "")


def test_what_only_looks_nested_is_accepted():
    requirements = "$require(n < 99)\n$require(n <= 98)\n$require(n // 2 == 0)\n" * 200
    named = CLASSIFIER.replace('"points"', '"' + "<[(" * 200 + '"').replace(
        "  amp.training", requirements + "amp.training"
    )
    assert runtime.Program(named, "sizes=n=1").slots


def test_floor_division_is_no_comment():
    aliases = "".join(f"!t{index} = tensor<$(n // 2)xf32>\n" for index in range(200))
    assert runtime.Program(aliases + CLASSIFIER, "sizes=n=4").slots


def test_ctrl_c_within_a_step_leaves_the_schedule_in_step():
    model = mlp("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = ampc.compile_step(classify, model, optimizer, scheduler=scheduler)
    increment = torch.autograd.graph.increment_version

    def interrupt(tensors):
        signal.raise_signal(signal.SIGINT)
        increment(tensors)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch("torch.autograd.graph.increment_version", interrupt), pytest.raises(KeyboardInterrupt):
        step(*make_batch("cpu"))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert int(step.state_dict()["controls"]["amp:counter"]) == scheduler.last_epoch == 1


_UNDER_SIGNALS = """
import signal, torch, ampc
from torch import nn
signal.signal(signal.SIGALRM, lambda *_: None)
for model, shape in (nn.Linear(600, 300), (700, 600)), (nn.Conv1d(630, 70, 5, 2, 1, 3, groups=2), (2, 630, 300)):
    step = ampc.compile_step(lambda model, x: model(x).square().mean(), model, torch.optim.SGD(model.parameters()))
    x = torch.randn(shape)
    step(x)
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    assert not any(step(x).skipped for _ in range(30))
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_signals_corrupt_no_memory():
    """In a process of its own, since pytest gives handlers another stack."""
    assert subprocess.run([sys.executable, "-c", _UNDER_SIGNALS], check=False).returncode == 0
