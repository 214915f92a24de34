"""The ops of an update rule. Equal computations get one name, so that two runs of a step can be compared and merged."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ampc._capture.ir.graph import Graph, Site
from ampc._capture.ir.value import Value
from ampc._update.refusal import Untraceable

# The owner of a value that comes from several parameters. No parameter's name has a colon.
SHARED = ":shared"
_NAME = re.compile(r"%\d+(?:#\d+)?")
_TYPE = re.compile(r"tensor<[^>]*>")
_VIEWS = ("amp.reshape ", "amp.transpose ", "amp.broadcast ", "amp.slice ")


def _with_element(tensor_type: str, element: str) -> str:
    return re.sub(r"(?:bf|f|i)\d+>", f"{element}>", tensor_type)


@dataclass(frozen=True)
class _Node:
    body: str
    operands: tuple[str, ...]
    result_count: int
    site: Site
    # The parameter from whose weight, gradient or state it is computed, if any.
    owner: str | None

    @property
    def type(self) -> str:
        last: str = _TYPE.findall(self.body)[-1]
        return _with_element(last, "i1") if self.body.startswith("arith.cmp") else last

    def body_with(self, operands: Iterable[str]) -> str:
        renamed = iter(operands)
        return _NAME.sub(lambda _: next(renamed), self.body)


class RuleGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[str, _Node] = {}
        self._names: dict[tuple[str, str | None], str] = {}
        self._merged: dict[tuple[str, str, str], str] = {}

    def _node(self, name: str) -> _Node:
        return self._nodes[name.partition("#")[0]]

    def owner_of(self, name: str) -> str | None:
        return self._node(name).owner

    def intern(self, body: str, operands: Sequence[str] = (), result_count: int = 1, owner: str | None = None) -> str:
        owners = {owner, *map(self.owner_of, operands)} - {None}
        owner = SHARED if len(owners) > 1 else next(iter(owners), None)
        name = self._names.setdefault((body, owner), f"%{len(self._nodes)}")
        if name not in self._nodes:
            self._nodes[name] = _Node(body, tuple(operands), result_count, replace(self.site, name=""), owner)
        return name

    def add(self, body: str, operands: Sequence[str], result_count: int = 1) -> str:
        if body.startswith("amp.matmul "):
            left, right = map(self._narrow, operands)
            if left and right and (types := [self._node(x).type for x in (left, right)])[0][-5:] == types[1][-5:]:
                body, operands = f"amp.matmul {left}, {right} : {', '.join(types)} -> {body.split()[-1]}", (left, right)
        return self.intern(body, operands, result_count)

    def add_effect(self, body: str, operands: Sequence[str]) -> None:
        raise Untraceable("checks the values of a tensor")

    def _narrow(self, name: str) -> str | None:
        """The 16-bit value that this one widens, if it does."""
        node = self._node(name)
        if node.body.startswith("arith.extf "):
            return node.operands[0]
        source = self._narrow(node.operands[0]) if node.body.startswith(_VIEWS) else None
        if source is None:
            return None
        element = "bf16" if self._node(source).type.endswith("bf16>") else "f16"
        return self.intern(_with_element(node.body_with([source]), element), [source])

    def owned(self, value: Value, owner: str) -> Value:
        """A constant becomes that parameter's own, and so does a branch on it."""
        node = self._node(value.name)
        if node.owner is not None or node.result_count > 1:
            return value
        return Value(self, self.intern(node.body, node.operands, owner=owner), value.shape, value.dtype)

    def _select(self, condition: str, if_true: str, if_false: str, value_type: str) -> str:
        mask_type, wide = _with_element(value_type, "i1"), _with_element(value_type, "f32")
        if value_type.endswith("f16>"):
            a, b = (self.intern(f"arith.extf {x} : {value_type} to {wide}", [x]) for x in (if_true, if_false))
            chosen = self._select(condition, a, b, wide)
            return self.intern(f"arith.truncf {chosen} : {wide} to {value_type}", [chosen])
        if mask_type != "tensor<i1>":
            condition = self.intern(f"amp.broadcast {condition} : tensor<i1> -> {mask_type}", [condition])
        operands = condition, if_true, if_false
        return self.intern(f"arith.select {', '.join(operands)} : {mask_type}, {value_type}", operands)

    def _parts_to_merge(self, condition: str, if_true: str, if_false: str) -> list[tuple[str, str, str]]:
        """Their operands in pairs, if both are the same op."""
        a, b = self._node(if_true), self._node(if_false)
        if len(a.operands) != len(b.operands) or "#" in "".join((if_true, if_false, *a.operands, *b.operands)):
            return []
        is_alike = a.operands and a.body_with(b.operands) == b.body
        return [(condition, *pair) for pair in zip(a.operands, b.operands, strict=True)] if is_alike else []

    def merge(self, condition: str, if_true: str, if_false: str, value_type: str) -> str:
        """One value or the other, with the choice made as early as possible: `f(c ? a : b)` for `c ? f(a) : f(b)`.

        So a first step that starts from zeros costs one select for each moment, and no second copy of the update.
        """
        root = condition, if_true, if_false
        pending = [root]
        while pending:
            key = _, a, b = pending[-1]
            parts = [] if a == b or key in self._merged else self._parts_to_merge(*key)
            if missing := [part for part in parts if part not in self._merged]:
                pending += missing
                continue
            pending.pop()
            self.site = self._node(a).site
            if parts:
                operands = [self._merged[part] for part in parts]
                self._merged[key] = self.intern(self._node(a).body_with(operands), operands)
            elif key not in self._merged:
                self._merged[key] = (
                    a if a == b else self._select(*key, value_type if key is root else self._node(a).type)
                )
        return self._merged[root]

    def cone(self, results: Iterable[str]) -> list[str]:
        """The names of the ops that the results need, in order."""
        found, pending = set(), list(results)
        while pending:
            if (name := pending.pop().partition("#")[0]) not in found:
                found.add(name)
                pending += self._nodes[name].operands
        return sorted(found, key=lambda name: int(name[1:]))

    def line(self, name: str) -> str:
        node = self._nodes[name]
        return f"{name}{f':{node.result_count}' * (node.result_count > 1)} = {node.body} {node.site.location()}"
