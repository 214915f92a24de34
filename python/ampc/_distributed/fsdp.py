"""Trains a model that FSDP2 has sharded. A piece ends wherever FSDP gathers or frees weights."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ampc._capture.nested import map_tensors
from ampc._distributed.ranks import Ranks
from ampc._lazy import interception
from ampc._lazy.placeholder import held_value
from ampc._model.inventory import ESCAPES
from ampc._torch_private import distributed as private

REASON = "FSDP gathers and frees the weights within each pass"


def process_group_of(model: nn.Module) -> "dist.ProcessGroup":
    meshes: list[Any] = [x.device_mesh for x in model.parameters() if private.is_dtensor(x)]  # type: ignore[attr-defined]
    is_one_line = meshes and meshes[0].ndim == 1 and all(mesh == meshes[0] for mesh in meshes)
    return cast(dist.ProcessGroup, meshes[0].get_group() if is_one_line else dist.group.WORLD)


def sharded_like(parameter: Any, tensor: Tensor) -> Tensor:
    """It involves no other rank."""
    from torch.distributed.tensor import distribute_tensor

    if private.is_dtensor(tensor):
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


class ShardedModel:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks, self._device = ranks, next(model.parameters()).device
        self._modules: dict[str, Any] = {path: x for path, x in model.named_modules() if private.is_fsdp_module(x)}
        # The paths of those that the forward pass is within.
        self.gathered: tuple[str, ...] = ()

    def reshard(self) -> None:
        """After an evaluation or an error, the model holds gathered weights in place of the optimizer's."""
        for module in self._modules.values():
            private.end_fsdp_pass(module)
            module.reshard()

    def _hook(self, path: str, names: dict[int, str], enters: bool, hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, *args: Any, **options: Any) -> Any:
            if interception.listening() is None:
                return hook(module, *args, **options)
            with interception.aside(REASON):
                result = hook(module, *map_tensors(held_value, args), **options)
                self.gathered = (*self.gathered, path) if enters else tuple(x for x in self.gathered if x != path)
                # Their names tell equal layers apart.
                for name, parameter in module.named_parameters(path) if enters else ():
                    names[id(parameter)] = name.translate(ESCAPES)
            return result

        return call

    @contextlib.contextmanager
    def cutting(self, names: dict[int, str]) -> Iterator[None]:
        """Surrounds a recording, and adds the gathered weights to its `names`."""
        self.gathered = ()
        with contextlib.ExitStack() as stack:
            for path, module in self._modules.items():
                wraps = (functools.partial(self._hook, path, names, enters) for enters in (True, False))
                stack.enter_context(private.wrapping_fsdp_hooks(module, *wraps))
            yield

    @contextlib.contextmanager
    def lending(self, paths: tuple[str, ...], knows_cause: bool) -> Iterator[bool]:
        """Gathers the weights that any rank asks for, to replay a piece. Gives whether any rank `knows_cause`."""
        flags = torch.tensor([knows_cause, *(path in paths for path in self._modules)], device=self._device)
        anyone_knows, *wanted = self._ranks.maximum(flags.long()).tolist()
        modules = list(itertools.compress(self._modules.values(), wanted))
        try:
            for module in modules:
                module.unshard()
            yield bool(anyone_knows)
        finally:
            for module in modules:
                module.reshard()
