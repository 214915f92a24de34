"""A function of tensors, compiled as one node of PyTorch's autograd graph."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from ampc import _torch_private
from ampc._capture.cache import Plan, Plans, Trace, shapes_of
from ampc._capture.ir.text import Shape
from ampc._capture.module_text import bare_module_text
from ampc._capture.region import Captured, capture_region, wants_gradient
from ampc._capture.symbols import Symbols
from ampc._errors import BudgetError, Error, error_at_user_line
from ampc._model import pytree
from ampc._native.pairs import from_pairs
from ampc._native.runtime import target_of
from ampc._region.executor import Passes, with_memory
from ampc._region.probing import layer_of
from ampc._region.rerun import Rerun, needs_pytorch
from ampc._region.watch import PROCESS, Call, RegionWatch
from ampc._settings import Settings

# Runs a forward pass. Gives its outputs, what its backward pass reads, and the call.
_Run = Callable[[Sequence[Tensor]], tuple[list[Tensor], list[Tensor | None], Call]]


class CaptureError(Error):
    """The function could not be captured or compiled. Nothing has run."""


def _save(ctx: Any, kept: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> None:
    """Saves what the compiled backward pass reads, and holds the other inputs for a rerun."""
    saved, read = kept[: len(kept) - len(inputs)], kept[len(kept) - len(inputs) :]
    ctx.kept_count = len(kept)
    # An input is saved in its own type, since its copy in the program's may be larger.
    read = [x if copy is not None and x.dtype != copy.dtype else copy for x, copy in zip(inputs, read, strict=True)]
    spare = [None if x is copy else x for x, copy in zip(inputs, read, strict=True)]
    if _torch_private.autograd.has_saved_tensors_hooks():
        ctx.spare = None
        ctx.save_for_backward(*saved, *read, *spare)
    else:
        # Spare inputs bypass `save_for_backward`. Autograd would refuse every backward pass after a write to one,
        # although only a rerun reads them.
        ctx.spare = [x if x is None else (x, _torch_private.tensors.version_of(x)) for x in spare]
        ctx.save_for_backward(*saved, *read)


def _saved_inputs(ctx: Any, tensors: Sequence[Any]) -> list[Tensor]:
    read, spare = tensors[ctx.kept_count - len(ctx.devices) : ctx.kept_count], tensors[ctx.kept_count :]
    if ctx.spare is not None:
        if any(_torch_private.tensors.version_of(x) != version for x, version in filter(None, ctx.spare)):
            raise error_at_user_line(
                "this gradient needs an input of a compiled call that has since been changed in place. Change a clone"
            )
        spare = [held and held[0] for held in ctx.spare]
    return [copy if x is None else x for x, copy in zip(spare, read, strict=True)]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, watch: RegionWatch | None, rerun: Rerun, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, kept, call = run(inputs)
        PROCESS.observe(call)
        ctx.passes, ctx.devices = call.passes, [tensor.device for tensor in inputs]
        ctx.rerun, ctx.seed, ctx.dtypes = rerun, call.seed, [tensor.dtype for tensor in inputs]
        # A replay needs every input, which a checkpoint would otherwise free.
        ctx.watch, ctx.call = watch, call if watch or call.probe or PROCESS.observer else None
        _save(ctx, kept, inputs)
        ctx.set_materialize_grads(False)
        flags = zip(outputs, rerun.captured.differentiable_outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, is_differentiable in flags if not is_differentiable))
        return tuple(outputs)

    @staticmethod
    @_torch_private.dynamo.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, call, ctx.call = ctx.saved_tensors, ctx.call, None
        keeps_graph = _torch_private.autograd.backward_pass_keeps_graph()
        if torch.is_grad_enabled() or any(x is not None and needs_pytorch(x) for x in gradients):
            found = ctx.rerun.gradients(_saved_inputs(ctx, tensors), ctx.seed, gradients)
        else:
            kept = tensors[: ctx.kept_count]
            # What a hook has unpacked is not ours to free.
            is_last = ctx.spare is not None and not keeps_graph
            if call:
                gradients = tuple(x if x is None else with_memory(x) for x in gradients)
                found = call.backward(kept, gradients, PROCESS.is_at_floor() if call.probe else None, is_last)
                PROCESS.observe(call, gradients)
            else:
                found = ctx.passes.backward(kept, gradients, is_last)
            if call and ctx.watch:
                ctx.watch.note_backward(call, gradients, found)
        if not keeps_graph:
            ctx.spare = None
        placed = zip(found, ctx.dtypes, ctx.devices, strict=True)
        return None, None, None, *(x if x is None else from_pairs(x, dtype).to(device) for x, dtype, device in placed)


def write_back(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    unseen = []
    for target, output in zip(targets, values, strict=True):
        value = from_pairs(output, target.dtype)
        if value.requires_grad and not (target.is_leaf and target.requires_grad):
            target.copy_(value)
        else:
            unseen.append((target, value))
    if unseen:
        with torch.no_grad():
            _torch_private.tensors.copy_each([target for target, _ in unseen], [value for _, value in unseen])


def _before_writes(inputs: Sequence[Tensor], written: Sequence[int]) -> list[Tensor]:
    """The inputs, with copies of those that the call is about to overwrite."""
    untracked = [index for index in written if not inputs[index].requires_grad]
    copies = {index: torch.empty_like(inputs[index]) for index in untracked}
    if copies:
        _torch_private.tensors.copy_each(list(copies.values()), [inputs[index] for index in copies])
    copies |= {index: inputs[index].clone() for index in written if index not in copies}
    return [copies.get(index, tensor) for index, tensor in enumerate(inputs)]


def is_recomputing() -> bool:
    """Whether a forward pass that runs now is a checkpoint's recomputation, that is, within a backward pass."""
    return _torch_private.autograd.is_in_backward_pass()


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


class Region:
    """Arguments and results may be nested. A write to an argument takes effect when the call returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        in_pytorch: Callable[..., Any],
        opt_level: str,
        dtype: torch.dtype = torch.bfloat16,
        *,
        repair: bool = True,
        key: str = "",
        memory_budget: float | None = None,
        saved_share: float = 1,
        fp8: bool | int = False,
    ) -> None:
        """`in_pytorch` does the same on tensors with data. `key` names the region's repairs in a checkpoint.

        `saved_share` is the part of the usual bytes that a forward pass may save.
        """
        self._in_pytorch = in_pytorch
        self._function = function
        self._settings = Settings(opt_level, dtype, None, None, 1, {}, repair, memory_budget=memory_budget, fp8=fp8)
        self._saving = f" saved-share={saved_share}" if saved_share < 1 else ""
        self._watch = RegionWatch(key, repair)
        self._is_watched = self._settings.can_overflow
        self._latest_passes: WeakValueDictionary[tuple[Any, ...], Passes] = WeakValueDictionary()
        self.plans: dict[torch.device, Plans[Captured]] = {}
        self._passes: WeakKeyDictionary[Plan[Captured], Passes] = WeakKeyDictionary()

    def _plans_on(self, device: torch.device) -> Plans[Captured]:
        options = self._settings.pipeline_options(target_of(device)) + self._saving + self._watch.policy.options
        if device not in self.plans:
            self.plans[device] = Plans(options)
        self.plans[device].set_options(options)
        return self.plans[device]

    def _trace(self, structure: pytree.Structure, tensors: list[Tensor], device: torch.device) -> Trace[Captured]:
        def capture(symbols: Symbols) -> tuple[Captured, str]:
            # A mode of the user's, such as that of selective checkpointing, would count the ops of the trace.
            with _torch_private.autograd.without_dispatch_modes():
                captured = capture_region(self._function, device, structure, tensors, symbols)
            return captured, bare_module_text(captured.lines)

        types = [
            (x.shape if isinstance(x, nn.Parameter) else x.dim(), x.dtype, x.device, x.layout, wants_gradient(x))
            for x in tensors
        ]
        key = types, list(map(_torch_private.tensors.has_lazy_sign, tensors)), structure, torch.is_grad_enabled()
        try:
            return self._plans_on(device).plan_for(key, tensors, capture).trace
        except BudgetError:
            raise
        except Error as error:
            raise CaptureError(str(error)) from None

    def _passes_of(self, trace: Trace[Captured], shapes: tuple[Shape, ...], device: torch.device) -> Passes:
        plan = self._plans_on(device).plan_of(trace, shapes)
        if plan not in self._passes:
            self._passes[plan] = Passes(plan.program, device)
        return self._passes[plan]

    def _run(
        self, trace: Trace[Captured], shapes: tuple[Shape, ...], device: torch.device, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor | None], Call]:
        """Runs the forward pass, and after each repair runs it again."""
        captured = trace.captured
        # From PyTorch's generator, so that `manual_seed` and activation checkpointing repeat the numbers.
        seed = torch.randint(2**63 - 1, (), device="cpu") if captured.streams else None
        # A checkpoint's recomputation must save the same tensors as its first pass, so it ignores any later repair.
        layer = trace, shapes, *(x.data_ptr() for x in inputs if isinstance(x, nn.Parameter))
        if is_recomputing() and (first := self._latest_passes.get(layer)):
            return *first.forward(inputs, seed)[:2], Call(0, first, inputs, seed)
        number, has_gradients = next(self._watch.numbers), any(captured.differentiable_outputs)
        current = functools.partial(self._passes_of, trace, shapes, device)
        passes, probes = current(), self._watch.next_round(self._watch.name_of(layer_of(inputs)), has_gradients)
        probed = probes.probe_forward(passes, inputs, seed, has_gradients, number)
        if not self._is_watched:
            self._latest_passes[layer] = passes = current() if probed else passes
            probes_fp8 = has_gradients and passes.program.fp8_ops
            watch = probes.watch_gradients(probed, passes, current, inputs) if probes_fp8 else None
            return *passes.forward(inputs, seed)[:2], Call(number, passes, inputs, seed, probe=watch)
        while True:
            call = Call(number, current(), inputs, seed)
            self._latest_passes[layer] = call.passes
            outputs, kept, is_healthy = call.passes.forward(inputs, seed)
            # Diagnose the previous backward pass now. A repair for it would outdate the program that has just run.
            PROCESS.settle()
            is_outdated = call.passes is not current()
            if not is_outdated and (is_healthy or not self._watch.repair_forward(call, outputs)):
                break
        if not has_gradients:
            if is_healthy:
                self._watch.policy.note_status(None)
            return outputs, kept, call
        watch = probes.watch_gradients(probed, call.passes, current, inputs)
        return outputs, kept, Call(number, call.passes, inputs, seed, is_healthy, watch)

    def __call__(self, *arguments: Any) -> Any:
        tensors: list[Tensor] = []
        structure = pytree.flatten(arguments, tensors)
        if any(map(needs_pytorch, tensors)):
            return self._in_pytorch(*arguments)
        device = device_of(tensors)
        trace = self._trace(structure, tensors, device)
        captured, run = trace.captured, functools.partial(self._run, trace, shapes_of(tensors), device)
        inputs = captured.inputs(tensors)
        if any(captured.differentiable_outputs):
            watch = self._watch if self._is_watched else None
            rerun = Rerun(self._in_pytorch, structure, tensors, captured)
            outputs = _Node.apply(run, watch, rerun, *_before_writes(inputs, captured.written))
        else:
            outputs, _, call = run(inputs)
            PROCESS.observe(call)
        write_back([inputs[index] for index in captured.written], outputs[len(outputs) - len(captured.written) :])
        return captured.results.rebuild(outputs)


def refusal(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Why a region of this function could not be captured, if so. The tensors need no data."""
    tensors: list[Tensor] = []
    try:
        structure = pytree.flatten(arguments, tensors)
        # An empty tensor is a constant of the capture, and so must be real.
        tensors = [x if x.numel() else torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
        capture_region(function, device_of(tensors), structure, tensors, Symbols(shapes_of(tensors)))
    except Exception as error:  # Whatever it is, PyTorch can run the op instead.
        return str(error) or type(error).__name__
    return None
