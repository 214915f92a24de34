"""A few steps of GPT in each 16-bit type, for the sanitizer to watch."""

import math
import sys

import torch
from torch import Tensor

import ampc
from benchmarks.workloads import gpt
from gpu_check.jobs import Job, save


def gpt_step(job: Job, dtype: torch.dtype) -> tuple[ampc.Step, list[Tensor]]:
    """The benchmark's step and its batch."""
    torch.manual_seed(0)
    workload = gpt(job.size, dropout=0.1)
    model = workload.model.to(job.device).train()
    optimizer = workload.make_optimizer(model.parameters())
    step = ampc.compile_step(workload.loss_fn, model, optimizer, dtype=dtype, max_grad_norm=workload.max_grad_norm)
    return step, [tensor.to(job.device) for tensor in workload.batch]


def finite_loss(result: ampc.StepResult) -> float:
    loss = float(result.loss)
    if not math.isfinite(loss):
        sys.exit(f"error: the loss is not finite: {result}")
    return loss


def main(job: Job) -> None:
    losses = {}
    for dtype in (torch.bfloat16, torch.float16):
        step, batch = gpt_step(job, dtype)
        losses[str(dtype)] = [finite_loss(step(*batch)) for _ in range(2)]
        step.state_dict()  # Waits for the last update.
    save(job.result, losses)


if __name__ == "__main__":
    main(Job.from_command_line())
