"""A forward and backward pass in eager fp32, with the compiled step's random numbers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampc._capture.forward import split_result
from ampc._capture.parallel import local_norms
from ampc._capture.random import RANDOM_OPS
from ampc._errors import error_at_user_line
from ampc._inventory import Inventory
from ampc._runtime import random_uniform
from ampc._snapshot import Snapshot
from ampc._torch_private import TorchDispatchMode


@dataclass(frozen=True)
class Values:
    """What a pass computed. The tensors go by the names of their parameters and buffers."""

    loss: float
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]


class SameRandomNumbers(TorchDispatchMode):
    """Gives each random op in turn the numbers that the compiled step draws for it."""

    def __init__(self, seed: int, counter: int, streams: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._key = seed, counter
        self._unused = iter(streams)
        self._drawn: dict[int, int] = {}

    def _next_stream(self) -> int:
        # Activation checkpointing rewinds PyTorch's generator to repeat a draw, and so gets the same ticket again.
        ticket = int(torch.randint(2**62, (), device="cpu"))
        stream = self._drawn[ticket] if ticket in self._drawn else next(self._unused, None)
        if stream is None:
            raise error_at_user_line("eager PyTorch draws random numbers here, but the captured step does not")
        self._drawn[ticket] = stream
        return stream

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, op.overloadpacket.__name__
        if name == "rand":
            numbers = random_uniform(*self._key, self._next_stream(), args[0])
            return numbers.to(options.get("device"), options.get("dtype"))
        if name in RANDOM_OPS:
            with self:
                return RANDOM_OPS[name](*args, **options)
        return op(*args, **options)


@contextlib.contextmanager
def _restoring(buffers: Sequence[Tensor]) -> Iterator[None]:
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, before in zip(buffers, saved, strict=True):
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


def run_eagerly(
    loss_fn: Callable[..., Any], inventory: Inventory, batch: Sequence[Any], random_numbers: SameRandomNumbers
) -> Values:
    trained = {name: state.tensor for name, state in inventory.states.items() if state.group is not None}
    buffers = {name: state.tensor for name, state in inventory.states.items() if not state.is_parameter}
    with (
        local_norms(inventory.modules),
        Snapshot(inventory.model) as snapshot,
        _restoring(list(buffers.values())),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autocast(inventory.device.type, enabled=False),
        # The fused attention kernels draw their dropout masks out of reach.
        sdpa_kernel(SDPBackend.MATH),
        random_numbers,
    ):
        loss, _ = split_result(loss_fn(inventory.model, *batch))
        assigned = {id(old): new for _, old, new in snapshot.reassigned() if new.shape == old.shape}
        after = {name: assigned.get(id(buffer), buffer).detach().clone() for name, buffer in buffers.items()}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    gradients = {name: tensor.to_dense() for name, tensor in zip(trained, found, strict=True) if tensor is not None}
    return Values(float(loss.detach()), gradients, after)
