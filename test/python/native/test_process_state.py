"""ampc leaves the settings of the process as it found them."""

import faulthandler
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ampc import amp
from ampc._native.signals import DeferredSignals
from ampc._region.watch import PROCESS
from support import Weights, classify, dot, make_batch, mlp, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
PATIENCE = 120


@pytest.fixture(autouse=True)
def _restored():
    torch.compiler.reset()
    handlers = {number: signal.getsignal(number) for number in STOPPING}
    yield
    torch.backends.mha.set_fastpath_enabled(True)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def settings():
    return torch.backends.mha.get_fastpath_enabled(), nn.modules.rnn._VF is torch._VF, torch._dynamo.config.allow_rnn


def overlap(block):
    """Calls `block(body)` on two threads, so that the first to enter its body is also the first to leave."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def meet(tell, wait):
        tell.set()
        assert wait.wait(PATIENCE)

    def second():
        assert first_in.wait(PATIENCE)
        return block(lambda: meet(second_in, first_out))

    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(second)
        try:
            earlier = block(lambda: meet(first_in, second_in))
        finally:
            first_out.set()
        return earlier, later.result()


@pytest.mark.parametrize("fast_path", [True, False])
def test_overlapping_compiled_calls(fast_path):
    def compiled_call(body):
        look = torch.compiler.disable(lambda: body() or settings())
        return torch.compile(lambda: look(), backend="ampc")()

    torch.backends.mha.set_fastpath_enabled(fast_path)
    assert overlap(compiled_call) == ((False, False, True),) * 2
    assert settings() == (fast_path, True, False)


def test_a_compiled_call_that_raises():
    fail = torch.compiler.disable(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.compile(lambda: fail(), backend="ampc")()
    assert settings() == (True, True, False)


def test_another_back_end_sees_no_change():
    torch.compile(lambda x: x.sin(), backend="ampc")(torch.ones(3))
    look = torch.compiler.disable(settings)
    assert torch.compile(lambda: look(), backend="eager")() == (True, True, False)


def test_overlapping_backward_passes_of_amp():
    models = [Weights(torch.zeros(1)) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    amp.initialize(models, optimizers, num_losses=2)
    turns = iter(range(2))

    def backward(body):
        index = next(turns)
        with amp.scale_loss(dot(models[index], 3.0), optimizers[index], loss_id=index) as scaled:
            body()
            scaled.backward()

    overlap(backward)
    assert [model.w[0].grad.item() for model in models] == [3, 3]
    assert PROCESS.scaling is None


@pytest.mark.parametrize("way", ["compile_step", "torch.compile"])
def test_a_handler_in_c_outlives_a_call(way, tmp_path):
    model, batch, heard = mlp("cpu"), make_batch("cpu"), []
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    with (tmp_path / "dump").open("w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            if way == "compile_step":
                sgd_step(classify, model)(*batch)
            else:
                torch.compile(model, backend="ampc")(batch[0])
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "test_a_handler_in_c_outlives_a_call" in (tmp_path / "dump").read_text()
    assert heard == [signal.SIGUSR1]


def test_deferred_handlers_run_in_order_even_if_one_raises():
    heard = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: heard.append(number))
    before = [signal.getsignal(number) for number in STOPPING]

    def interrupted():
        with DeferredSignals():
            with DeferredSignals():
                for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
                    signal.raise_signal(number)
            heard.append("the end")

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert heard == ["the end", signal.SIGUSR1, signal.SIGTERM]
    assert [signal.getsignal(number) for number in STOPPING] == before


def test_a_handler_that_is_set_while_signals_are_deferred_stays():
    signal.signal(signal.SIGUSR1, lambda *_: None)
    with DeferredSignals():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN


def together(function, threads=4):
    start = threading.Barrier(threads)

    def run(index):
        start.wait(PATIENCE)
        return function(index)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads)))


def test_threads_share_a_compiled_model_from_its_first_call():
    model, batches = mlp("cpu"), [make_batch("cpu", rows) for rows in (9, 9, 5, 6)]
    compiled = torch.compile(model, backend="ampc")

    def gradients(model, batch):
        return torch.autograd.grad(classify(model, *batch), list(model.parameters()))

    found = together(lambda index: [gradients(compiled, batches[index]) for _ in range(20)])
    torch.testing.assert_close(found, [[gradients(model, batch)] * 20 for batch in batches])
    assert settings() == (True, True, False)
    assert not is_in_torch_dispatch_mode()


def test_threads_share_an_optimizer_of_amp():
    model = Weights(torch.zeros(10_000))
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=1.0))
    model.w[0].grad = torch.ones(10_000)
    together(lambda _: [optimizer.step() for _ in range(100)])
    assert model.w[0].unique().tolist() == [-400]
