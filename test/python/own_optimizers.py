"""Optimizers as users write them."""

import math

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in filter(lambda p: p.grad is not None, group["params"]):
                state = self.state[p]
                if len(state) == 0:
                    state["exp_avg"] = torch.zeros_like(p)
                p.data.mul_(1 - group["lr"] * group["weight_decay"])
                p.add_((state["exp_avg"] * first + p.grad * (1 - first)).sign_(), alpha=-group["lr"])
                state["exp_avg"].mul_(second).add_(p.grad, alpha=1 - second)


class Lamb(torch.optim.Optimizer):
    """In the old style: with `.data`, a count in Python, and branches on norms."""

    def __init__(self, params, lr=1e-2, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.most_trust = 10

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                grad, state, (first, second) = p.grad.data, self.state[p], group["betas"]
                if not state:
                    state["step"] = 0
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(p.data), torch.zeros_like(p.data)
                state["step"] += 1
                state["exp_avg"] = first * state["exp_avg"] + (1 - first) * grad
                state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second)
                deviation = state["exp_avg_sq"].sqrt() / math.sqrt(1 - second ** state["step"])
                update = state["exp_avg"] / (1 - first ** state["step"]) / deviation.add(group["eps"])
                if group["weight_decay"] != 0:
                    update.add_(p.data, alpha=group["weight_decay"])
                weight_norm, update_norm = p.data.norm(), update.norm()
                trust = 1 if weight_norm == 0 or update_norm == 0 else float(weight_norm / update_norm)
                p.data = p.data - group["lr"] * min(trust, self.most_trust) * update


class Rule(torch.optim.Optimizer):
    """Calls `update(optimizer, group, parameter, state)` for each parameter that has a gradient."""

    def __init__(self, params, update, **settings):
        super().__init__(params, {"lr": 0.1, **settings})
        self.update = update

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(self, group, p, self.state[p])
