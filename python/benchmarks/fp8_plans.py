"""What FP8 does to the sm_90 plan of Llama 3.2 1B on 4 rows of 2,048 tokens: `python -m benchmarks.fp8_plans`.

The step has AdamW and clipping, and is never run. So no probe has taken a product out of FP8.
"""

import argparse

import transformers

from ampc._native import runtime
from benchmarks.attention_plans import SUBJECTS, Form, module_of
from benchmarks.plans import Counts
from benchmarks.results import markdown


def _row(label: str, source: str, options: str) -> tuple[str, ...]:
    counts, ops = Counts.of(source, options), runtime.explain(source, options)["matrix_ops"]
    share = sum(op["flops"] for op in ops if op["operand_type"] == "fp8") / sum(op["flops"] for op in ops)
    return label, f"{share:.1%}", str(counts.commands), f"{counts.moved / 1e9:.1f}", f"{counts.arena / 1e9:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_plans", description=__doc__)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    transformers.logging.set_verbosity_error()
    source, options = module_of(SUBJECTS["llama"], Form(), parser.parse_args().layers)
    rows = [_row("bf16", source, options), _row("`fp8=True`", source, f"{options} fp8=true")]
    print(markdown([("", "matrix FLOPs in FP8", "commands", "GB moved", "arena, GB"), *rows]))


if __name__ == "__main__":
    main()
