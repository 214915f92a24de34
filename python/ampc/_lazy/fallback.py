"""Has PyTorch run a call that is not recorded, on the values that its operands have at that point."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampc._capture.calls import autocast_flag
from ampc._capture.nested import map_tensors
from ampc._lazy import functions, overwrites
from ampc._lazy.arguments import tensors_within
from ampc._lazy.functions import Function
from ampc._lazy.meta import meta_of
from ampc._lazy.piece import READERS
from ampc._lazy.placeholder import Placeholder, held_value
from ampc._model.overlap import share_memory, storage_of

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder


def _make_real(recorder: "Recorder", operands: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
    """Gives the operands their values and leaves the tape pending, if that is light work with no gradient."""
    tape = recorder.tape
    tape.heed_numpy_in(operands)
    slots = [slot for slot in map(tape.slot_of, operands) if slot is not None]
    bases = {tape.bases[slot] for slot in slots}
    if not bases.isdisjoint(tape.written) or not tape.packed.keys().isdisjoint(slots):
        return False
    real = [x for x in operands if type(x) is not Placeholder and x.layout == torch.strided]
    if any(map(recorder.aliases.is_outdated, real)):
        return False
    written = [tape.externals.get(tape.bases[slot]) for slot in map(tape.slot_of, targets) if slot is not None]
    written += [x for x in targets if type(x) is not Placeholder and x.layout == torch.strided]
    storages = {storage_of(x) for x in written if x is not None}
    doomed = [
        slot
        for slot, x in (tape.externals.items() if storages else ())
        if storage_of(x) in storages and any(y is x or (y is not None and share_memory(x, y)) for y in written)
    ]
    if any(id(tape.externals[s]) in recorder.catalog.metas or tape.metas[s].requires_grad for s in doomed):
        return False
    if any(overwrites.is_saved(tape, slot) for slot in doomed):
        return False
    bases.update(doomed)
    pending = len(real) < len(operands) or doomed
    live = {slot: x for slot, x in tape.live().items() if tape.bases[slot] in bases} if pending else {}
    if live:
        if any(tape.metas[slot].requires_grad for slot in live) or not tape.is_light(list(live)):
            return False
        tape.evaluate(list(live), live)
    for slot in doomed:
        tape.snapshot(slot)
    return True


def run_in_pytorch(recorder: "Recorder", function: Function, args: Any, options: dict[str, Any], reason: str) -> Any:
    if recorder.customs.running and functions.needs_real_tensors(function):
        recorder.customs.leave_to_pytorch()
    if function in functions.TAKING_A_TEMPLATE and args and type(args[0]) is Placeholder:
        meta = meta_of(args[0])
        args = meta.blank() if function.__name__.startswith("new_") else meta.empty(), *args[1:]
    operands, targets = tensors_within((args, options)), functions.write_targets(function, args, options)
    recorder.listener.before_read(recorder.tape, operands, reason)
    with autocast_flag(recorder.catalog.device.type, False):
        if not recorder.tape.nodes:
            recorder.begin_tape()
        elif not _make_real(recorder, operands, targets):
            recorder.cut(reason)
        args, options = map_tensors(held_value, (tuple(args), options))
        if targets := [x for x in map(held_value, targets) if x.layout == torch.strided]:
            _before_write(recorder, targets)
            if function in functions.EXPOSING:
                recorder.exposure.note_handed_out(targets)
        with recorder.counting(reason):
            result = functions.call_in_pytorch(function, args, options)
    if torch.is_grad_enabled() and any(x.requires_grad and not x.is_leaf for x in tensors_within(result)):
        recorder.note_cause(reason)
    return result


def _before_write(recorder: "Recorder", targets: Sequence[Tensor]) -> None:
    if any(storage_of(tensor) in recorder.catalog.storages for tensor in targets):
        recorder.note_touched_model()
    recorder.listener.before_write(targets)
    READERS.spare(targets)
