"""The calls that a recorder does not simply record: reads, autograd's own, and those that a small change lets in."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.calls import autocast_flag
from ampc._capture.nested import map_tensors
from ampc._capture.sites import DATA_DEPENDENT_NUMBER, DATA_DEPENDENT_SHAPE
from ampc._lazy import functions, gradients, packed
from ampc._lazy.arguments import tensors_within
from ampc._lazy.assertions import asserted_truth, may_be_caught, require
from ampc._lazy.effects import Refusal
from ampc._lazy.functions import Function, getter, setter
from ampc._lazy.placeholder import Placeholder, exchange, held_value
from ampc._lazy.tape import kernels_with_second_derivatives
from ampc._lazy.tree import Node

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder

Options = dict[str, Any]
Handler = Callable[["Recorder", Function, Any, Options], Any]
HANDLERS: dict[Function, Handler] = {}


def _handles(*handled: Function) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(handled, handler))
        return handler

    return register


def _can_peek(recorder: "Recorder", operands: list[Tensor]) -> bool:
    tape = recorder.tape
    slots = [slot for slot in map(tape.slot_of, operands) if slot is not None]
    return len(slots) == len(operands) and tape.is_light(slots)


def _peek(recorder: "Recorder", operands: list[Tensor]) -> list[Tensor]:
    recorder.listener.before_read(recorder.tape, operands, DATA_DEPENDENT_NUMBER)
    with autocast_flag(recorder.catalog.device.type, False):
        return recorder.tape.peek(operands)


def _constant_truth(recorder: "Recorder", tensor: Placeholder) -> bool | None:
    """That of a tensor which follows from the recorded numbers alone. On a GPU, working it out again would wait."""
    tape, slot = recorder.tape, tensor.ampc_slot
    if not tape.is_constant(slot) or not tape.is_light([slot]):
        return None
    positions, _ = tape.short_cone([slot]) or tape.cone([slot])
    key = slot, tape.metas[slot], [tape.numbers[tape.nodes[position].numbers] for position in positions]
    assert isinstance(tape.end, Node)
    if tape.end.truth is None or tape.end.truth[0] != key:
        tape.end.truth = key, bool(_peek(recorder, [tensor])[0])
    return tape.end.truth[1]


@_handles(*functions.READS)
def _read(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    if function is Tensor.__bool__ and type(args[0]) is Placeholder and args[0].ampc_tape is recorder.tape:
        truth = _constant_truth(recorder, args[0])
        if truth is not None:
            return truth
    operands = tensors_within((args, options))
    can_peek = _can_peek(recorder, operands)
    is_test = function is Tensor.__bool__ and type(args[0]) is Placeholder and args[0].numel() == 1
    # An export must check every batch, so it compiles even an `assert` that would be cheap to test now.
    if is_test and (recorder.is_exporting or not can_peek):
        # The frames are this one, the recorder's, and the one that tests the tensor.
        expected = asserted_truth(sys._getframe(2))
        if expected is not None and not may_be_caught(recorder.call.__code__):
            recorder.record(require, (args[0], expected), {})
            return expected
    if can_peek:
        values = iter(_peek(recorder, operands))
        args, options = map_tensors(lambda _: next(values), (tuple(args), options))
        return function(*args, **options)
    return recorder.run_in_pytorch(function, args, options, DATA_DEPENDENT_NUMBER)


@_handles(_torch_private.tensors.is_all_true, *functions.named("_is_all_true", Tensor))
def _validate(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    """PyTorch uses this only to check arguments, as those of a distribution, so the check can wait."""
    if type(args[0]) is not Placeholder or may_be_caught(recorder.call.__code__):
        return recorder.run_in_pytorch(function, args, options, DATA_DEPENDENT_NUMBER)
    recorder.record(function, args, options)
    return torch.ones((), dtype=torch.bool, device="cpu")


@_handles(torch.tensor, torch.as_tensor)
def _construct(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    if args and (isinstance(args[0], Tensor) or type(args[0]) in (bool, int, float)):
        return recorder.record(function, args, options)
    if not tensors_within((args, options)):
        return function(*args, **options)
    return recorder.run_in_pytorch(function, args, options, DATA_DEPENDENT_NUMBER)


@_handles(Tensor.new_tensor)
def _construct_like(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    template, *data = args
    settings = {"dtype": template.dtype, "device": template.device} | {
        k: x for k, x in options.items() if x is not None
    }
    return _construct(recorder, torch.tensor, data, settings)


@_handles(Tensor.new)
def _construct_as_of_old(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    """A list holds the data, which must be an input and not so many numbers of the program."""
    if len(args) == 2 and type(args[1]) is list and args[1]:
        return _construct_like(recorder, function, args, options)
    return recorder.record(function, args, options)


@_handles(torch.where)
def _where(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    """PyTorch takes a mask of bytes, but not on tensors without data."""
    if len(args) > 1 and getattr(args[0], "dtype", None) == torch.uint8:
        args = recorder.record(Tensor.bool, args[:1], {}), *args[1:]
    return recorder.record(function, args, options)


@_handles(_torch_private.tensors.reshape_from_tensor)
def _reshape_from_tensor(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    if len(args) != 2:
        return recorder.record(function, args, options)
    return recorder.record(Tensor.reshape, (args[0], _read(recorder, Tensor.tolist, args[1:], {})), {})


@_handles(*functions.RESHAPING_IN_PLACE)
def _reshape_in_place(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    tensor = args[0]
    if type(tensor) is Placeholder and _torch_private.tensors.is_sole_owner(tensor):
        view = recorder.record(functions.RESHAPING_IN_PLACE[function], args, options)
        if type(view) is Placeholder and type(tensor) is Placeholder:
            if view is not tensor:
                recorder.tape.live()  # Neither may go back to its node as a spare.
                exchange(tensor, view)
            return tensor
    return recorder.run_in_pytorch(function, args, options, f"{function.__name__} of a tensor from outside")


# Autograd


@_handles(Tensor.requires_grad_, setter("requires_grad"))
def _set_requires_grad(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    tensor, tape = args[0], recorder.tape
    wanted = args[1] if len(args) > 1 else options.get("requires_grad", True)
    if tensor.requires_grad == wanted:
        return tensor if function is Tensor.requires_grad_ else None
    if recorder.backward:
        recorder.backward.stop("makes a new leaf of autograd's graph")
    if wanted and gradients.make_leaf(recorder, tensor):
        return tensor if function is Tensor.requires_grad_ else None
    if type(tensor) is Placeholder or tape.slot_of(tensor) in tape.written:
        return recorder.run_in_pytorch(function, args, options, "a new leaf of autograd's graph")
    tape.release(tensor)
    recorder.note_touched_model()
    return function(*args, **options)


@_handles(getter("is_leaf"), getter("grad_fn"), getter("grad"))
def _look_at_graph(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    tensor, name = args[0], functions.name_of(function)
    if type(tensor) is not Placeholder or not tensor.requires_grad:
        found = function(tensor)
        return recorder.listener.earlier_gradient(tensor) if name == "grad" and found is None else found
    if tensor.ampc_tape is recorder.tape and tensor.ampc_slot in recorder.tape.leaves:
        return True if name == "is_leaf" else None
    if name == "grad_fn":
        # A piece would be one node, which neither a hook nor an edge could tell from the op's own.
        reason = "Python looks at autograd's graph"
        recorder.listener.before_read(recorder.tape, [tensor], reason)
        recorder.cut(reason, compiles=False)
        return function(held_value(tensor))
    return False if name == "is_leaf" else None


@_handles(Tensor.view_as)
def _view_as(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    """Where a custom Function returns an input, autograd makes this call, and gives its result the `grad_fn`."""
    is_autograds = _torch_private.autograd.is_within_custom_function() and type(args[0]) is not Placeholder
    is_autograds &= not recorder.customs.running
    return function(*args, **options) if is_autograds else recorder.record(function, args, options)


@_handles(Tensor.register_hook, Tensor.retain_grad)
def _watch_gradient(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    tensor, reason = args[0], f"Tensor.{function.__name__}"
    recorder.listener.before_read(recorder.tape, [tensor], reason)
    if type(tensor) is Placeholder or (not tensor.is_leaf and recorder.tape.slot_of(tensor) is not None):
        recorder.cut(reason)
    recorder.note_touched_model()
    with recorder.suspended():
        return function(held_value(tensor), *args[1:], **options)


@_handles(Tensor.register_post_accumulate_grad_hook)
def _watch_accumulation(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    recorder.note_touched_model()
    return recorder.run_in_pytorch(function, args, options, f"Tensor.{function.__name__}")


def _with_graph(recorder: "Recorder", outputs: list[Tensor], inputs: list[Tensor], reason: str) -> None:
    """Has PyTorch work out the outputs, so that it can differentiate them, and then differentiate that again."""
    tape = recorder.tape
    recorder.listener.before_read(tape, outputs, reason)
    recorder.listener.before_split(recorder.note_cause(reason))
    slots = [slot for slot in map(tape.slot_of, outputs) if slot is not None]
    bases = {tape.bases[slot] for slot in slots}
    nodes = [tape.nodes[position] for position in tape.cone(slots)[0]]
    # The rest of the tape can stay pending if it may work out again whatever it shares with the outputs.
    can_repeat = not any(node.outline.is_random or node.outline.sums_ranks for node in nodes)
    if (
        can_repeat
        and not tape.has_autograd_call
        and bases.isdisjoint(tape.written)
        and not any(type(x) is Placeholder for x in inputs)
    ):
        live = {slot: x for slot, x in tape.live().items() if tape.bases[slot] in bases}
        with recorder.suspended(), recorder.counting(reason):
            tape.evaluate(list(live), live, tracks_gradients=True)
    else:
        recorder.cut(reason, compiles=False)


@_handles(torch.autograd.grad)
def _grad(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    outputs, inputs = args
    if recorder.backward:
        recorder.backward.stop("calls torch.autograd.grad")
    is_observed = _torch_private.autograd.is_observed()
    if not is_observed and (found := gradients.record_gradients(recorder, outputs, inputs, options)):
        return found
    ends = tensors_within((outputs, options.get("grad_outputs")))
    with kernels_with_second_derivatives() if options["create_graph"] else contextlib.nullcontext():
        _with_graph(recorder, ends, tensors_within(inputs), "torch.autograd.grad")
    with recorder.suspended():
        return function(*args, **options)


@_handles(Tensor.backward, torch.autograd.backward)
def _backward(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    reason = "a backward pass within the function"
    recorder.listener.before_split(recorder.note_cause(reason))
    recorder.listener.before_backward()
    # In a step, only the last backward pass has the loss scale.
    recorder.cut(reason, compiles=not recorder.pieces.pieces.has_status)
    with recorder.suspended():
        function(*args, **options)


@_handles(_torch_private.tensors.make_dual)
def _make_dual(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    """No placeholder carries a tangent."""
    with recorder.opaque("forward-mode differentiation"):
        recorder.has_given_up = True
        return function(*args, **options)


_ABOUT_THE_GRAPH = (_set_requires_grad, _watch_gradient, _watch_accumulation, _grad, _backward, _make_dual)


def observed(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    """Serves every call within a dispatch mode or `saved_tensors_hooks`, which must see PyTorch run it."""
    reason = "a TorchDispatchMode, or hooks for saved tensors"
    recorder.cut(reason)
    handler = HANDLERS.get(function)
    if handler in _ABOUT_THE_GRAPH:
        return handler(recorder, function, args, options)
    return recorder.run_in_pytorch(function, args, options, reason)


# Packed sequences


def _on_packed(recorder: "Recorder", function: Function, args: Any, options: Options, result: Any) -> Any:
    return recorder.run_in_pytorch(function, args, options, packed.REASON) if result is None else result


@_handles(_torch_private.modules.pack_padded)
def _pack(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    return _on_packed(recorder, function, args, options, recorder.packings.pack(*args, **options))


@_handles(_torch_private.modules.pad_packed)
def _pad(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    return _on_packed(recorder, function, args, options, recorder.packings.pad(*args, **options))


@_handles(*packed.LAYERS)
def _recur(recorder: "Recorder", function: Function, args: Any, options: Options) -> Any:
    if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].is_floating_point():
        return recorder.record(function, args, options)
    return _on_packed(recorder, function, args, options, recorder.packings.recur(packed.LAYERS[function], *args))


# Calls that a trace refuses

_DRAWS = functions.named("rand randn rand_like randn_like", torch)


def _map_sizes(change: Callable[[Tensor], Any], value: Any) -> Any:
    if type(value) is slice:
        return slice(*_map_sizes(change, (value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        return (list if type(value) is list else tuple)(_map_sizes(change, item) for item in value)
    is_size = isinstance(value, Tensor) and not value.dim() and value.dtype in (torch.int64, torch.int32)
    return change(value) if is_size else value


def _with_plain_sizes(recorder: "Recorder", function: Function, args: Any) -> Any:
    """The arguments with integers for tensors of one integer. None if there are none, or they took real work."""
    first = int(function not in functions.FACTORIES)
    last = 2 if function in functions.INDEXING else len(args)
    sizes: list[Tensor] = []
    _map_sizes(sizes.append, args[first:last])
    if not sizes or not _can_peek(recorder, [x for x in sizes if type(x) is Placeholder]):
        return None
    values = iter(_peek(recorder, sizes))
    return *args[:first], *_map_sizes(lambda _: int(next(values)), args[first:last]), *args[last:]


def _with_positions(recorder: "Recorder", args: Any) -> Any:
    """The arguments of an indexing with positions for its masks, if those are constants."""
    tape, parts = recorder.tape, args[1] if type(args[1]) is tuple else (args[1],)
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
    if not masks or not all(type(mask) is Placeholder and tape.is_constant(mask.ampc_slot) for mask in masks):
        return None
    positions = iter(mask.nonzero().unbind(1) for mask in tape.peek(masks))
    index = [each for part in parts for each in (next(positions) if any(part is m for m in masks) else [part])]
    return args[0], tuple(index), *args[2:]


def refused(recorder: "Recorder", function: Function, args: Any, options: Options, refusal: Refusal) -> Any:
    changed = None
    if options.get("requires_grad") and function in _DRAWS and recorder.records_autograd and not recorder.backward:
        made = recorder.record(function, args, options | {"requires_grad": False})
        return _set_requires_grad(recorder, Tensor.requires_grad_, (made,), {})
    if refusal.reason == DATA_DEPENDENT_NUMBER and function in functions.TAKING_SIZES:
        changed = _with_plain_sizes(recorder, function, args)
    elif refusal.reason == DATA_DEPENDENT_SHAPE and function in functions.INDEXING:
        changed = _with_positions(recorder, args)
    if changed is None:
        return recorder.run_in_pytorch(function, args, options, refusal.reason)
    return recorder.record(function, changed, options)
