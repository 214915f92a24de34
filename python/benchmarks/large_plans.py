"""The memory that a Llama of 8B needs on a card, by its plan for sm_90: `python -m benchmarks.large_plans`.

The model is in bf16, and its weights are never written. Each step has AdamW and clipping, and is never run.
"""

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import nn

import ampc
from ampc._native import runtime
from ampc._step import loop as _loop
from benchmarks.attention_plans import UnwrittenWeights, planned
from benchmarks.plans import TARGET
from benchmarks.results import markdown
from benchmarks.stock import llama_config, model_loss
from benchmarks.workloads import adamw

TOKENS = 8192
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "tie_word_embeddings": False}


def _llama(layers: int) -> nn.Module:
    config = llama_config(use_cache=False, num_hidden_layers=layers, **_LLAMA_8B)
    with UnwrittenWeights():
        model: nn.Module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    return model


def _with_lora(base: nn.Module) -> nn.Module:
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    model: nn.Module = peft.get_peft_model(base, adapters).train()
    return model


def _planner(model: nn.Module) -> Callable[[str], dict[str, Any]]:
    """Gives the plan with further pipeline options."""
    tokens = torch.randint(1000, (1, TOKENS))
    optimizer = adamw([parameter for parameter in model.parameters() if parameter.requires_grad])
    with mock.patch.object(_loop, "target_of", return_value=TARGET):
        loop = ampc.compile_step(model_loss, model, optimizer, max_grad_norm=1.0, fullgraph=True)._loop
    source = planned(loop, (tokens, tokens)).plan.trace.source
    return lambda options: runtime.explain(source, f"{loop.options} {options}")


def _row(plan_with: Callable[[str], dict[str, Any]], ranks: int, budget: float) -> tuple[str, ...]:
    plan = plan_with(f"memory-budget={int(budget * 1e9)} ranks={ranks} shard=true")
    sizes = [part["bytes"] / 1e9 for part in plan["memory"]]
    flops, repeated = (
        sum(x["flops"] for x in plan["commands"] if x["is_recomputed"] == each) for each in (False, True)
    )
    numbers = sizes[0], sum(sizes[1:]), sum(sizes)
    label = str(ranks), f"{budget:g}" if budget else "none"
    return *label, *(f"{number:.1f}" for number in numbers), f"{repeated / flops:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_plans", description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0, 20, 8], metavar="GB", help="0 is for none")
    parser.add_argument(
        "--ranks", type=int, nargs="+", help="train all weights on so many ranks, in place of LoRA on one"
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    model = _llama(arguments.layers)
    plan_with = _planner(model if arguments.ranks else _with_lora(model))
    rows = [_row(plan_with, ranks, budget) for ranks in arguments.ranks or [1] for budget in arguments.budgets]
    print(markdown([("ranks", "budget, GB", "arena", "weights and state", "in all", "more matrix FLOPs"), *rows]))


if __name__ == "__main__":
    main()
