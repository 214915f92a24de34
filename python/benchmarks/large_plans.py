"""The memory that a Llama of 8B needs on one card, by its plan for sm_90: `python -m benchmarks.large_plans`.

The model is in bf16, and its weights are never written. Each step has AdamW and clipping, and is never run.
"""

import argparse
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


def _with_lora(layers: int) -> nn.Module:
    config = llama_config(use_cache=False, num_hidden_layers=layers, **_LLAMA_8B)
    with UnwrittenWeights():
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    model: nn.Module = peft.get_peft_model(base, adapters).train()
    return model


def _row(source: str, options: str, budget: float) -> tuple[str, ...]:
    plan = runtime.explain(source, f"{options} memory-budget={int(budget * 1e9)}")
    sizes = [part["bytes"] / 1e9 for part in plan["memory"]]
    flops, repeated = (
        sum(x["flops"] for x in plan["commands"] if x["is_recomputed"] == each) for each in (False, True)
    )
    numbers = sizes[0], sum(sizes[1:]), sum(sizes)
    return f"{budget:g}" if budget else "none", *(f"{number:.1f}" for number in numbers), f"{repeated / flops:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_plans", description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0, 20, 8], metavar="GB", help="0 is for none")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    model, tokens = _with_lora(arguments.layers), torch.randint(1000, (1, TOKENS))
    optimizer = adamw([parameter for parameter in model.parameters() if parameter.requires_grad])
    with mock.patch.object(_loop, "target_of", return_value=TARGET):
        loop = ampc.compile_step(model_loss, model, optimizer, max_grad_norm=1.0, fullgraph=True)._loop
    source = planned(loop, (tokens, tokens)).plan.trace.source
    rows = [_row(source, loop.options, budget) for budget in arguments.budgets]
    print(markdown([("budget, GB", "arena", "weights and state", "in all", "more matrix FLOPs"), *rows]))


if __name__ == "__main__":
    main()
