"""Probes the batch of a whole program before it runs, so that a repair serves that very call."""

from collections.abc import Set

from ampc._model.inventory import Inventory
from ampc._native.runtime import Batch, Program
from ampc._overflows.policy import Occasion
from ampc._overflows.probes import with_fp8_ops
from ampc._step.loop import Loop
from ampc._step.whole import Planned


def _subjects_of(program: Program) -> Set[str]:
    # Ranks may differ in their ops. Those that step together have one signature.
    subjects = frozenset({f"sums {program.sum_signature}"}) if program.sum_signature else program.narrow_ops
    return with_fp8_ops(subjects, program.fp8_ops)


def is_probe_due(loop: Loop, program: Program) -> bool:
    return loop.statuses.policy.wants_probe(program, _subjects_of(program), loop.statuses.history.calls)


def probe(loop: Loop, planned: Planned, inventory: Inventory, has_met: bool = False) -> bool:
    """Returns whether an op has been repaired. It raises `PathsDifferError` unless every rank is here."""
    program, session, statuses = planned.plan.program, loop.session, loop.statuses
    bindings = session.prepare(program, inventory, planned.rules)
    if not has_met:
        loop.peers.meet_for_probe(program, loop.is_mixed(bindings.trained))
    session.fill_shadows(program)
    trainer, step = session.trainer, statuses.history.calls
    batch = Batch(program, trainer.device, planned.inputs)
    report = statuses.policy.probe(trainer, program, Occasion(step, gather=statuses.gather(trainer), batch=batch))
    statuses.policy.schedule.note_probe(loop.peers.unite(_subjects_of(program)), step)
    report.show()
    return report.is_repaired
