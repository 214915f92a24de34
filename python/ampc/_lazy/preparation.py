"""Leaves to PyTorch the work that no weight reaches, where it would keep the model from being compiled once.

A loss that pads its own ragged examples makes other calls for each batch. They are part of the program at first, since
the compiler can use a mask that it sees being built.
"""

import functools
import re
from typing import Any

from torch import Tensor, nn

from ampc._lazy.arguments import tensors_within
from ampc._lazy.catalog import Catalog
from ampc._lazy.functions import Function, name_of
from ampc._lazy.placeholder import Placeholder

REASON = "work on the batch that keeps changing"
# So many calls may come before the first weight, and so many times they may change.
LONGEST, MOST_CHANGES = 256, 2
_DRAWS_OR_MULTIPLIES = re.compile(
    "rand|dropout|bernoulli|normal|uniform|nomial|exponential|gumbel|mm|matmul|einsum|linear|conv|attention"
)


def is_weight(tensor: Tensor, catalog: Catalog) -> bool:
    return tensor.requires_grad or isinstance(tensor, nn.Parameter) or id(tensor) in catalog.names


@functools.lru_cache(4096)
def _is_light(function: Function) -> bool:
    return not _DRAWS_OR_MULTIPLIES.search(name_of(function))


def is_preparation(function: Function, args: Any, options: dict[str, Any], catalog: Catalog) -> bool:
    operands = tensors_within((args, options))
    return not any(type(x) is Placeholder or is_weight(x, catalog) for x in operands) and _is_light(function)
