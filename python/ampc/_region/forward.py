"""Records a forward pass for a loop that keeps its own loss and optimizer, and runs it in pieces."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ampc import _torch_private
from ampc._capture.sites import Sites
from ampc._lazy.arguments import tensors_within
from ampc._lazy.interception import THREAD
from ampc._lazy.listener import Listener
from ampc._lazy.loops import Loops
from ampc._lazy.piece import Gradients, Piece
from ampc._lazy.pieces import PieceRun, Pieces
from ampc._lazy.recorder import Recorder
from ampc._lazy.report import ShareReport
from ampc._lazy.tree import Tree
from ampc._model.inventory import Inventory
from ampc._native.runtime import Program
from ampc._region.probing import Round
from ampc._region.region import device_of
from ampc._region.watch import PROCESS, Call, RegionWatch
from ampc._settings import Settings

# A loop of more iterations is never unrolled, since its first call would take long to compile.
_LONGEST_UNROLLED = 32
_IS_PINNED = ContextVar("is_pinned", default=False)


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """Keeps this block's matrix ops in f32, whether the model's call began before the block or begins in it."""
    token = _IS_PINNED.set(True)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        _IS_PINNED.reset(token)


class _WatchedRun(PieceRun):
    """The pieces of one call, watched for overflows. Their gradients carry whatever scale the user's loss has."""

    heeds_checkpoints = True

    def __init__(self, pieces: Pieces, forward: "Forward") -> None:
        super().__init__(pieces, next(forward.watch.numbers))
        self._owner, self.has_gradients = forward, False
        self._rounds: dict[tuple[str, bool], Round] = {}

    def round_of(self, program: Program, has_gradients: bool) -> Round:
        # A loop may call the model's parts in turn, and their ops' names tell those apart.
        part = min(program.narrow_ops, default=""), has_gradients
        if part not in self._rounds:
            self._rounds[part] = self._owner.watch.next_round(*part)
        return self._rounds[part]

    def note_piece(self, piece: Piece, outputs: Sequence[Tensor]) -> None:
        self.has_gradients = self._owner.has_trained = True
        # The user may overwrite an input between this call and its backward pass, when no recorder is watching.
        piece.copy_unsaved_inputs()

    def backward(self, call: Call, kept: list[Any], gradients: Gradients, is_last: bool) -> Gradients:
        found = super().backward(call, kept, gradients, is_last)
        if self.pieces.is_watched:
            self._owner.watch.note_backward(call, gradients, found)
        return found


class _Survey:
    """What a recorder needs to know about a model. It is made again when the model changes."""

    def __init__(self, model: nn.Module) -> None:
        self.inventory = Inventory(model, (), gives_gradients=False)
        self.sites: dict[torch.device, Sites] = {}


class Forward:
    def __init__(self, model: nn.Module, settings: Settings, report: ShareReport, key: str = "") -> None:
        """`key` is the name under which a checkpoint stores this model's repairs."""
        self._model, self._settings, self._report = model, settings, report
        self.watch = RegionWatch(key, settings.repair)
        self._survey: _Survey | None = None
        # The recordings that no call is using. Each serves one call at a time, so concurrent or nested calls take
        # several.
        self._idle: defaultdict[torch.device, list[tuple[Tree, Pieces]]] = defaultdict(list)
        # Whether any call has run a compiled piece that has a backward pass.
        self.has_trained = False

    def _current_survey(self) -> _Survey:
        if self._survey is None or not self._survey.inventory.is_current():
            self._survey = _Survey(self._model)
        return self._survey

    def _take_recording(self, device: torch.device) -> tuple[Tree, Pieces]:
        try:
            return self._idle[device].pop()
        except IndexError:
            pieces = Pieces(self._settings, device, self.watch.policy, has_status=False)
            return Tree(Loops(True, _LONGEST_UNROLLED)), pieces

    def _recorder(self, survey: _Survey, batch: list[Tensor]) -> Recorder:
        inventory = survey.inventory
        device = (
            inventory.device
            if inventory.trained or inventory.others
            else device_of([*batch, *inventory.tensors.values()])
        )
        if device not in survey.sites:
            survey.sites[device] = Sites(inventory.model, self._settings.precision, device.type, Recorder.call.__code__)
        catalog = dataclasses.replace(inventory.catalog(survey.sites[device]), device=device)
        tree, pieces = self._take_recording(device)
        tree.begin_call()
        recorder = Recorder(tree, catalog, _WatchedRun(pieces, self), Listener(), self._report.wants_count())
        recorder.exposure.note_batch(batch)
        # `autocast(enabled=False)` around the call pins nothing, since many loops open it whenever their own AMP is
        # off.
        recorder.starts_pinned = _IS_PINNED.get() or (THREAD.recorder is not None and THREAD.recorder.is_opaque_pinned)
        # Saved-tensor hooks, such as a checkpoint's, mean that the user wants activations recomputed and not kept.
        recorder.pieces.recomputes = _torch_private.autograd.is_observed()
        return recorder

    def __call__(
        self, function: Callable[..., Any], args: Any, options: Mapping[str, Any], replica: nn.Module | None = None
    ) -> Any:
        """Records and runs `function`, which uses the model, or else `replica`: a copy of the model or of a part."""
        PROCESS.settle()
        survey = self._current_survey() if replica is None else _Survey(replica)
        recorder = self._recorder(survey, tensors_within((args, options)))
        run = recorder.pieces
        try:
            with _torch_private.autograd.without_saving_hooks():
                result = recorder.call(function, *args, **options)
                recorder.flush()
        except BaseException:
            recorder.tape.abandon()
            raise
        finally:
            self._idle[recorder.catalog.device].append((recorder.tree, run.pieces))
        assert isinstance(run, _WatchedRun)
        # A reentrant checkpoint's first pass has no gradients.
        self.has_trained |= bool(run.programs) and _torch_private.autograd.is_within_custom_function()
        if run.programs and not run.has_overflowed and not run.has_gradients:
            self.watch.policy.note_status(None)
        self._report.note(recorder, run.programs, recorder.cause)
        return result
