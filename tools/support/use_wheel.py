"""What a user does with an installed wheel. check_wheel.py runs this in its scratch environment."""

import copy
import ctypes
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
    """Checks an update against eager PyTorch's, trains on with amp-run, and returns the step's IR."""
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
    assert "step 3/3" in output_of(["amp-run", "exported", "0.npy", "1.npy", "--steps=3"], "")
    return str(step.ir("input"))


def output_of(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def check_libraries() -> None:
    """The native code in this process must be the wheel's own, with no LLVM beside it."""
    ctypes.CDLL(str(PACKAGE / "lib/libampc-cuda.so"))
    maps = Path("/proc/self/maps").read_text(encoding="utf-8")
    loaded = {Path(path) for path in re.findall(r"/.*/lib(?:ampc|dnnl|LLVM|MLIR)[^/\n]*$", maps, re.MULTILINE)}
    shipped = set((PACKAGE / "lib").iterdir())
    assert loaded == shipped, f"loaded {loaded}, but the wheel has {shipped}"


def main() -> None:
    assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), f"ampc came from {PACKAGE}"
    assert (PACKAGE / "py.typed").exists()
    lowered = output_of(["amp-opt", "--amp-pipeline=target=sm_90"], train_one_step())
    assert ".entry" in output_of(["amp-translate", "--to-ptx"], lowered)
    assert "ampc" in torch.compiler.list_backends()
    check_libraries()
    print("the wheel trains, and its tools print PTX, in a scratch environment")


if __name__ == "__main__":
    main()
