"""Runs ampc's CUDA back end on CPU tensors, against test/Simulator. See docs/simulator.md."""

import contextlib
import ctypes
import functools
import math
import os
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_long, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from ampc._native import device as _backend
from ampc._native import library as _library
from ampc._native import runtime
from ampc._region import executor
from ampc._region.watch import PROCESS

BUILT = Path(__file__).parents[2] / "build" / "test" / "simulator"

_EDIT = ctypes.CFUNCTYPE(c_void_p, c_char_p)
_BINDINGS = {
    "simVariable": (POINTER(c_int64), c_char_p),
    "simLastMessage": (c_char_p,),
    "simReset": (None,),
    "simEditPtx": (None, _EDIT),
    "simLend": (c_void_p, c_void_p, c_size_t, c_int),
    "simReclaim": (None, c_void_p),
    "simClobber": (None, c_void_p),
    "simNoteWrite": (None, c_void_p, c_size_t),
    "simAllow": (None, c_void_p, c_int64, c_size_t, c_size_t),
    "simIsUnwritten": (c_bool, c_void_p),
    "simFinish": (c_int,),
}
# Not the first, so that code which assumes device 0 fails.
_DEVICE = 1


class FaultError(AssertionError):
    """Queued work broke one of the simulator's rules."""


class Namespace:
    """Libraries that see only one another, so that PyTorch keeps NVIDIA's and ampc finds the stand-ins."""

    def __init__(self):
        self._libc = ctypes.CDLL(None)
        self._libc.dlmopen.restype, self._libc.dlerror.restype = c_void_p, c_char_p
        self._id = c_long(-1)  # LM_ID_NEWLM
        # This gives its libc an environment of its own. The host's is freed when Python adds a variable.
        self.libc = self.load("libc.so.6")
        self.libc.setenv(b"AMPC_SIMULATED", b"1", 1)

    def load(self, path):
        handle = self._libc.dlmopen(self._id, os.fsencode(path), os.RTLD_NOW)
        if not handle:
            raise OSError(os.fsdecode(self._libc.dlerror()))
        self._libc.dlinfo(c_void_p(handle), 1, ctypes.byref(self._id))  # RTLD_DI_LMID
        return _load_by_handle(path, handle=handle)


_load_by_handle = ctypes.CDLL


class Card:
    """The simulated card. `card["name"]` is a setting or a counter."""

    def __init__(self, folder):
        namespace = Namespace()
        self.libc = namespace.libc
        self.driver = namespace.load(folder / "libcuda.so.1")
        for name, (result, *arguments) in _BINDINGS.items():
            function = getattr(self.driver, name)
            function.restype, function.argtypes = result, arguments
        for path in folder.glob("lib*.so.*"):
            namespace.load(path)
        with mock.patch("ctypes.CDLL", namespace.load):
            self.library = Library(self, _library.library.__wrapped__())

    def __getitem__(self, name):
        return self.driver.simVariable(name.encode())[0]

    def __setitem__(self, name, value):
        self.driver.simVariable(name.encode())[0] = value

    def reset(self):
        self.driver.simReset()

    def edit_ptx(self, edit):
        """Later modules are loaded from `edit(text)`."""

        def apply(text):
            self._edited = ctypes.create_string_buffer(edit(text.decode()).encode())
            return ctypes.addressof(self._edited)

        self._edit = _EDIT(apply)
        self.driver.simEditPtx(self._edit)

    def finish(self):
        """Runs the queued work, as the stream would before PyTorch's next kernel."""
        if self.driver.simFinish():
            raise FaultError(self.driver.simLastMessage().decode())

    def backend_of(self, device, real=_backend.backend_of):
        if device.type != "cpu":
            return real(device)
        target = _backend.target_for(self["capability"])
        return _backend.Backend(f"cuda:{_DEVICE}", target, 16, lambda: 0, self.library.allocate)


class Loan:
    """Host memory that counts as the card's, with exact bounds, while this object lives."""

    def __init__(self, card, address, size):
        self._driver, self.size = card.driver, size
        self._region = card.driver.simLend(address, size, _DEVICE)
        self.end = weakref.finalize(self, card.driver.simReclaim, self._region)

    def clobber(self):
        self._driver.simClobber(self._region)

    def confine(self, launch, buffers):
        """The launch with that number may touch only these (offset, size) parts."""
        for offset, size in [(0, 0), *buffers]:
            self._driver.simAllow(self._region, launch, offset, size)

    def is_unwritten(self):
        return self._driver.simIsUnwritten(self._region)


class Library:
    """libampc's C API, which lends the card each tensor that passes through it."""

    def __init__(self, card, library):
        self._card, self._library = card, library
        # By trainer: the loans of its bound tensors, and those of its arena and workspace.
        self._bound, self._scratch = {}, {}
        self._allocated = weakref.WeakSet()
        self.latest_scratch = ()

    def __getattr__(self, name):
        # The namespace's own C library has not set up the character tables of Python's threads.
        self._library.uselocale(c_void_p(-1))  # LC_GLOBAL_LOCALE
        return getattr(self._library, name)

    def _lend(self, tensor):
        size = math.prod(tensor.shape[: tensor.rank]) * _library.DTYPES[tensor.type].itemsize
        return Loan(self._card, tensor.data, size)

    def allocate(self, size):
        if size > self._card["largestAllocation"]:
            raise torch.OutOfMemoryError
        memory = torch.empty(size + 256, dtype=torch.uint8, device="cpu")
        tensor = memory[-memory.data_ptr() % 256 :][:size]
        tensor.loan = Loan(self._card, tensor.data_ptr(), size)
        tensor.loan.clobber()
        self._allocated.add(tensor.loan)
        return tensor

    def ampc_trainer_bind(self, trainer, name, tensor):
        loan = self._lend(tensor)
        self._library.ampc_trainer_bind(trainer, name, tensor)
        self._bound.setdefault(trainer.value, {})[name] = loan

    def bind(self, trainer, name, tensor, real=runtime.Trainer.bind):
        """A loan ends when its memory is freed. It would otherwise take the accesses meant for the next owner."""
        real(trainer, name, tensor)
        if loan := self._bound.get(trainer.handle.value, {}).get(name.encode()):
            weakref.finalize(tensor.untyped_storage(), loan.end)

    def ampc_trainer_load(self, trainer, program):
        self._allocated.clear()
        self.__getattr__("ampc_trainer_load")(trainer, program)
        self._card.finish()
        # State and constants are filled by now. The rest must carry nothing from one step to the next.
        self.latest_scratch = self._scratch.setdefault(trainer.value, weakref.WeakSet())
        self.latest_scratch.update(loan for loan in self._allocated if loan.is_unwritten())

    def _after_queued_work(self, callback):
        def start_later(context, request):
            self._card.finish()
            start(context, request)

        start = type(callback)(ctypes.cast(callback, c_void_p).value)
        return type(callback)(start_later)

    def ampc_trainer_set_ranks(self, trainer, sums):
        sums.on_card = _library.CRanks(None, self._after_queued_work(sums.start_sum), sums.finish_sum)
        self._library.ampc_trainer_set_ranks(trainer, sums.on_card)

    def ampc_trainer_set_exchanges(self, trainer, exchanges):
        def finish_and_note(context, request):
            finish(context, request)
            for shard in request[0].shards[: request[0].shard_count]:
                size = shard.count * _library.DTYPES[shard.type].itemsize
                received = (shard.whole, size * dist.get_world_size()) if request[0].gathers else (shard.part, size)
                self._card.driver.simNoteWrite(*received)

        finish = _library.EXCHANGE_PHASE(ctypes.cast(exchanges.finish, c_void_p).value)
        start = self._after_queued_work(exchanges.start)
        exchanges.on_card = _library.CExchanges(None, start, _library.EXCHANGE_PHASE(finish_and_note))
        self._library.ampc_trainer_set_exchanges(trainer, exchanges.on_card)

    def ampc_trainer_write(self, *arguments):
        self._library.ampc_trainer_write(*arguments)
        self._card.finish()

    def _step(self, function, trainer, program, inputs, input_count, outputs, *rest):
        loans = [self._lend(tensor) for tensor in (*inputs, *outputs)]
        for loan in (*loans[input_count:], *self._scratch[trainer.value]):
            loan.clobber()
        try:
            function(trainer, program, inputs, input_count, outputs, *rest)
        finally:
            self._card.finish()

    def ampc_trainer_step(self, *arguments):
        self._step(self._library.ampc_trainer_step, *arguments)

    def ampc_trainer_profile(self, *arguments):
        self._step(self._library.ampc_trainer_profile, *arguments)

    def _stages(self, trainer, program, output_gradients=()):
        stages, used = _library.BackwardStages(), [bool(tensor.data) for tensor in output_gradients]
        flags = (ctypes.c_int32 * len(used))(*used) if used else None
        self._library.ampc_trainer_plan_stages(trainer, program, flags, len(used), stages)
        return stages

    def _pass(self, call, stages, parts, read, written, clobbered):
        """`parts` has the address of each part of the saved memory that is still there, by its number."""
        loans = [self._lend(tensor) for tensor in written if tensor.data]
        for loan in (*loans, *clobbered):
            loan.clobber()
        loans += [self._lend(tensor) for tensor in read if tensor.data]
        loans += [Loan(self._card, part, stages.part_bytes[index]) for index, part in parts if part]
        try:
            call()
        finally:
            self._card.finish()

    def ampc_trainer_forward_in_parts(self, *arguments):
        trainer, program, inputs, _, outputs, _, parts, _ = arguments
        call = functools.partial(self._library.ampc_trainer_forward_in_parts, *arguments)
        self._pass(
            call, self._stages(trainer, program), enumerate(parts), inputs, outputs, self._scratch[trainer.value]
        )

    def ampc_trainer_backward_stage(self, *arguments):
        trainer, program, inputs, found, _, given, _, parts, _, stage = arguments
        call = functools.partial(self._library.ampc_trainer_backward_stage, *arguments)
        stages = self._stages(trainer, program, given)
        earlier = [x for index, x in enumerate(found) if stages.stage_of_gradient[index] < stage]
        begun = [x for index, x in enumerate(found) if stages.stage_of_gradient[index] == stage]
        scratch = () if stage else self._scratch[trainer.value]
        self._pass(call, stages, [*enumerate(parts)][stage:], [*inputs, *given, *earlier], begun, scratch)

    def _replay(self, name, batch, outputs, *arguments):
        given = batch.inputs[: batch.input_count] + batch.output_gradients[: batch.output_count] if batch else []
        loans = [self._lend(tensor) for tensor in (*given, *outputs) if tensor.data]
        try:
            self.__getattr__(name)(*arguments)
        finally:
            self._card.finish()
            loans.clear()

    def ampc_trainer_handle_overflow(self, *arguments):
        *_, context, _ = arguments
        batch, outputs = context.batch and context.batch.contents, context.outputs[: context.output_count]
        self._replay("ampc_trainer_handle_overflow", batch, outputs, *arguments)

    def _clobber_scratch(self, trainer):
        """A probe may free the arena. A variable that held its loan meanwhile would shadow the memory's next owner."""
        for loan in self._scratch[trainer.value]:
            loan.clobber()

    def ampc_trainer_probe(self, trainer, program, policy, context, report):
        self._clobber_scratch(trainer)
        self._replay("ampc_trainer_probe", context.batch.contents, (), trainer, program, policy, context, report)

    def ampc_trainer_measure(self, trainer, program, batch, *rest):
        self._replay("ampc_trainer_measure", batch, (), trainer, program, batch, *rest)

    def ampc_trainer_destroy(self, trainer):
        self._library.ampc_trainer_destroy(trainer)
        self._bound.pop(trainer.value, None)
        self._scratch.pop(trainer.value, None)


_card_in = functools.cache(Card)


@contextlib.contextmanager
def simulated_card(folder=BUILT):
    """Within it, a model on the CPU is compiled for a simulated card and trained there."""
    card = _card_in(Path(folder).resolve())
    card.reset()
    with (
        mock.patch.object(_backend, "backend_of", card.backend_of),
        mock.patch.object(_library, "library", return_value=card.library),
        mock.patch.object(runtime, "library", return_value=card.library),
        mock.patch.object(runtime.Trainer, "bind", lambda *arguments: card.library.bind(*arguments)),
        mock.patch.object(executor, "library", return_value=card.library),
        mock.patch.object(executor, "_shared", functools.cache(executor._Shared)),
    ):
        try:
            yield card
        finally:
            # Their trainers belong to the card's copy of the library.
            PROCESS.unsettled.clear()
