"""Every use of PyTorch's private names, so that a new release of PyTorch has one package to break."""

from ampc._torch_private import autograd, distributed, dynamo, hooks, modules, optimizers, tensors

__all__ = ["autograd", "distributed", "dynamo", "hooks", "modules", "optimizers", "tensors"]
