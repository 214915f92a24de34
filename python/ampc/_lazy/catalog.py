"""What a recorder knows about the model before a call begins."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ampc._capture.sites import Sites
from ampc._lazy.meta import Meta

if TYPE_CHECKING:
    from ampc._model.inventory import Buffer


@dataclass(frozen=True)
class Catalog:
    device: torch.device
    sites: Sites
    # The names of the model's tensors, by identity. They tell equal layers apart.
    names: Mapping[int, str]
    # By identity, the metas of those that share no memory with one another, and the addresses of their storages.
    metas: Mapping[int, Meta]
    storages: Collection[int]
    # The addresses of those storages that a NumPy array may share.
    exposed: Collection[int]
    # The identities of the tensors that no NumPy array is taken to write.
    steady: Collection[int]
    # Whether the optimizer must get sparse gradients where the model asks for them.
    keeps_sparse: bool = False
    buffers: Collection["Buffer"] = ()
