"""The ways to run one training step of a workload: ampc, and PyTorch at its best."""

import copy
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import Workload

Step = Callable[[], SupportsFloat]  # Runs one step, and returns its loss without waiting for the device.
_FP8_MULTIPLE = 16


def ampc_step(workload: Workload, budget: float | None = None, fp8: bool | int = False) -> Step:
    import ampc  # Only here, so that the peers' processes hold none of it.

    optimizer = workload.make_optimizer(workload.model.parameters())
    options: dict[str, Any] = {"max_grad_norm": workload.max_grad_norm, "memory_budget": budget, "fp8": fp8}
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, dtype=torch.bfloat16, **options)
    return lambda: step(*workload.batch).loss


def ampc_step_in_fp8(workload: Workload) -> Step:
    """Without a card the workloads are small, and the run is only a trial. So it takes in small products too."""
    return ampc_step(workload, fp8=workload.batch[0].is_cuda or _FP8_MULTIPLE)


def ampc_step_in_half(workload: Workload) -> Step:
    """With half the default arena as its budget. The trial that finds that leaves the weights as they are."""
    import ampc

    trial = ampc.compile_step(
        workload.loss_fn,
        workload.model,
        workload.make_optimizer(workload.model.parameters()),
        max_grad_norm=workload.max_grad_norm,
    )
    weights = copy.deepcopy(workload.model.state_dict())
    trial(*workload.batch)
    workload.model.load_state_dict(weights)
    return ampc_step(workload, trial.explain(quiet=True).memory[0].bytes / 2)


def ampc_step_in_least(workload: Workload) -> Step:
    """With the least budget that would do, as an impossible one's error names it."""
    import ampc

    try:
        ampc_step(workload, 2)()
    except ampc.Error as error:
        if least := re.search(r"the least that would do is (\d+)", str(error)):
            return ampc_step(workload, int(least[1]))
        raise
    raise AssertionError("a step fitted in 2 bytes")


def amp_step(workload: Workload) -> Step:
    """Apex's loop. The loss is compiled only if the model computes it."""
    from ampc import amp

    model = workload.model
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
    checkpoints: bool = False,
) -> Step:
    """With `inductor` options or another `backend`, the model and its loss go through torch.compile."""
    model, batch, loss_fn = workload.model, workload.batch, workload.loss_fn
    if backend is None and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        model.to(memory_format=torch.channels_last)
        batch = tuple(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in batch)
    if checkpoints:
        assert isinstance(model, transformers.PreTrainedModel)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        # Or Hugging Face's bookkeeping of outputs breaks the graph in each checkpoint, and little is compiled.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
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


def torchao_step(workload: Workload) -> Step:
    """Its fastest recipe, under torch.compile. As its guide advises, the output layer stays in bf16."""
    from torchao import float8

    model = workload.model
    head = model.get_output_embeddings() if isinstance(model, transformers.PreTrainedModel) else None
    float8.convert_to_float8_training(
        model,
        config=float8.Float8LinearConfig(emulate=not workload.batch[0].is_cuda),
        module_filter_fn=lambda x, _: x is not head and not any(size % _FP8_MULTIPLE for size in x.weight.shape),
    )
    return pytorch_step(workload, inductor={})


CONTENDERS: dict[str, Callable[[Workload], Step]] = {
    "eager": partial(pytorch_step, autocast=False),
    "autocast": pytorch_step,
    "compile-fp32": partial(pytorch_step, autocast=False, inductor={}),
    "compile": partial(pytorch_step, inductor={}),
    "compile-cpp": partial(pytorch_step, inductor={"cpp_wrapper": True}),
    "compile-update": partial(pytorch_step, inductor={}, compile_update=True),
    "compile-graphs": partial(pytorch_step, inductor={"triton.cudagraphs": True}),
    "eager-checkpoints": partial(pytorch_step, autocast=False, checkpoints=True),
    "compile-checkpoints": partial(pytorch_step, autocast=False, inductor={}, checkpoints=True),
    "torchao-fp8": torchao_step,
    "ampc-fp8": ampc_step_in_fp8,
    "ampc-half": ampc_step_in_half,
    "ampc-least": ampc_step_in_least,
    "ampc-backend": partial(pytorch_step, backend="ampc"),
    "ampc-amp": amp_step,
    "ampc": ampc_step,
}


def usual_contenders(device: str) -> list[str]:
    """Where PyTorch has no bf16 kernels, its autocast is many times slower than fp32, and fails on an LSTM."""
    usual = [name for name in CONTENDERS if not name.endswith(("-checkpoints", "-half", "-least", "-fp8"))]
    if device == "cuda":
        return usual
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return [name for name in usual if name != "compile-graphs"]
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
