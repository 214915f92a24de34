"""The step that `compile_step` returns."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampc import _checkpoint, _optimizer, _tree
from ampc._capture.forward import Forward, capture
from ampc._capture.symbols import Symbols
from ampc._check import CheckReport, compare_with_eager
from ampc._errors import error_at_user_line
from ampc._explain.explanation import Explanation, shown
from ampc._explain.facts import Facts, read_spreads
from ampc._explain.profile import Profile
from ampc._history import History
from ampc._inventory import Inventory
from ampc._library import Role, Symptom, Verdict
from ampc._marks import ModuleWatch
from ampc._overflow import Overflow
from ampc._plans import Plan, Plans, Trace, shapes_of
from ampc._replica import Replica
from ampc._result import Outcome, StepResult
from ampc._runtime import Batch, Program, lower, target_of
from ampc._session import COUNTER, SCALE, SEED, Session
from ampc._settings import Settings
from ampc._signals import DeferredSignals
from ampc._source import module_text
from ampc._sums import Sums
from ampc._triage import Case, Remedies, Ruling, Triage, new_log

_PROFILED_RUNS = 5
_REMEDIES = Remedies(
    overflowed_gradient="skipped the update, and backed the loss scale off",
    otherwise="skipped the update, and left the loss scale alone",
)


@dataclass(frozen=True, eq=False)
class _Captured:
    forward: Forward
    outside: ModuleWatch
    # Its key holds the identities of these, which must not pass to other objects.
    modules: list[nn.Module]


@dataclass(frozen=True)
class _Call:
    plan: Plan[_Captured]
    structure: _tree.Structure
    tensors: list[Tensor]


class Step:
    """A compiled training step. `compile_step` makes one."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        settings: Settings,
        replica: Replica | None = None,
    ) -> None:
        self._loss_fn = loss_fn
        self._scheduler = scheduler
        self._settings = settings
        self._inventory = Inventory(model, optimizer)
        self._triage, self._history = Triage(new_log(), _REMEDIES, settings.repair), History()
        self._replica = replica
        self._initial_controls = _checkpoint.initial_controls()
        if replica is not None:
            self._initial_controls = replica.join(self._inventory, settings, self._initial_controls)
        self._start_session(self._inventory.device, self._initial_controls)
        # What tells the latest loaded state from another, which other ranks might have loaded.
        self._loaded: object = None
        # The inventory's fingerprint when the session was last prepared.
        self._fingerprint: list[Any] | None = None
        self._latest_call: _Call | None = None
        # The latest module's text, and the option that gives its sizes.
        self._latest: tuple[str, str] | None = None
        self._unread: Outcome | None = None
        self._unapplied: Outcome | None = None
        self._scheduler_is_due = False

    def _start_session(self, device: torch.device, controls: Mapping[str, Tensor]) -> None:
        self._level_options = self._settings.pipeline_options(target_of(device))
        self._session = Session(device, controls)
        if self._replica is not None:
            self._sums = Sums(self._replica.ranks, self._session.trainer)
        self._plans = Plans[_Captured](
            self._options, lambda captured: captured.outside.is_current(), self._session.unload
        )

    @property
    def _options(self) -> str:
        return self._lone_options + (self._replica.pipeline_options() if self._replica else "")

    @property
    def _lone_options(self) -> str:
        return self._level_options + self._triage.repairs.options()

    def __call__(self, *batch: Any) -> StepResult:
        """Runs the forward and backward passes on a batch, and updates the model if an update is due."""
        # After the verdict the device has only the update left to run, so all that can come before it does.
        marks = self._inventory.model_marks()
        tensors: list[Tensor] = []
        structure = _tree.flatten(batch, tensors)
        self._settle()
        plan = self._prepare(structure, tensors, marks)
        session, forward = self._session, plan.trace.captured.forward
        if (self._settings.opt_level, self._settings.dtype) == ("O3", torch.float16):
            session.require_weights_fit_f16(self._inventory)
        with DeferredSignals():
            loss, *extras = session.step(plan.program, self._inventory, forward.inputs(tensors), self._around)
            self._latest_call = _Call(plan, structure, tensors)
            self._unread = outcome = Outcome(session.trainer, forward.origins)
            if self._replica is not None and self._replica.shares_buffers:
                self._replica.ranks.copy_from_first(session.written_buffers(plan.program))
            if not session.trainer.is_asynchronous:
                self._settle()
        return StepResult(loss, forward.extras.rebuild(extras), outcome)

    def _around(self, program: Program, is_touched: bool) -> contextlib.AbstractContextManager[None]:
        if self._replica is None:
            return contextlib.nullcontext()
        progress = self._history.calls, self._loaded
        return self._sums.serving(self._replica.compare(program.sum_signature, progress, self._inventory, is_touched))

    def _settle(self) -> None:
        """Does all that the latest call has left to do."""
        self._read_verdict()
        self._handle_failure()
        self._advance_scheduler()

    def _prepare(
        self, structure: _tree.Structure, tensors: list[Tensor], marks: list[Any] | None = None
    ) -> Plan[_Captured]:
        """The plan for a batch, loaded and bound to the model as it is now."""
        self._follow_model(marks)
        key = self._key(structure, tensors)
        plan = self._plans.plan_for(key, tensors, lambda symbols: self._capture(structure, tensors, symbols))
        self._latest = plan.trace.source, plan.sizes
        self._session.trainer.follow_stream()
        if not self._session.is_prepared_for(plan.program):
            with torch.inference_mode(False):
                self._session.prepare(plan.program, self._inventory)
            self._fingerprint = self._inventory.fingerprint()
        return plan

    @property
    def overflows(self) -> list[Overflow]:
        """What has not been finite, where, and what was done about it: the latest 10,000 events, oldest first."""
        self._read_verdict()
        return list(self._triage.log)

    def explain(self, *, quiet: bool = False) -> Explanation:
        """Prints each type and its reason, the kernels and the memory, for the latest batch. It changes nothing.

        `save` on the result writes a page. With `quiet`, nothing is printed.
        """
        self._read_verdict()
        source, options = self._latest_module()
        dtype = str(self._settings.dtype).removeprefix("torch.")
        title = f"ampc: {type(self._inventory.model).__name__} at {self._settings.opt_level} in {dtype}"
        facts = Facts(title, overflows=self.overflows, marks=list(self._history.marks), calls=self._history.calls)
        facts.add_program(source, options)
        return shown(Explanation(facts, lambda: read_spreads(self._measure(), self._history.marks[-1].scale)), quiet)

    def profile(self, *batch: Any, quiet: bool = False) -> Profile:
        """Prints each kernel's time, bytes and FLOPs by source line, for `batch` or else the latest call's.

        Times are medians of five runs of the call that is due. It changes nothing. With `quiet`, nothing is printed.
        """
        self._settle()
        structure, tensors = self._given_or_latest(batch, "profile needs a batch: call the step first, or pass one")
        plan = self._prepare(structure, tensors)
        inputs = plan.trace.captured.forward.inputs(tensors)
        with DeferredSignals():
            runs = [
                self._session.rehearse(plan.program, self._inventory, inputs, self._around)
                for _ in range(_PROFILED_RUNS)
            ]
        return shown(Profile(runs), quiet)

    def _given_or_latest(self, batch: tuple[Any, ...], complaint: str) -> tuple[_tree.Structure, list[Tensor]]:
        if batch:
            tensors: list[Tensor] = []
            return _tree.flatten(batch, tensors), tensors
        if self._latest_call is None:
            raise error_at_user_line(complaint)
        return self._latest_call.structure, self._latest_call.tensors

    def _measure(self, every_op: bool = False) -> Any:
        """Replays the latest batch in fp32, with today's weights."""
        self._read_verdict()
        call = self._latest_call
        if call is None:
            raise error_at_user_line("the step has not been called yet")
        plan, trainer = self._prepare(call.structure, call.tensors), self._session.trainer
        batch = Batch(plan.program, trainer.device, plan.trace.captured.forward.inputs(call.tensors))
        return trainer.measure(plan.program, batch, every_op)

    def _latest_module(self) -> tuple[str, str]:
        if self._latest is None:
            raise error_at_user_line("there is no IR yet: call the step, or its check(), with a batch first")
        source, sizes = self._latest
        return source, self._options + sizes

    def state_dict(self) -> dict[str, Any]:
        """The scaler, the random counter, the repairs and any unfinished accumulation. Save it with the model."""
        self._read_verdict()
        self._session.stage_host_writes(self._inventory)
        # The scheduler is left as it is, so that it may be saved before this or after.
        controls = self._session.read_controls()
        return _checkpoint.save(controls, self._settings, self._scheduler_is_due, self._triage.repairs)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned. If it raises an error, nothing has changed."""
        self._read_verdict()
        self._follow_model()
        controls, self._scheduler_is_due, self._triage.repairs = _checkpoint.load(
            state, self._settings, self._inventory, self._initial_controls
        )
        self._unapplied = None
        scalars = {name: value.item() for name, value in sorted(controls.items()) if name.startswith("amp:")}
        self._loaded = scalars, self._triage.repairs.options()
        self._session.write_controls(controls, self._settings.initial_scale)
        self._history = History(int(controls[COUNTER]))
        self._latest_call = None
        self._plans.set_options(self._options)

    def export(self, folder: str | os.PathLike[str], *batch: Any) -> None:
        """Writes `model.mlir` and `state.safetensors`, for `amp-run` and C hosts. The scheduler is not in them.

        The step is exported for the shapes of `batch`, or else of the latest call's.
        """
        self._read_verdict()
        self._advance_scheduler()
        complaint = "export needs a batch: call the step first, or pass one after the folder"
        structure, tensors = self._given_or_latest(batch, complaint)
        plan = self._prepare(structure, tensors)
        forward, place = plan.trace.captured.forward, Path(folder)
        outside = zip(plan.program.slots[Role.INPUT][len(forward.positions) :], forward.captured, strict=True)
        text, partial = self.ir("input"), place / "model.mlir.partial"
        place.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        self._session.save(plan.program, self._inventory, place / "state.safetensors", dict(outside))
        partial.replace(place / "model.mlir")

    def refresh(self) -> None:
        """Says that a parameter was changed through `.data`, which the step cannot notice."""
        self._session.refresh()

    def ir(self, stage: str = "input") -> str:
        """The MLIR for the latest batch: as imported, or after a pass such as "amp-fuse"."""
        source, options = self._latest_module()
        if stage == "input":
            return lower(source, f"{options} stop-after=amp-specialize") if " sizes=" in options else source
        if not re.fullmatch(r"[\w-]+", stage):
            raise error_at_user_line(f"the stage must be 'input' or the name of a pass, not {stage!r}")
        return lower(source, f"{options} stop-after={stage}")

    def check(self, *batch: Any) -> CheckReport:
        """Compares the loss, the gradients and the buffers with those of eager fp32. It changes nothing."""
        self._read_verdict()
        self._follow_model()
        tensors: list[Tensor] = []
        structure = _tree.flatten(batch, tensors)
        shapes = shapes_of(tensors)
        trace = self._plans.find(self._key(structure, tensors), shapes)
        forward = self._capture(structure, tensors, Symbols(shapes))[0].forward
        is_outdated = trace is not None and self._is_outdated(trace, forward, structure, tensors)
        found = {name: self._session.read_control(name) for name in (SEED, COUNTER, SCALE)}
        controls = {name: value for name, value in found.items() if value is not None}
        stale = self._staleness(is_outdated)
        with self._session.ignoring_writes(self._inventory):
            return compare_with_eager(
                self._loss_fn,
                self._inventory,
                self._settings,
                self._lone_options,
                forward,
                controls,
                structure,
                tensors,
                stale,
            )

    def _is_outdated(
        self, trace: Trace[_Captured], fresh: Forward, structure: _tree.Structure, tensors: list[Tensor]
    ) -> bool:
        """Whether the loss function, traced as it was then, now gives other IR. `fresh` has no open sizes."""
        if trace.conditions.names:
            latest, symbols = self._latest, Symbols(trace.conditions.example, trace.conditions.names)
            fresh = self._capture(structure, tensors, symbols)[0].forward
            self._latest = latest
        return not trace.captured.forward.computes_the_same_as(fresh)

    def _staleness(self, is_outdated: bool) -> list[str]:
        """How a call would differ from a new step, which is what `check` runs."""
        reasons = []
        if is_outdated:
            reasons.append(
                "The loss function no longer does what the step captured, as when a Python value that it reads has "
                "changed. Pass that value in the batch, or make a new step and load this one's state_dict()."
            )
        if names := self._session.stale_copies(self._inventory):
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            reasons.append(
                f"The step's 16-bit copy of {names[0]}{others} is out of date. "
                "Call step.refresh() after changing a parameter through .data or NumPy."
            )
        return reasons

    def _read_verdict(self) -> None:
        outcome = self._unread
        if outcome is None:
            return
        verdict = outcome.verdict()
        self._scheduler_is_due = bool(verdict.applied) and self._scheduler is not None
        self._unread = None
        self._history.note(verdict)
        if verdict.applied:
            self._triage.note_success()
            return
        self._unapplied = outcome
        # Ranks raise and diagnose together, and so only within a call, which is the one thing that all are sure to do.
        if self._replica is None:
            self._handle_failure()

    def _handle_failure(self) -> None:
        outcome, self._unapplied = self._unapplied, None
        if outcome is None:
            return
        if outcome.fault is not None:
            raise outcome.fault
        if ruling := self._examine(outcome.verdict()):
            self._triage.report(ruling)
        self._history.warn_if_stalled(next(reversed(self._triage.log), None))

    def _examine(self, verdict: Verdict) -> Ruling | None:
        """Diagnoses the latest call if it was not finite, and mends what can be mended."""
        call, trainer = self._latest_call, self._session.trainer
        symptom = trainer.symptom()
        if call is None or symptom is Symptom.HEALTHY:
            return None
        in_gradient = symptom is Symptom.GRADIENT_NOT_FINITE
        case = Case(
            step=self._history.calls - 1,
            in_gradient=in_gradient,
            inputs=trainer.batch,
            input_names=call.plan.trace.captured.forward.input_names(call.structure),
            diagnose=functools.partial(trainer.diagnose, call.plan.program),
            results=[torch.tensor(verdict.loss, device="cpu")],
            is_at_floor=in_gradient and self._settings.is_at_floor(verdict.scale),
        )
        if self._replica is not None:
            case = replace(case, gather=functools.partial(self._replica.ranks.gather, device=trainer.device))
        ruling = self._triage.examine(case)
        if in_gradient and ruling.excuses_scale:
            trainer.excuse_scale()
        self._plans.set_options(self._options)
        return ruling

    def _advance_scheduler(self) -> None:
        is_due, self._scheduler_is_due = self._scheduler_is_due, False
        if is_due and self._scheduler is not None:
            _optimizer.advance(self._scheduler)

    def _follow_model(self, marks: list[Any] | None = None) -> None:
        """Takes stock again if the user has changed the model or the optimizer."""
        if self._inventory.fingerprint(marks) == self._fingerprint:
            return
        self._fingerprint = None
        self._session.note_model_change()
        inventory = Inventory(self._inventory.model, self._inventory.optimizer)
        if not self._session.fits(inventory):
            self._start_session(inventory.device, _checkpoint.carry_over(self._session.read_controls(), inventory))
        self._inventory = inventory

    def _capture(self, structure: _tree.Structure, tensors: list[Tensor], symbols: Symbols) -> tuple[_Captured, str]:
        inventory = self._inventory
        ranks = self._replica.ranks if self._replica else None
        forward = capture(self._loss_fn, inventory, self._settings.precision, structure, tensors, symbols, ranks)
        source = module_text(forward.lines, inventory.optimizer, self._settings)
        # So that `ir` can show what the compiler refuses.
        self._latest = source, symbols.conditions().option(shapes_of(tensors))
        return _Captured(forward, ModuleWatch(forward.outside_modules), inventory.modules), source

    def _key(self, structure: _tree.Structure, tensors: list[Tensor]) -> tuple[Any, ...]:
        types = [(tensor.dim(), tensor.dtype, tensor.device, tensor.layout, tensor.is_leaf) for tensor in tensors]
        return types, structure, self._inventory.state_names(tensors), self._inventory.signature
