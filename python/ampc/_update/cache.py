"""The rules that a step has traced for its optimizers."""

from collections import OrderedDict
from collections.abc import Iterator

from ampc._errors import Error, error_at_user_line
from ampc._model import optim
from ampc._model.inventory import Inventory
from ampc._update.rule import Rule
from ampc._update.subject import Subject
from ampc._update.trace import trace

# For one optimizer and one set of parameters with gradients; and how many such sets are kept.
MOST_TRACES, _MOST_SUBJECTS = 12, 64


class Rules:
    def __init__(self) -> None:
        # The most recently used comes last. An error ends its list.
        self._traced: OrderedDict[tuple[int, str, frozenset[str]], list[Rule | Error]] = OrderedDict()

    def rule_of(self, inventory: Inventory, index: int, trained: frozenset[str]) -> Rule:
        key, optimizer = (index, inventory.signature, trained), inventory.optimizers[index]
        traced = self._traced[key] = self._traced.pop(key, [])
        if len(self._traced) > _MOST_SUBJECTS:
            self._traced.popitem(last=False)
        found = next((rule for rule in traced if isinstance(rule, Error) or rule.holds()), None)
        if found is None and len(traced) == MOST_TRACES:
            found = error_at_user_line(
                f"the step of {type(optimizer).__name__} has been traced {MOST_TRACES} times, since something that it "
                "reads keeps changing. A number in param_groups may change freely"
            )
        elif found is None:
            names, first = inventory.names(), sum(len(each.param_groups) for each in inventory.optimizers[:index])
            parameters = {names[id(x)]: x for group in optimizer.param_groups for x in group["params"]}
            found = trace(Subject(optimizer, first, parameters, trained.intersection(parameters), inventory.device))
            traced.append(found)
        if isinstance(found, Error):
            raise Error(str(found))
        return found

    def _each(self, inventory: Inventory, trained: frozenset[str]) -> Iterator[Rule]:
        for index, optimizer in enumerate(inventory.optimizers):
            if not optim.is_built_in(optimizer):
                yield self.rule_of(inventory, index, trained)

    def find(self, inventory: Inventory, trained: frozenset[str]) -> tuple[Rule, ...]:
        """One for each optimizer that has no built-in rule, when the `trained` parameters have gradients."""
        return tuple(self._each(inventory, trained))
