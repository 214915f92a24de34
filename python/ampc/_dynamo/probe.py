"""Tries one node on tensors that have no data, to learn what it writes and whether ampc can compile it."""

import contextlib
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._dynamo import nodes
from ampc._dynamo.normalize import Switches, mode
from ampc._region import region
from ampc._torch_private.autograd import (
    TorchDispatchMode,
    is_within_custom_function,
    noticing_custom_functions,
    schema_of,
)
from ampc._torch_private.tensors import FakeTensorMode, tree_leaves, tree_map

_MATRIX_OP = re.compile(r"mm$|mv$|convolution|attention|lstm|gru|rnn")


@dataclass
class Findings:
    # Positions in the node's `all_input_nodes`.
    written: set[int] = field(default_factory=set)
    multiplies_matrices: bool = False
    # Whether it casts to 16 bits.
    narrows: bool = False
    # Why ampc cannot compile the node, if it cannot.
    refusal: str | None = None


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[StorageWeakRef] = set()
        self.multiplies_matrices = False
        self.narrows = False
        self.calls_custom_function = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = schema_of(op)
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        written = [argument.name for argument in schema.arguments if argument.is_write]
        # The schemas of batch norm do not declare this write.
        if given.get("training") and "running_mean" in given:
            written += ["running_mean", "running_var"]
        for tensor in tree_leaves([given.get(name) for name in written]):
            if isinstance(tensor, Tensor):
                self.written.add(StorageWeakRef(tensor.untyped_storage()))
        self.multiplies_matrices |= bool(_MATRIX_OP.search(schema.name))
        self.calls_custom_function |= is_within_custom_function()
        result = op(*args, **kwargs or {})
        if schema.name in ("aten::_to_copy", "aten::copy_") and result.dtype in SIXTEEN_BITS:
            self.narrows |= given.get("src", args[0]).dtype not in (result.dtype, torch.bool)
        return result


@contextlib.contextmanager
def trial(switches: Switches) -> Iterator[None]:
    """The context for a trial run of a node.

    Its saved-tensor hooks hide the trial from the user's hooks. Activation checkpointing's would count the tensors.
    """
    with (
        switches.applied(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        noticing_custom_functions(),
    ):
        yield


def _description(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        layout = (tuple(map(nodes.hint, sizes)) for sizes in (value.shape, value.stride()))
        return *layout, value.dtype, value.device, value.requires_grad
    return type(value), repr(nodes.hint(value))


class Prober:
    """Equal nodes, as in the layers of a deep model, are tried once."""

    def __init__(self) -> None:
        self._fake_mode = FakeTensorMode()
        self._findings: dict[Hashable, Findings] = {}

    def _blank(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return nodes.hint(value)
        shape, strides = ([nodes.hint(size) for size in sizes] for sizes in (value.shape, value.stride()))
        dtype, device = value.dtype, value.device
        with self._fake_mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def _tracked_blank(self, value: Any) -> Any:
        """A fake tensor that requires a gradient if `value` does. It is no leaf, so that the op may write to it."""
        blank = self._blank(value)
        if not isinstance(value, Tensor) or not value.requires_grad:
            return blank
        with self._fake_mode:
            memory = blank.new_empty(blank.untyped_storage().nbytes() // blank.element_size()).requires_grad_()
            return memory.clone().as_strided(blank.shape, blank.stride())

    def __call__(self, node: Node) -> Findings:
        operands = node.all_input_nodes
        values = tuple(_description(leaf) for operand in operands for leaf in tree_leaves(nodes.example(operand)))
        arguments = repr(nodes.arguments(node, lambda operand: f"%{operands.index(operand)}"))
        key = node.op, node.target, arguments, values, mode(node).switches
        if key not in self._findings:
            self._findings[key] = self._try(node)
        return self._findings[key]

    def _try(self, node: Node) -> Findings:
        operands = node.all_input_nodes
        function = nodes.function_of(node)

        def call(*values: Any) -> Any:
            args, kwargs = nodes.arguments(node, dict(zip(operands, values, strict=True)).__getitem__)
            return function(*args, **kwargs)

        def call_in_piece(*values: Any) -> list[Tensor]:
            return [leaf for leaf in tree_leaves(call(*values)) if isinstance(leaf, Tensor)]

        is_tracked = mode(node).grad and any(tensor.requires_grad for tensor in nodes.operand_tensors(node))
        blank_of = self._tracked_blank if is_tracked else self._blank
        try:
            with trial(mode(node).switches):
                blanks = [tree_map(blank_of, nodes.example(operand)) for operand in operands]
                with self._fake_mode, _Watcher() as watcher:
                    call(*blanks)
        except Exception as error:
            return Findings(set(range(len(operands))), refusal=str(error))
        written = {
            position
            for position, blank in enumerate(blanks)
            if isinstance(blank, Tensor) and StorageWeakRef(blank.untyped_storage()) in watcher.written
        }
        with torch.enable_grad():
            refusal = region.refusal(call_in_piece, *blanks)
        # Dynamo does not look into an `allow_in_graph` function, so only this trial sees its custom gradient.
        if refusal is None and is_tracked and watcher.calls_custom_function:
            refusal = "it calls a custom autograd function"
        # The casts of a matrix op are autocast's, and the compiler makes its own.
        narrows = watcher.narrows and not watcher.multiplies_matrices
        return Findings(written, watcher.multiplies_matrices, narrows, refusal)
