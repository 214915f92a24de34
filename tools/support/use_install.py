"""What a user does with an installed ampc. check_install.py runs this in its scratch environment."""

import copy
import ctypes
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import ampc

PACKAGE = Path(ampc.__file__).resolve().parent


def loss_fn(model: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(features), labels)


def train_one_step() -> str:
    """Checks an update against eager PyTorch's, exports the step with its batch, and returns the step's IR."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    reference = copy.deepcopy(model)
    batch = torch.randn(8, 16), torch.randint(4, (8,))
    step = ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), lr=1.0))
    step(*batch)
    step.state_dict()  # Waits for the update.

    loss_fn(reference, *batch).backward()
    for after, before in zip(model.parameters(), reference.parameters(), strict=True):
        assert before.grad is not None
        error = (before - after - before.grad).norm() / before.grad.norm()
        assert error < 0.03, f"the update is off by {error:.1%}"
    step.export("exported")
    for index, tensor in enumerate(batch):
        np.save(f"{index}.npy", tensor.numpy())
    return str(step.ir("input"))


def output_of(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def train_with_amp_run() -> set[Path]:
    """Returns the libraries that it loaded."""
    command = ["amp-run", "exported", "0.npy", "1.npy", "--steps=3"]
    done = subprocess.run(command, env={**os.environ, "LD_DEBUG": "libs"}, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "step 3/3" in done.stdout
    return {Path(path).resolve() for path in re.findall(r"calling init: (/.*)", done.stderr)}


def loaded_libraries(names: str) -> set[Path]:
    maps = Path("/proc/self/maps").read_text(encoding="utf-8")
    return {Path(path) for path in re.findall(rf"/.*/lib(?:{names})[^/\n]*$", maps, re.MULTILINE)}


def check_self_contained(loaded_by_amp_run: set[Path]) -> None:
    """The native code in use must be the wheel's own, with no LLVM beside it."""
    assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), f"ampc came from {PACKAGE}"
    openmp = PACKAGE / "lib/libgomp.so.1"
    assert openmp in loaded_by_amp_run, f"amp-run loaded {loaded_by_amp_run}"
    ctypes.CDLL(str(PACKAGE / "lib/libampc-cuda.so"))
    loaded = loaded_libraries("ampc|dnnl|LLVM|MLIR")
    shipped = set((PACKAGE / "lib").iterdir()) - {openmp}
    assert loaded == shipped, f"loaded {loaded}, but the wheel has {shipped}"


def main() -> None:
    form = sys.argv[1]
    assert ampc.__version__ == importlib.metadata.version("ampc")
    assert (PACKAGE / "py.typed").exists()
    lowered = output_of(["amp-opt", "--amp-pipeline=target=sm_90"], train_one_step())
    assert ".entry" in output_of(["amp-translate", "--to-ptx"], lowered)
    assert "ampc" in torch.compiler.list_backends()
    loaded_by_amp_run = train_with_amp_run()
    runtimes = loaded_libraries("gomp|omp|iomp5")
    assert [path.parent for path in runtimes] == [Path(torch.__file__).resolve().parent / "lib"], runtimes
    if form == "editable":
        assert Path("checkout/python/ampc").samefile(PACKAGE), f"ampc came from {PACKAGE}"
    else:
        check_self_contained(loaded_by_amp_run)
    print(f"{form}: ampc trains, and its tools print PTX, in a scratch environment with PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
