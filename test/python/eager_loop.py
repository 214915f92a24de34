"""The plain PyTorch loop that a step stands for, behind the same interface."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import ampc


class EagerStep:
    def __init__(self, loss_fn, model, optimizer, *, accumulate=1, max_grad_norm=None, scheduler=None, **_):
        self._loss_fn, self._model, self._optimizer, self._scheduler = loss_fn, model, optimizer, scheduler
        self._accumulate, self._max_grad_norm, self._position = accumulate, max_grad_norm, 0

    def _trained(self):
        return [p for group in self._optimizer.param_groups for p in group["params"] if p.grad is not None]

    def _backward(self, batch):
        result = self._loss_fn(self._model, *batch)
        loss, extras = result if isinstance(result, tuple) else (result, None)
        (loss / self._accumulate).backward()
        return loss.detach().reshape(()), tree_map_only(torch.Tensor, lambda x: x.detach().clone(), extras)

    def _clip(self):
        if self._max_grad_norm:
            nn.utils.clip_grad_norm_(self._trained(), self._max_grad_norm)

    def __call__(self, *batch):
        if isinstance(self._optimizer, torch.optim.LBFGS):

            def closure():
                self._optimizer.zero_grad()
                return self._backward(batch)[0]

            return SimpleNamespace(loss=self._optimizer.step(closure), extras=None)
        if not self._position:
            self._optimizer.zero_grad()
        loss, extras = self._backward(batch)
        self._position += 1
        if self._position == self._accumulate:
            self.flush()
        return SimpleNamespace(loss=loss, extras=extras)

    def flush(self):
        if not self._position:
            return
        for parameter in self._trained():
            parameter.grad *= self._accumulate / self._position
        self._clip()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._position = 0
        if self._scheduler:
            self._scheduler.step()


def _run(make_loop, make):
    def make_step(loss_fn, model, optimizer=None, **options):
        with torch.random.fork_rng(devices=[]):
            return make(loss_fn, model, optimizer or torch.optim.SGD(model.parameters(), 0.1, 0.5), **options)

    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return make_loop(make_step)


def assert_loops_agree(make_loop, tolerance=1e-4, opt_level="O0", **options):
    """`make_loop` trains with the steps that its argument makes, and returns what to compare. This gives ampc's."""
    expected = _run(make_loop, EagerStep)
    found = _run(make_loop, functools.partial(ampc.compile_step, opt_level=opt_level, **options))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 4, equal_nan=True)
    return found
