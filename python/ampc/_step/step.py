"""The step that `compile_step` returns."""

import dataclasses
import functools
import os
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from ampc._capture.cache import shapes_of
from ampc._check import CheckReport, compare_with_eager
from ampc._errors import BudgetError, Error, error_at_user_line
from ampc._explain.explanation import Explanation, shown
from ampc._explain.facts import Facts, read_histograms
from ampc._explain.profile import Profile
from ampc._native.runtime import Batch, lower
from ampc._native.signals import DeferredSignals
from ampc._overflows.overflow import Overflow
from ampc._settings import require
from ampc._step import checkpoint
from ampc._step.batch_sizes import BatchSizes
from ampc._step.checkpoint import Checkpoint
from ampc._step.controls import COUNTER
from ampc._step.export import export
from ampc._step.loop import Loop
from ampc._step.piecewise_call import run_in_pieces
from ampc._step.repeats import Repeats
from ampc._step.result import StepResult
from ampc._step.whole import Planned, kept_bases, obstacle
from ampc._step.whole_call import run_whole
from ampc._torch_private.distributed import is_dtensor

_PROFILED_RUNS = 5
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _one_at_a_time(method: Callable[Concatenate["Step", _P], _R]) -> Callable[Concatenate["Step", _P], _R]:
    """Threads take turns. The caller's `no_grad` or `inference_mode` does not reach the step."""

    @functools.wraps(method)
    def serve(step: "Step", /, *args: _P.args, **options: _P.kwargs) -> _R:
        with step._lock:
            if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
                return method(step, *args, **options)
            with torch.inference_mode(False), torch.enable_grad():
                return method(step, *args, **options)

    return serve


class Step:
    """A compiled training step. `compile_step` makes one."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._lock, self._repeats = loop, threading.RLock(), Repeats()
        self._given_settings = loop.settings
        self._rule: dict[str, Any] = {}
        self._batch_sizes = BatchSizes()

    @_one_at_a_time
    def __call__(self, *batch: Any) -> StepResult:
        """Runs the forward and backward passes on a batch, and updates the model if an update is due."""
        loop = self._loop
        loop.resume()
        loop.model.zero_grad()
        try:
            return self._repeats.run(loop, batch) or self._record_and_run(batch)
        except BudgetError:
            if not loop.peers.has_compared:
                loop.peers.refuse_for_budget()
            raise
        finally:
            loop.model.note_untouched()

    def _record_and_run(self, batch: tuple[Any, ...]) -> StepResult:
        loop = self._loop
        loop.peers.has_compared = False
        with loop.new_call() as call, loop.peers.norms():
            with self._repeats.watching(loop, call, batch):
                loop.record(call, batch)
            cause = obstacle(call)
            if loop.settings.fullgraph or loop.peers.has_compared:
                cause = cause or call.recorder.cause
            result = cause or run_whole(loop, call)
            first = call.recorder.cause_of_flops or call.recorder.cause
            loop.latest_cause = str(first or (result if isinstance(result, Error) else ""))
            if isinstance(result, Error):
                return run_in_pieces(loop, call, result)
            self._repeats.note(loop, call)
            self._batch_sizes.note(batch)
            return result

    @_one_at_a_time
    def flush(self) -> StepResult | None:
        """Applies an unfinished accumulation window, with the mean of its gradients. Returns None if it is empty."""
        loop = self._loop
        loop.resume()
        if not loop.model.window.position:
            return None
        loss = loop.latest_loss
        loss = torch.full((), torch.nan, device=loop.model.inventory.device) if loss is None else loss
        with DeferredSignals():
            pending = loop.update_from_sums(loss)
            loop.statuses.expect(pending, is_call=False)
            loop.model.note_untouched()
            loop.statuses.settle()
        return StepResult(loss, None, pending)

    @property
    @_one_at_a_time
    def overflows(self) -> list[Overflow]:
        """What has failed, where, and what was done about it: the latest 10,000 events, oldest first."""
        self._loop.statuses.read()
        return list(self._loop.statuses.policy.log)

    @_one_at_a_time
    def explain(self, *, quiet: bool = False, full: bool = False) -> Explanation:
        """Prints a summary, the types, the kernels and the memory, for the latest batch. It changes nothing.

        That takes two screens at most. `full` prints every layer and kernel, and `quiet` nothing. `save` on the
        result writes a page.
        """
        loop, overflows = self._loop, self.overflows
        history, dtype = loop.statuses.history, str(loop.settings.dtype).removeprefix("torch.")
        title = f"ampc: {type(loop.model.inventory.model).__name__} at {loop.settings.opt_level} in {dtype}"
        facts = Facts(title, overflows=overflows, marks=list(history.marks), calls=history.calls)
        facts.compiled_share, facts.cause = loop.report.compiled_share, loop.latest_cause
        facts.has_update = not isinstance(loop.latest, list)
        facts.add_programs((source, options) for source, options, _ in self._latest_modules())
        return shown(Explanation(facts, lambda: read_histograms(self._measure(), history.marks[-1].scale), full), quiet)

    def _refuse_fsdp(self, what: str) -> None:
        if self._loop.fsdp:
            raise error_at_user_line(f"{what} needs all of the model's weights at once, but FSDP has sharded them")

    def _given_or_latest(self, batch: tuple[Any, ...], complaint: str) -> tuple[Any, ...]:
        if batch:
            return batch
        if self._loop.latest_batch is None:
            raise error_at_user_line(complaint)
        return self._loop.latest_batch

    def _planned(self, batch: tuple[Any, ...], complaint: str) -> Planned:
        """The whole program for that batch or else the latest, loaded and bound to the model as it is now."""
        self._refuse_fsdp("measuring a step")
        loop = self._loop
        loop.follow()
        loop.whole.plans.set_options(loop.options)
        latest = None if batch else loop.latest
        inventory = loop.model.inventory
        if isinstance(latest, Planned) and loop.whole.is_current(latest, inventory):
            plan = loop.whole.plans.plan_of(latest.plan.trace, shapes_of(latest.loose))
            planned: Planned | Error = dataclasses.replace(latest, plan=plan)
        else:
            batch, call = self._given_or_latest(batch, complaint), loop.new_call()
            with call.changing_nothing(), loop.peers.norms():
                call.record(loop.loss_fn, batch)
                planned = obstacle(call) or loop.plan(call, kept_bases(call))[0]
        if isinstance(planned, Error):
            raise Error(f"{planned}. So the step runs in pieces, and there is no one program to measure")
        loop.model.session.prepare(planned.plan.program, loop.model.inventory, planned.rules)
        return planned

    @_one_at_a_time
    def profile(self, *batch: Any, quiet: bool = False) -> Profile:
        """Prints each kernel's time, bytes and FLOPs by source line, for `batch` or else the latest call's.

        Times are medians of five runs of the call that is due. It changes nothing. With `quiet`, nothing is printed.
        """
        loop = self._loop
        loop.statuses.settle()
        planned = self._planned(batch, "profile needs a batch: call the step first, or pass one")
        program, model = planned.plan.program, loop.model
        around = functools.partial(loop.peers.around, program)
        with DeferredSignals():
            runs = [
                model.session.rehearse(program, model.inventory, planned.inputs, around) for _ in range(_PROFILED_RUNS)
            ]
        return shown(Profile(runs), quiet)

    @_one_at_a_time
    def _measure(self, every_op: bool = False) -> Any:
        """Replays the latest batch in fp32, with today's weights."""
        self._loop.statuses.read()
        planned = self._planned((), "the step has not been called yet")
        program, session = planned.plan.program, self._loop.model.session
        session.fill_shadows(program)
        return session.trainer.measure(program, Batch(program, session.trainer.device, planned.inputs), every_op)

    def _latest_modules(self) -> list[tuple[str, str, bool]]:
        """The text and the options of each, and whether it has symbolic sizes."""
        loop = self._loop
        if isinstance(loop.latest, list):
            return [(program.source, program.options, program.is_symbolic) for program in loop.latest]
        if loop.whole.latest is None:
            raise error_at_user_line("there is no IR yet: call the step, or its check(), with a batch first")
        source, sizes = loop.whole.latest
        if isinstance(loop.latest, Planned) and loop.latest.plan.program.options == loop.options + sizes:
            return [(source, loop.session.trainer.options_of(loop.latest.plan.program), bool(sizes))]
        return [(source, loop.options + sizes, bool(sizes))]

    @_one_at_a_time
    def state_dict(self) -> dict[str, Any]:
        """The scaler, the random counter, the repairs, master weights and any unfinished accumulation."""
        statuses, model = self._loop.statuses, self._loop.model
        statuses.read()
        model.window.backups.drop_overwritten(model.inventory.buffers)
        sums = {name: model.session.sums[name] for name in model.window.trained}
        replica = self._loop.replica
        if replica and any(map(is_dtensor, sums.values())):
            self._loop.peers.meet_to_gather()
            sums = {name: replica.ranks.whole(total).cpu() for name, total in sorted(sums.items())}
        # The scheduler is left as it is, so that it may be saved before this or after.
        parts = model.window, sums, statuses.scheduler_is_due, statuses.policy.repairs, self._rule
        others = self._loop.tree.autograd, statuses.policy.schedule.probed, model.session.masters
        saved = Checkpoint(model.session.controls.read_all(), *parts, *others)
        if not self._loop.settings.shard and not self._loop.fsdp:
            return checkpoint.save(saved, self._loop.settings)
        saved.masters = model.all_masters()
        return checkpoint.save_sharded(saved, self._loop.settings)

    @_one_at_a_time
    def gather(self, rank: int | None = None) -> None:
        """With `shard=True`, makes the optimizers' state and the step's whole, on that rank or else on all.

        Every rank must call it. The next call of the step splits them again.
        """
        loop, session = self._loop, self._loop.model.session
        if shards := session.shards:
            require(rank is None or rank in range(shards.ranks.size), "rank", "None or a rank of the group", rank)
            loop.resume()
            loop.peers.meet_to_gather()
            loop.session.masters = loop.model.all_masters()
            keeps = rank in (None, shards.ranks.rank)
            shards.gather_state(loop.model.inventory, keeps, loop.session.masters, loop.session.sums)
            loop.session.forget_bindings()

    @_one_at_a_time
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned. If it raises an error, nothing has changed."""
        loop = self._loop
        loop.statuses.read()
        loop.follow()
        loaded = checkpoint.load(state, self._given_settings, loop.model.inventory, loop.initial_controls)
        loaded.sums, loaded.masters = map(loop.model.distributed, (loaded.sums, loaded.masters))
        loop.settings, self._rule = checkpoint.with_rule(self._given_settings, loaded.rule), loaded.rule
        loop.tree.autograd = loaded.autograd
        session = loop.model.session
        session.controls.write_all(loaded.controls)
        session.forget_bindings()
        session.sums, session.masters, loop.model.window = loaded.sums, loaded.masters, loaded.window
        loop.statuses.restart(int(loaded.controls[COUNTER]), loaded.scheduler_is_due, loaded.repairs, loaded.probed)
        loop.statuses.loaded = (
            {name: x.item() for name, x in sorted(loaded.controls.items())},
            loop.statuses.policy.options,
        )
        loop.latest = loop.latest_batch = loop.latest_loss = None

    @_one_at_a_time
    def export(self, folder: str | os.PathLike[str], *batch: Any, updates: int = 100_000) -> None:
        """Writes `model.mlir` and `state.safetensors`, for `amp-run` and C hosts.

        The step is exported for the shapes of `batch`, or else of the latest call's. Sizes that have varied, or are
        marked as dynamic, stay open. The state holds the scheduler's values for the next `updates` updates.
        """
        if not isinstance(updates, int) or updates < 1:
            raise error_at_user_line(f"updates must be a positive integer, not {updates!r}")
        self._refuse_fsdp("an export")
        loop = self._loop
        loop.statuses.read()
        loop.statuses.advance_scheduler()
        batch = self._given_or_latest(batch, "export needs a batch: call the step first, or pass one after the folder")
        loop.follow()
        loop.model.window.resume(loop.model.inventory.buffers)
        export(loop, batch, self._batch_sizes.open_in(batch), updates, Path(folder))

    @_one_at_a_time
    def refresh(self) -> None:
        """Makes the next call capture afresh, and compare the ranks' weights."""
        self._loop.statuses.read()
        self._loop.start_afresh()

    @_one_at_a_time
    def ir(self, stage: str = "input") -> str:
        """The MLIR for the latest batch: as imported, or after a pass such as "amp-fuse". A piece is a module."""
        if not re.fullmatch(r"[\w-]+", stage):
            raise error_at_user_line(f"the stage must be 'input' or the name of a pass, not {stage!r}")
        last = "amp-specialize" if stage == "input" else stage
        return "// -----\n".join(
            source if stage == "input" and not is_symbolic else lower(source, f"{options} stop-after={last}")
            for source, options, is_symbolic in self._latest_modules()
        )

    @_one_at_a_time
    def check(self, *batch: Any) -> CheckReport:
        """Compares the loss, the gradients and the buffers with those of eager fp32. It changes nothing."""
        self._refuse_fsdp("a check")
        self._loop.statuses.read()
        self._loop.follow()
        with self._loop.model.setting_grads_aside():
            return compare_with_eager(self._loop, batch)
