"""Prints a step's graph with its private functions: recomputed blocks, and calls that have their own gradient."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from ampc._capture.ir import text
from ampc._capture.ir.graph import CustomGradient, Graph, Op, Site, defining_name, needed_ops
from ampc._errors import UnsupportedError

# They cost nothing, and several functions may use the same one.
_SHARED = ("arith.constant", "amp.iota", "amp.load")
_NAME = re.compile(r"%\w+(#\d+)?")


def _is_shared(op: Op) -> bool:
    return op.body.startswith(_SHARED)


def _free_names(ops: Sequence[Op], results: Iterable[str] = ()) -> list[str]:
    """Those that the ops use, or that are results, and that none of the ops defines."""
    defined = {op.result for op in ops}
    names = (*(name for op in ops for name in op.operands), *results)
    return [name for name in dict.fromkeys(names) if defining_name(name) not in defined]


def _renamed(body: str, names: Mapping[str, str]) -> str:
    """A string in the body, such as an assertion's message, stays as it is."""
    parts = body.split('"')
    parts[::2] = (_NAME.sub(lambda found: names.get(found[0], found[0]), part) for part in parts[::2])
    return '"'.join(parts)


class FunctionPrinter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_name = {op.result: op for op in graph.ops if op.result}
        self._positions = {op.result: position for position, op in enumerate(graph.ops)}
        self._numbers = itertools.count()
        # The lines of the private functions.
        self.functions: list[str] = []

    def _types(self, names: Iterable[str]) -> str:
        return ", ".join(text.tensor_type(*self._graph.types[name]) for name in names)

    def _is_float(self, name: str) -> bool:
        return self._graph.types[name][1] == torch.float32

    def _define(
        self, kind: str, arguments: Sequence[str], ops: Sequence[Op], results: Sequence[str], site: Site
    ) -> str:
        """Adds a function, and returns its symbol. Of equal arguments, the body uses the last."""
        symbol = f"@{text.string(f'{kind}({next(self._numbers)})')}"
        names = {name: f"%arg{index}" for index, name in enumerate(arguments)}
        declared = ", ".join(f"%arg{index}: {self._types([name])}" for index, name in enumerate(arguments))
        returned = f" {_renamed(', '.join(results), names)} : {self._types(results)}" if results else ""
        self.functions += [
            f"func.func private {symbol}({declared}) -> ({self._types(results)}) {{",
            *(f"  {replace(op, body=_renamed(op.body, names)).line()}" for op in ops),
            f"  return{returned} {site.location()}",
            "}",
        ]
        return symbol

    def _call(self, symbol: str, operands: Sequence[str], setting: str, results: Sequence[str]) -> str:
        types = f"({self._types(operands)}) -> ({self._types(results)})"
        return f"amp.call {symbol}({', '.join(operands)}){setting} : {types}"

    def _derived(self, name: str, body: str, operands: Sequence[str], like: str, site: Site) -> Op:
        self._graph.types[name] = self._graph.types[like]
        return Op(name, f"{body} : {self._types([like])}", operands, site)

    def _backward_ops(self, call: Op, results: Iterable[str]) -> list[Op]:
        """Those that lead to the results from what is known at the call."""
        found: dict[str, Op] = {}
        pending = list(results)
        while pending:
            name = defining_name(pending.pop())
            op = self._by_name.get(name)
            if op is None or name in found:
                continue
            if self._positions[name] > self._positions[call.result] or op.body.startswith("arith.constant"):
                if name in self._graph.custom_gradients or op.body.startswith(("amp.gradient", "amp.sum_ranks")):
                    raise UnsupportedError("a custom autograd function's backward reads a tensor that is made later")
                found[name] = op
                pending += op.operands
        return [found[name] for name in sorted(found, key=self._positions.__getitem__)]

    def _with_backward(self, call: Op, custom: CustomGradient) -> list[Op]:
        """The forward pass has computed the values already, so the callee only hands them on."""
        inputs, returned = [name for name, _ in custom.outgoing], [name for _, name in custom.outgoing]
        ops, site, own = self._backward_ops(call, returned), call.site, {*call.results, *custom.incoming}
        read = [name for name in _free_names(ops, returned) if name not in own]
        detached = {
            name: self._derived(f"%saved{next(self._numbers)}", f"amp.detach {name}", [name], name, site)
            for name in filter(self._is_float, read)
        }
        saved = [detached[name].results[0] if name in detached else name for name in read]
        operands, arguments = [*inputs, *custom.values, *saved], [*inputs, *custom.values, *read]
        callee, setting = self._define("forward", arguments, [], custom.values, site), ""
        if inputs:
            zeros = [
                self._derived(f"%zero{next(self._numbers)}", "arith.constant dense<0.0>", [], name, site)
                for name in filter(self._is_float, arguments[len(inputs) :])
            ]
            returned += [op.results[0] for op in zeros]
            arguments += [*call.results, *custom.incoming]
            setting = f" backward {self._define('backward', arguments, [*ops, *zeros], returned, site)}"
        body = self._call(callee, operands, setting, call.results)
        return [*detached.values(), replace(call, body=body, operands=operands)]

    def _outlined(self, ops: Sequence[Op], results: Sequence[str]) -> Iterator[str]:
        last_use = {defining_name(name): position for position, op in enumerate(ops) for name in op.operands}
        last_use |= dict.fromkeys(map(defining_name, results), len(ops))
        yield from (op.line() for op in ops if op.site.checkpoint and _is_shared(op))
        rest = ((position, op) for position, op in enumerate(ops) if not (op.site.checkpoint and _is_shared(op)))
        for checkpoint, run in itertools.groupby(rest, lambda each: each[1].site.checkpoint):
            positions, block = zip(*run, strict=True)
            escaping = [op for op in block if op.result and last_use[op.result] > positions[-1]]
            if not checkpoint or not escaping:
                yield from (op.line() for op in block)
                continue
            operands, returned = _free_names(block), [name for op in escaping for name in op.results]
            site = block[-1].site
            call = self._call(self._define("block", operands, block, returned, site), operands, " recompute", returned)
            yield f"{', '.join(op.head for op in escaping)} = {call} {site.location()}"

    def print(self, results: Sequence[str]) -> tuple[list[str], set[str]]:
        """As `Graph.print`."""
        customs, ops = self._graph.custom_gradients, []
        for op in self._graph.ops:
            ops += self._with_backward(op, customs[op.result]) if op.result in customs else [op]
        ops, used = needed_ops(ops, results)
        return list(self._outlined(ops, results)), used
