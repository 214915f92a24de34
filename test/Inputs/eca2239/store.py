"""Stored the files of this folder when it was run here with release eca2239. Never store them again with a later one.

Each `*-later` file holds what that release went on to compute. test/python/tools/test_stored_files.py repeats that.
Nothing here is random, since later releases draw other numbers from a seed.
"""

import subprocess

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import ampc
from ampc import amp

ROWS, CALLS_BEFORE, CALLS_AFTER = 8, 5, 7
CLASS_WEIGHTS = torch.tensor([1.0, 2, 3])


class Net(nn.Module):
    """The result of `up` is beyond f16, and takes a repair. The IR escapes the name of the head."""

    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.heads = nn.ModuleDict({"head[0]": nn.Linear(6, 3)})
        self.up.weight.detach().uniform_(1000, 2000)

    def forward(self, x):
        return self.heads["head[0]"](self.norm((self.up(x) / 1e5).tanh()))


def loss_fn(model, x, labels):
    return F.cross_entropy(model(x), labels, CLASS_WEIGHTS)


def new_step():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scale = ampc.LossScale(init=64, growth_interval=3)
    step = ampc.compile_step(
        loss_fn, model, optimizer, scheduler=scheduler, dtype=torch.float16, loss_scale=scale, accumulate=2
    )
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": step}


def new_amp():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=256, verbosity=0)
    return {"model": model, "optimizer": optimizer, "amp": amp}


def train(parts, x, labels, calls):
    batches = list(zip(x.split(ROWS), labels.split(ROWS), strict=True))
    for call in range(calls):
        batch = batches[call % len(batches)]
        if "step" in parts:
            parts["step"](*batch)
            continue
        parts["optimizer"].zero_grad()
        with amp.scale_loss(loss_fn(parts["model"], *batch), parts["optimizer"]) as loss:
            loss.backward()
        parts["optimizer"].step()


def state_of(parts):
    return {name: part.state_dict() for name, part in parts.items()}


def main():
    torch.manual_seed(0)
    x, labels = 15 + 5 * torch.randn(3 * ROWS, 4), torch.randint(3, (3 * ROWS,))
    np.save("x.npy", x.numpy())
    np.save("labels.npy", labels.numpy())
    for name, new in (("step", new_step), ("amp", new_amp)):
        parts = new()
        train(parts, x, labels, CALLS_BEFORE)
        torch.save(state_of(parts), f"{name}.pt")
        if "step" in parts:
            parts["step"].export("exported")
        train(parts, x, labels, CALLS_AFTER)
        torch.save(state_of(parts), f"{name}-later.pt")
    for name, steps in (("run", 4), ("run-later", 11)):
        options = "--steps", str(steps), "--checkpoint", f"{name}.safetensors"
        subprocess.run(["amp-run", "exported", "x.npy", "labels.npy", *options], check=True)
    subprocess.run(["amp-opt", "symbolic.mlir", "--emit-bytecode", "-o", "symbolic.mlirbc"], check=True)
    save_file({"w": torch.randn(4, 2)}, "weights.safetensors")
    options = "--sizes=batch=6", "--steps=5", "--weights=weights.safetensors", "--checkpoint=symbolic-later.safetensors"
    subprocess.run(["amp-run", "symbolic.mlir", "x.npy", "--dtype=f16", *options], check=True)


if __name__ == "__main__":
    main()
