"""Every use of PyTorch's private names, so that a new release of PyTorch has one package to break."""

from ampc._torch_private import autograd, dynamo, hooks, modules, optimizers, tensors

__all__ = ["autograd", "dynamo", "hooks", "modules", "optimizers", "tensors"]
