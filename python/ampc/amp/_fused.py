"""The fused optimizer update: a compiled step with no model, whose inputs are the gradients and a skip flag."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc._capture.ir import text
from ampc._capture.module_text import module_text
from ampc._errors import Error
from ampc._model import optim
from ampc._model.inventory import Inventory, State
from ampc._native.runtime import Program, is_dense, target_of
from ampc._settings import Settings
from ampc._step.result import PendingStatus
from ampc._step.session import Session

_NO_MODEL = nn.Module()
_SETTINGS = Settings("O0", torch.bfloat16, None, None, 1, {})
# Each set of parameters that have gradients takes a program. Beyond this many, the optimizer's own step runs.
_MAX_PROGRAMS = 8


def _update_lines(states: Sequence[State]) -> list[str]:
    """The step's MLIR. To skip, it multiplies the smallest gradient by NaN, which the step's finite check finds."""
    types = [text.tensor_type(tuple(state.tensor.shape), torch.float32) for state in states]
    arguments = "".join(f", %gradient{index}: {kind}" for index, kind in enumerate(types))
    lines = [
        *(state.declaration() for state in states),
        f"func.func @train(%skip: tensor<i1>{arguments}) -> tensor<f32> {{",
        "%loss0 = arith.constant dense<0.0> : tensor<f32>",
        "%one = arith.constant dense<1.0> : tensor<f32>",
        f"%nan = arith.constant dense<{text.literal(torch.nan, torch.float32)}> : tensor<f32>",
        "%factor = arith.select %skip, %nan, %one : tensor<i1>, tensor<f32>",
    ]
    smallest = min(states, key=lambda state: state.tensor.numel())
    for index, (state, kind) in enumerate(zip(states, types, strict=True)):
        lines += [
            f"%weight{index} = amp.load {text.symbol(state.name)} : {kind}",
            f"%term{index} = amp.given_gradient %weight{index}, %gradient{index} : {kind}",
        ]
        term = f"%term{index}"
        if state is smallest:
            lines.append(f"%flagged = arith.mulf {term}, %factor : tensor<f32>")
            term = "%flagged"
        lines.append(f"%loss{index + 1} = arith.addf %loss{index}, {term} : tensor<f32>")
    return [*lines, f"return %loss{len(states)} : tensor<f32>", "}"]


def _is_plain(parameter: Tensor) -> bool:
    gradient = parameter.grad
    is_strided = gradient is not None and gradient.layout == torch.strided
    return is_strided and type(parameter) in (Tensor, nn.Parameter) and parameter.numel() > 0 and is_dense(parameter)


class FusedUpdate:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._inventory: Inventory | None = None
        self._session: Session | None = None
        self._programs: dict[tuple[Any, ...], Program] = {}

    def knows_the_rule(self) -> bool:
        return optim.is_built_in(self._optimizer) and optim.refusal([self._optimizer]) is None

    def _follow_optimizer(self) -> tuple[Inventory, Session]:
        inventory, session = self._inventory, self._session
        if inventory is None or session is None or not inventory.is_current():
            inventory = Inventory(_NO_MODEL, [self._optimizer])
            if session is None or not session.fits(inventory):
                session, self._programs = Session(inventory.device, {}), {}
            session.forget_bindings()
            self._inventory, self._session = inventory, session
        return inventory, session

    def _program_for(self, inventory: Inventory, states: Sequence[State]) -> Program | None:
        key = inventory.signature, *(state.name for state in states)
        if key not in self._programs and len(self._programs) < _MAX_PROGRAMS:
            source = module_text(_update_lines(states), [self._optimizer], (), _SETTINGS)
            self._programs[key] = Program(source, _SETTINGS.pipeline_options(target_of(inventory.device)))
        return self._programs.get(key)

    def run(self, parameters: Sequence[Tensor], skip: Tensor | None) -> PendingStatus | None:
        """Queues the update of the parameters that have a gradient. Returns `None` if the fused update cannot do it."""
        present = [parameter for parameter in parameters if parameter.grad is not None]
        if not present or not self.knows_the_rule() or not all(map(_is_plain, present)):
            return None
        try:
            inventory, session = self._follow_optimizer()
        except Error:
            return None
        states = [
            state for state in map(inventory.by_identity.get, map(id, present)) if state and state.group is not None
        ]
        program = (
            self._program_for(inventory, states) if len(states) == len(present) and not inventory.is_aliased else None
        )
        if program is None:
            return None
        bindings = session.prepare(program, inventory)
        flag = torch.zeros((), dtype=torch.bool, device=inventory.device) if skip is None else skip
        gradients = [parameter.grad for parameter in present if parameter.grad is not None]
        session.step(program, inventory, [flag, *gradients])
        pending = PendingStatus(session.trainer, {})
        if bindings.unpublished and pending.status().applied:
            session.publish_moments(bindings, inventory)
        return pending
