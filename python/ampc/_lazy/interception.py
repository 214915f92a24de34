"""Tells a recorder of what no function mode sees. PyTorch is patched only while some thread is recording."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ampc import _torch_private
from ampc._errors import frames
from ampc._lazy import torchscript
from ampc._lazy.encoders import zeroing_padding
from ampc._lazy.placeholder import Placeholder
from ampc._switches import CountedSwitch

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder

_ABSENT = object()
_FUNCTION_ATTRIBUTES = frozenset({"apply", "setup_context", "forward", _torch_private.hooks.CONTEXT_CLASS})
_THREAD_STARTS = (threading.Thread, "start"), (ThreadPoolExecutor, "submit")
# They start threads, or hand C++ the outputs' graph.
PARALLEL_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


class _Thread(threading.local):
    recorder: "Recorder | None" = None


THREAD = _Thread()


def listening() -> "Recorder | None":
    """This thread's recorder, unless PyTorch is running something for it."""
    recorder = THREAD.recorder
    return None if recorder is None or recorder.is_suspended else recorder


def aside(reason: str) -> contextlib.AbstractContextManager[None]:
    """Surrounds code that no recorder may see."""
    return recorder.opaque(reason) if (recorder := listening()) else contextlib.nullcontext()


def _opaque(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        with aside(reason):
            return function(*args, **options)

    return call


def _interpreting(call_script: Callable[..., Any]) -> Callable[..., Any]:
    opaque = _opaque(call_script, "TorchScript with more than tensor ops, plain containers, branches and loops")

    def call(function: Any, /, *args: Any, **options: Any) -> Any:
        run = torchscript.interpreted(function, args, options) if listening() else None
        return run() if run else opaque(function, *args, **options)

    return call


def _opaque_context(context: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def enter(*args: Any) -> Iterator[Any]:
        with aside("a transform of torch.func"), context(*args) as level:
            yield level

    return enter


@contextlib.contextmanager
def _unrecorded(reason: str) -> Iterator[None]:
    """As `aside`, for code that needs Dynamo, or must find no mode of ours."""
    recorder = THREAD.recorder
    unstacked = _torch_private.hooks.without_mode(recorder) if recorder else contextlib.nullcontext()
    with aside(reason), unstacked, torch.compiler.set_stance("default"):
        yield


def _left_to_dynamo(context: Callable[..., Any]) -> Callable[..., Any]:
    """Even in eager PyTorch these ops need Dynamo, which finds the tensors that their functions close over."""

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        with _unrecorded("an op that takes functions, as torch.cond does"), context():
            yield

    return enter


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    """A model's own method may export it."""

    def call(*args: Any, **options: Any) -> Any:
        if (recorder := listening()) is None:
            return export(*args, **options)
        recorder.flush()
        # Its work is no part of the model's.
        counter, recorder.counter = recorder.counter, None
        try:
            with _unrecorded("an export"):
                return export(*args, **options)
        finally:
            recorder.counter = counter

    return call


def _look_up(function: type, name: str) -> Any:
    found = type.__getattribute__(function, name)
    if name not in _FUNCTION_ATTRIBUTES or not (recorder := listening()):
        return found
    if name == "apply":
        return recorder.checkpoints.reentrant if function is torch.utils.checkpoint.CheckpointFunction else found
    if recorder.customs.accepts(function):
        return recorder.customs.look_up(function, name, found)
    if name in ("setup_context", "forward"):
        if _torch_private.hooks.is_checkpoint_plumbing(function) and not recorder.pieces.heeds_checkpoints:
            # Python asks for the `grad_fn` of its result, which a placeholder could not give without a cut.
            return recorder.suspended()(found) if name == "forward" else found
        reason = f"the custom autograd function {type.__getattribute__(function, '__name__')}"
        if name == "forward":
            return functools.wraps(found)(_opaque(found, reason))
        recorder.cut(reason)
    return found


def _new_variable(variable: type, *args: Any, **options: Any) -> Any:
    if recorder := listening():
        is_pending = len(args) == 1 and type(args[0]) is Placeholder and options.keys() <= {"requires_grad"}
        if is_pending and recorder.records_autograd:
            return args[0].detach().requires_grad_(options.get("requires_grad", False))
        with recorder.suspended():
            return recorder.run_in_pytorch(variable, args, options, "torch.autograd.Variable")
    return type.__call__(variable, *args, **options)


def _on_real_data(create: Callable[..., Any]) -> Callable[..., Any]:
    """For a subclass such as a placeholder, PyTorch would make no true `Parameter`."""

    def new(kind: type, *args: Any, **options: Any) -> Any:
        if recorder := listening():
            recorder.note_touched_model()
            with recorder.suspended():
                return recorder.run_in_pytorch(functools.partial(create, kind), args, options, "a new parameter")
        return create(kind, *args, **options)

    return staticmethod(new)


def _note_generator_access() -> None:
    """A checkpoint saves the state only to recompute, which it never does within a recording."""
    recorder, checkpoint = listening(), _torch_private.hooks.CHECKPOINT_CONTEXT[0].__file__
    if recorder and not any(frame.f_code.co_filename == checkpoint for frame, _ in zip(frames(), range(6))):  # noqa: B905
        recorder.draws_in_pytorch = True


class _WatchedGenerator:
    def __getattr__(self, name: str) -> Any:
        if name != "initial_seed":
            _note_generator_access()
        return getattr(torch.default_generator, name)


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        _note_generator_access()
        return function(*args, **options)

    return call


def _unless_recording(context: Callable[..., Any]) -> Callable[..., Any]:
    """A recomputation would run with no recorder, and so save other tensors than the first pass did."""
    return lambda frame: recorder.checkpointing() if (recorder := listening()) else context(frame)


def _on_real_inputs(create: Callable[..., None]) -> Callable[..., None]:
    """A checkpoint is about to hand its inputs to C++, after which none could become real in place."""

    def call(*args: Any, **options: Any) -> None:
        if (recorder := listening()) and recorder.pieces.heeds_checkpoints and torch.is_grad_enabled():
            recorder.flush()
        create(*args, **options)

    return call


def _handing_over(start: Callable[..., Any]) -> Callable[..., Any]:
    """No recorder follows the gradient of a placeholder on another thread."""

    def call(*args: Any, **options: Any) -> Any:
        if (recorder := listening()) and not recorder.pieces.pieces.settings.fullgraph:
            recorder.cut("work on another thread")
        return start(*args, **options)

    return call


def _skipped_while_recording(flatten: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
    """On CUDA it moves a layer's weights to a new buffer in every call, for a kernel that no program uses."""
    return functools.wraps(flatten)(lambda layer: None if listening() else flatten(layer))


@functools.cache
def _replacements() -> list[tuple[_torch_private.hooks.Hook, object]]:
    hooks, higher_order = _torch_private.hooks, _torch_private.hooks.higher_order_context()
    return [
        (hooks.FUNCTION_LOOKUP, _look_up),
        (hooks.VARIABLE_CALL, _new_variable),
        (hooks.PARAMETER_CREATION, _on_real_data(getattr(*hooks.PARAMETER_CREATION))),
        (hooks.CPU_GENERATOR, _WatchedGenerator()),
        (hooks.CHECKPOINT_START, _on_real_inputs(getattr(*hooks.CHECKPOINT_START))),
        (hooks.CHECKPOINT_CONTEXT, _unless_recording(getattr(*hooks.CHECKPOINT_CONTEXT))),
        *((hook, _interpreting(getattr(*hook))) for hook in hooks.SCRIPT_CALLS),
        *(((kind, "forward"), _opaque(kind.forward, kind.__name__)) for kind in PARALLEL_WRAPPERS),
        *((hook, _opaque_context(getattr(*hook))) for hook in hooks.transform_contexts()),
        (higher_order, _left_to_dynamo(getattr(*higher_order))),
        *((hook, _watched(getattr(*hook))) for hook in hooks.CUDA_GENERATOR_ACCESSES),
        ((nn.TransformerEncoder, "forward"), zeroing_padding(nn.TransformerEncoder.forward, listening)),
        ((nn.RNNBase, "flatten_parameters"), _skipped_while_recording(nn.RNNBase.flatten_parameters)),
        *((hook, _exporting(getattr(*hook))) for hook in hooks.exporters()),
        *((hook, _handing_over(getattr(*hook))) for hook in _THREAD_STARTS),
        hooks.eager_stance(),
    ]


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    before = [(owner, name, vars(owner).get(name, _ABSENT)) for (owner, name), _ in _replacements()]
    try:
        for (owner, name), replacement in _replacements():
            setattr(owner, name, replacement)
        yield
    finally:
        for owner, name, original in before:
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


PATCHES = CountedSwitch(_patched)
