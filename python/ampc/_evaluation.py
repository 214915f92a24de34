"""`compile_forward`."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ampc import _tree
from ampc._capture.sites import Sites, pinned_modules
from ampc._errors import error_at_user_line
from ampc._inventory import Inventory
from ampc._lazy.loops import Loops
from ampc._lazy.pieces import PieceRun, Pieces
from ampc._lazy.recorder import Listener, Recorder
from ampc._lazy.report import ShareReport
from ampc._lazy.tree import Tree
from ampc._region import device_of
from ampc._region_watch import RegionWatch
from ampc._settings import Settings


class _Forward:
    def __init__(self, model: nn.Module, function: Callable[..., Any], settings: Settings) -> None:
        self._model, self._function, self._settings = model, function, settings
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._triage, self._report = RegionWatch("", settings.repair).triage, ShareReport("the forward pass")
        self._inventory: Inventory | None = None
        self._sites: dict[torch.device, Sites] = {}
        self._recordings: dict[torch.device, tuple[Tree, Pieces]] = {}

    def _recorder(self, batch: list[Tensor]) -> Recorder:
        if self._inventory is None or not self._inventory.is_current():
            self._inventory, self._sites = Inventory(self._model, None, gives_gradients=False), {}
        inventory = self._inventory
        device = inventory.device if inventory.tensors else device_of(batch)
        if device not in self._sites:
            self._sites[device] = Sites(self._model, self._settings.precision, device.type, Recorder.call.__code__)
        if device not in self._recordings:
            self._recordings[device] = (
                Tree(Loops(rolls=True)),
                Pieces(self._settings, device, self._triage, has_verdict=False),
            )
        tree, pieces = self._recordings[device]
        tree.begin_call()
        catalog = dataclasses.replace(inventory.catalog(self._sites[device]), device=device)
        run = PieceRun(pieces, next(self._numbers))
        recorder = Recorder(tree, catalog, run, Listener(), self._report.wants_count())
        recorder.exposure.note_batch(batch)
        return recorder

    def __call__(self, *batch: Any, **keywords: Any) -> Any:
        tensors: list[Tensor] = []
        _tree.flatten((batch, keywords), tensors)
        with self._lock, torch.no_grad():
            recorder = self._recorder(tensors)
            try:
                result = recorder.call(self._function, *batch, **keywords)
                recorder.flush()
            except BaseException:
                recorder.tape.abandon()
                raise
            if not recorder.pieces.has_overflowed:
                self._triage.note_success()
            self._report.note(recorder, recorder.pieces.programs, recorder.cause)
        return result


def compile_forward(
    model: nn.Module,
    function: Callable[..., Any] | None = None,
    *,
    opt_level: str = "O2",
    dtype: torch.dtype = torch.bfloat16,
    precision: Mapping[str, torch.dtype] | None = None,
    repair: bool = True,
) -> Callable[..., Any]:
    """Compiles a model's forward pass in mixed precision, with no gradients, for evaluation.

    The result is called as the model is. Its Python runs in every call, and reads the model's own tensors.

    Args:
        model: A module with float32 parameters.
        function: Called as `function(model, *batch, **keywords)` in place of the model, say to add a metric.
        opt_level: As for `compile_step`. So are `dtype`, `precision` and `repair`.
    """
    if not isinstance(model, nn.Module) or not (function is None or callable(function)):
        raise error_at_user_line("compile_forward takes a torch.nn.Module, and then perhaps a function of it")
    settings = Settings(opt_level, dtype, None, None, 1, precision or {}, repair)
    pinned_modules(model, settings.precision)
    return _Forward(model, model if function is None else functools.partial(function, model), settings)
