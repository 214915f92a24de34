import pytest
import ranks
import simulator
import torch

from ampc.amp._state import STATE

_NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def pytest_addoption(parser):
    parser.addoption("--simulator", default=simulator.BUILT, help="the folder of the simulator's libraries")


@pytest.fixture(scope="session", autouse=True)
def _scratch_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMPC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _true_fp32_references():
    """By default cuDNN rounds operands to TF32, which errs three times as much as the tests allow at O0."""
    if torch.cuda.is_available():
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "ieee"


@pytest.fixture
def card(request):
    """Sends models on the CPU to the simulated card."""
    with simulator.simulated_card(request.config.getoption("simulator")) as card:
        yield card


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=_NEEDS_GPU)])
def device(request):
    if request.param != "simulated":
        return torch.device(request.param)
    request.getfixturevalue("card")
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _amp_uninitialized():
    yield
    STATE.deactivate()
    STATE.__init__()


@pytest.fixture(scope="module")
def world_on(tmp_path_factory):
    """Gives ranks on a back end. Tests share them until one fails."""
    worlds = {}

    def find(backend, size=2):
        if (backend, size) in worlds and worlds[backend, size].is_broken:
            worlds.pop((backend, size)).close()
        if (backend, size) not in worlds:
            worlds[backend, size] = ranks.World(tmp_path_factory.mktemp("ranks"), backend, size)
        return worlds[backend, size]

    yield find
    for world in worlds.values():
        world.close()


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=_NEEDS_GPU)])
def on_both(request, world_on):
    """Calls `function(rank, device, *arguments)` on two ranks. They use NCCL if each can have a GPU."""
    has_nccl = request.param == "cuda" and torch.cuda.device_count() > 1
    pair = world_on("nccl" if has_nccl else "gloo")
    folder = request.config.getoption("simulator") if request.param == "simulated" else None
    device = torch.device("cuda" if request.param == "cuda" else "cpu")
    return lambda function, *arguments: pair.run(function, device, *arguments, card_folder=folder)
