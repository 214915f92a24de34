"""A traced update: its IR, the guards under which it holds, and its moments' places in the optimizer's state."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc._capture.ir import text
from ampc._model import optim
from ampc._native.runtime import dense_copy, is_dense
from ampc._torch_private.distributed import local_of
from ampc._update import doubles, groups
from ampc._update.groups import HostNumbers
from ampc._update.layout import Constant, Layout, Moment, layout_of, moments_in
from ampc._update.subject import Subject
from ampc._update.surroundings import Surroundings

# The op of a line of a rule, and a type with more than one element.
_OP, _LARGE_TYPE = re.compile(r"\s+(?:%\S+ = )?([\w.]+)"), re.compile(r"tensor<(?:1x)*(?:[2-9]|\d\d+)x")


def _works_on_parts(line: str) -> bool:
    """As in lib/Transforms/Update/UpdateRules.cpp."""
    op = _OP.match(line)
    if op is None or not _LARGE_TYPE.search(line):
        return True
    if op[1] == "amp.broadcast":
        return len(_LARGE_TYPE.findall(line)) == 1
    if op[1] == "arith.constant":
        return not re.search(r'dense<[\["]', line)
    return op[1].startswith(("arith.", "math.")) or op[1] in ("amp.load", "amp.store", "amp.random")


def started_flag(lazy: Mapping[str, Layout]) -> str:
    """The moment that tells a first step from later ones."""
    return f"{next(iter(lazy))}:started"


@dataclass(frozen=True, eq=False)
class Rule:
    subject: Subject
    # The declarations of the moments and the optimizer, and the function.
    body: list[str]
    # By holder, the layout after any step. `lazy` has the layout before the first, where that is another.
    layouts: dict[str, Layout]
    lazy: dict[str, Layout]
    forms: list[dict[str, Any]]
    surroundings: Surroundings
    host: HostNumbers
    # By hyperparameter, the host's number that it holds, and which piece of that.
    inputs: dict[str, tuple[int, int]]

    def _has_layouts(self, layouts: Mapping[str, Layout]) -> bool:
        return all(layout_of(self.subject.state_of(name)) == layout for name, layout in layouts.items())

    @property
    def has_started(self) -> bool:
        return self._has_layouts({name: self.layouts[name] for name in self.lazy})

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether a rank can update a part of each parameter by itself."""
        return all(map(_works_on_parts, self.body))

    def holds(self) -> bool:
        """Whether the optimizer's `step` would still do this. Every step asks."""
        return (
            (self._has_layouts(self.layouts) or self._has_layouts(self.layouts | self.lazy))
            and self.surroundings.are_unchanged()
            and self.follow_groups()
        )

    def follow_groups(self) -> bool:
        """Computes the host's numbers from the optimizer's groups. False if those need another trace."""
        return self.subject.forms() == self.forms and self.host.update(self.subject.optimizer.param_groups)

    def state_in_groups(self) -> list[dict[str, Any]]:
        return [*map(self.subject.state_of, self.subject.written_keys)]

    def hyperparameters(self) -> dict[str, float]:
        found = {name: doubles.piece(self.host.values[at], piece) for name, (at, piece) in self.inputs.items()}
        for index, (name, group) in enumerate(self.subject.groups.items(), self.subject.first_group):
            if groups.kind_of(rate := group.get("lr")) or groups.is_scalar_tensor(rate):
                found[f"{name}:lr"] = number = float(group["lr"])
                optim.check_hyperparameters(index, {"lr": number})
        return found

    def lines(self) -> list[str]:
        declarations = (
            f"amp.state hyperparameter {text.symbol(name)} : tensor<f32> = "
            f"dense<{text.literal(number, torch.float32)}> : tensor<f32>"
            for name, number in self.hyperparameters().items()
        )
        return [*declarations, *self.body]

    def _moments(self) -> list[tuple[str, str, str, Moment]]:
        """Each with its name, its holder's, and its key."""
        layouts = ((name, layout) for name, layout in self.layouts.items() if not self.subject.is_idle(name))
        return [(x.name(name, key), name, key, x) for name, layout in layouts for key, x in moments_in(layout)]

    def bind(self, own: dict[str, Tensor], zeros: Callable[..., Tensor]) -> "BoundRule":
        """`own` has, and gets from `zeros`, the tensors for what the optimizer does not hold as one."""
        device, tensors = self.subject.device, {}
        for name, holder, key, moment in self._moments():
            held = self.subject.state_of(holder).get(key)
            if isinstance(held, Tensor):
                if held.device != device or not is_dense(local_of(held)):
                    self.subject.table_of(holder)[key] = held = dense_copy(held, held.dtype, device)
                tensors[name] = held
                continue
            if name not in own:
                own[name] = zeros(moment.shape, moment.dtype)
                if held is not None and groups.kind_of(held):
                    own[name].fill_(held if moment.kind is int else doubles.to_bits(held))
            tensors[name] = own[name]
        if self.lazy:
            flag = torch.tensor(int(self.has_started), device=device)
            tensors[started_flag(self.lazy)] = own.setdefault(started_flag(self.lazy), flag)
        numbers = [each for each in self._moments() if each[3].kind is not Tensor]
        return BoundRule(self, tensors, not self.has_started, numbers)


@dataclass(frozen=True)
class BoundRule:
    rule: Rule
    # By the moment's name.
    tensors: dict[str, Tensor]
    is_first: bool
    # The moments that are Python numbers in the optimizer's state.
    numbers: list[tuple[str, str, str, Moment]]

    def publish(self) -> None:
        """After an applied update, gives the optimizer the state that its own `step` would have left."""
        subject = self.rule.subject
        for name in self.rule.lazy if self.is_first else ():
            state = subject.table_of(name)
            for key in self.rule.lazy[name].keys() - self.rule.layouts[name].keys():
                del state[key]
            for key, entry in self.rule.layouts[name].items():
                assert entry is not None
                state[key] = entry.value if isinstance(entry, Constant) else self.tensors[entry.name(name, key)]
        values = torch.stack([self.tensors[name] for name, *_ in self.numbers]).tolist() if self.numbers else []
        for (_, holder, key, moment), value in zip(self.numbers, values, strict=True):
            subject.table_of(holder)[key] = value if moment.kind is int else doubles.from_bits(value)
