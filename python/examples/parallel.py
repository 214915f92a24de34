"""Data-parallel training with SyncBatchNorm: `torchrun --nproc-per-node 2 -m examples.parallel`."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ampc


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    # Each rank draws its own batches. The weights start as those of rank 0.
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(16, 64), nn.SyncBatchNorm(64), nn.ReLU(), nn.Linear(64, 4)).to(device)
    step = ampc.compile_step(
        lambda model, x, labels: F.cross_entropy(model(x), labels),
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        process_group=dist.group.WORLD,
    )
    for number in range(101):
        x = torch.randn(32, 16, device=device)
        result = step(x, x[:, :4].argmax(1))
        if number % 20 == 0 and dist.get_rank() == 0:
            print(f"step {number}: loss {float(result.loss):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
