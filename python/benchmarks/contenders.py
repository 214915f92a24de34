"""The ways to run one training step of a workload: ampc, and PyTorch at its best."""

import sys
from collections.abc import Callable
from functools import partial
from typing import SupportsFloat

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import Workload

Step = Callable[[], SupportsFloat]  # Runs one step, and returns its loss without waiting for the device.


def ampc_step(workload: Workload) -> Step:
    import ampc  # Only here, so that the peers' processes hold none of it.

    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(
        workload.loss_fn, workload.model, optimizer, dtype=torch.bfloat16, max_grad_norm=workload.max_grad_norm
    )
    return lambda: step(*workload.batch).loss


def amp_step(workload: Workload) -> Step:
    """Apex's loop. The loss is compiled only if the model computes it."""
    from ampc import amp

    model = workload.model.float()
    optimizer = workload.make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", cast_model_type=torch.bfloat16, verbosity=0)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = workload.loss_fn(model, *workload.batch)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        if workload.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), workload.max_grad_norm, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


def pytorch_step(
    workload: Workload,
    autocast: bool = True,
    inductor: dict[str, bool] | None = None,
    compile_update: bool = False,
    backend: str | None = None,
) -> Step:
    """With `inductor` options or another `backend`, the model and its loss go through torch.compile."""
    model, batch, loss_fn = workload.model, workload.batch, workload.loss_fn
    if backend is None and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        model.to(memory_format=torch.channels_last)
        batch = tuple(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in batch)
    if not autocast:
        model.float()  # Frozen bf16 weights would be many times slower on a CPU that has no bf16 instructions.
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Inductor fuses the clip into the update only if it can see the optimizer's arithmetic.
    optimizer = workload.make_optimizer(parameters, fused=not compile_update)

    def update() -> None:
        if workload.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, workload.max_grad_norm, foreach=True)
        optimizer.step()

    if inductor is not None or backend:
        # Or a warning in Hugging Face's models breaks the graph just before the loss, which then is not fused.
        torch._dynamo.config.ignore_logging_functions.add(transformers.logging.warning_once)
        loss_fn = torch.compile(loss_fn, backend=backend or "inductor", options=dict(inductor or {}))
    apply_update = torch.compile(update) if compile_update else update

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=autocast):
            loss = loss_fn(model, *batch)
        loss.backward()
        apply_update()
        return loss.detach()

    return step


CONTENDERS: dict[str, Callable[[Workload], Step]] = {
    "eager": partial(pytorch_step, autocast=False),
    "autocast": pytorch_step,
    "compile-fp32": partial(pytorch_step, autocast=False, inductor={}),
    "compile": partial(pytorch_step, inductor={}),
    "compile-cpp": partial(pytorch_step, inductor={"cpp_wrapper": True}),
    "compile-update": partial(pytorch_step, inductor={}, compile_update=True),
    "compile-graphs": partial(pytorch_step, inductor={"triton.cudagraphs": True}),
    "ampc-backend": partial(pytorch_step, backend="ampc"),
    "ampc-amp": amp_step,
    "ampc": ampc_step,
}


def usual_contenders(device: str) -> list[str]:
    """Where PyTorch has no bf16 kernels, its autocast is many times slower than fp32, and fails on an LSTM."""
    if device == "cuda":
        return list(CONTENDERS)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return [name for name in CONTENDERS if name != "compile-graphs"]
    return ["eager", "compile-fp32", "ampc-backend", "ampc-amp", "ampc"]


def is_peer(contender: str) -> bool:
    return not contender.startswith("ampc")


def forget_programs() -> None:
    """Drops what contenders keep for the whole process."""
    torch.compiler.reset()
    if amp := sys.modules.get("ampc.amp"):
        amp._amp_state.handle._deactivate()
    if passes := sys.modules.get("ampc._region.executor"):
        passes._shared.cache_clear()
