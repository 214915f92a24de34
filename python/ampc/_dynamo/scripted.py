"""Makes a graph like Dynamo's of a TorchScript module, which Dynamo cannot look into."""

import operator
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ampc import _torch_private
from ampc._capture.cache import MAX_TRACES
from ampc._capture.nested import map_tensors, tensors_in
from ampc._dynamo import report
from ampc._dynamo.normalize import Switches
from ampc._dynamo.options import Options
from ampc._dynamo.probe import trial
from ampc._dynamo.program import Program
from ampc._errors import user_line
from ampc._lazy.torchscript import interpreted
from ampc._model import pytree


class _Attributes(dict[str, Any]):
    """Some attributes of a module, by name. Those of a submodule are another such table."""

    def read_from(self, module: Any) -> "_Attributes":
        values = ((name, inner, getattr(module, name)) for name, inner in self.items())
        return _Attributes({name: inner.read_from(value) if inner else value for name, inner, value in values})

    def as_object(self) -> SimpleNamespace:
        return SimpleNamespace(**{k: v.as_object() if isinstance(v, _Attributes) else v for k, v in self.items()})


def _attributes_read(method: Any) -> _Attributes:
    graph = method.inlined_graph
    tables = {next(graph.inputs()).unique(): (root := _Attributes())}
    for node in graph.findAllNodes("prim::GetAttr", True):
        if (table := tables.get(node.input().unique())) is not None:
            tables[node.output().unique()] = table.setdefault(node.s("name"), _Attributes())
    return root


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.fake_mode = Graph(), _torch_private.tensors.FakeTensorMode()
        # Each node, by the id of its example value. The node keeps that value alive, so the id stays unique.
        self._nodes: dict[int, Node] = {}
        self._trace = '  File "{}", line {}, in forward'.format(*user_line())

    def _note(self, node: Node, value: Any) -> None:
        node.meta |= {"example_value": value, "stack_trace": self._trace}
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                self._note(self.graph.call_function(operator.getitem, (node, index)), item)

    def new_input(self, tensor: Tensor) -> Tensor:
        fake: Tensor = self.fake_mode.from_tensor(tensor)
        self._note(self.graph.placeholder(f"input{len(self.graph.nodes)}"), fake)
        return fake

    def nodes_in(self, value: Any) -> Any:
        return map_tensors(lambda tensor: self._nodes[id(tensor)], value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = self.nodes_in((tuple(args), kwargs or {}))
        with self.fake_mode:
            result = function(*args, **kwargs or {})
        if tensors_in(result):
            self._note(self.graph.call_function(function, *operands), result)
        return result


@dataclass(frozen=True)
class _Compiled:
    program: Program
    results: pytree.Structure


class _Script:
    """The programs of one module: one for each shape of its arguments, and each value of the attributes it reads."""

    def __init__(self, method: Any) -> None:
        self._graph, self._schema, self._read = method.graph, method.schema, _attributes_read(method)
        self._compiled: OrderedDict[Hashable, _Compiled | None] = OrderedDict()

    def _record(self, structure: pytree.Structure, tensors: Sequence[Tensor]) -> tuple[GraphModule, pytree.Structure]:
        recorder = _Recorder()
        with trial(Switches.current()):
            attributes, args, kwargs = pytree.unflatten(structure, iter([recorder.new_input(x) for x in tensors]))
            method = SimpleNamespace(graph=self._graph, schema=self._schema, owner=attributes.as_object())
            if (run := interpreted(method, args, kwargs)) is None:
                raise NotImplementedError("it has more than tensor ops, plain containers, branches and loops")
            with recorder:
                nested = run()
        outputs: list[Tensor] = []
        results = pytree.flatten(nested, outputs)
        recorder.graph.output(recorder.nodes_in(tuple(outputs)))
        return GraphModule(nn.Module(), recorder.graph), results

    def _compile(self, options: Options, structure: pytree.Structure, tensors: Sequence[Tensor]) -> _Compiled | None:
        try:
            module, results = self._record(structure, tensors)
        except Exception as error:  # Whatever it is, TorchScript can run the module instead.
            report.fallback("a TorchScript module", f"it could not be traced ({error!r})", [])
            return None
        return _Compiled(Program(module, options, tensors), results)

    def __call__(self, options: Options, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        structure = pytree.flatten((self._read.read_from(module), args, kwargs), tensors)
        if any(type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided for x in tensors):
            return module.forward(*args, **kwargs)
        first = {id(x): index for index, x in enumerate(tensors)}
        layouts = tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad, first[id(x)]) for x in tensors)
        switches = Switches.current()
        key = repr(structure), layouts, options, switches.grad, switches.autocast, bool(switches.nesting)
        with _torch_private.dynamo.tracing_lock():
            if key not in self._compiled:
                self._compiled[key] = self._compile(options, structure, tensors)
                if len(self._compiled) > MAX_TRACES:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            compiled = self._compiled[key]
        if compiled is None:
            return module.forward(*args, **kwargs)
        return pytree.unflatten(compiled.results, iter(compiled.program(*tensors)))


_scripts = WeakIdKeyDictionary()


def forget() -> None:
    _scripts.clear()


@_torch_private.dynamo.hidden_from_dynamo
def call(options: Options, module: torch.jit.ScriptModule, /, *args: Any, **kwargs: Any) -> Any:
    if module not in _scripts:
        _scripts[module] = _Script(module.forward)
    return _scripts[module](options, module, args, kwargs)
