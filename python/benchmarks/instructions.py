"""Each large kernel's instructions for a byte moved, and its registers, on sm_90: `python -m benchmarks.instructions`.

It needs `amp-opt`, `amp-translate`, `ptxas`, `nvdisasm` and the simulator, but no GPU. It times nothing, and fails if a
kernel spills or is over the limit.
"""

import argparse
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import ampc
from ampc._native import runtime
from ampc._step.standalone import exported_module
from benchmarks.results import markdown
from benchmarks.sass import TENSOR_ADDRESS, Simulator, resources_of, run_tool

# Logits stay whole, since a plan gives no bytes for a kernel within a loop. A chunk takes the same kernel.
OPTIONS = f"target=sm_90 dtype=bf16 weight-copies=false chunk-rows={2**62}"
LARGE_BYTES = 100e6
# At its highest clock an H100 issues about 11 instructions for each byte that its memory moves.
MOST_PER_BYTE = 8
_SAMPLED_BLOCKS = 8
_MOST_BLOCKS = 32768
_LLAMA: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# The model, its settings and its batch. More than two layers would repeat the same kernels.
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "gpt2": ("GPT2LMHeadModel", {"attn_pdrop": 0.0}, (16, 1024)),
    "bert": ("BertForMaskedLM", {"attention_probs_dropout_prob": 0.0}, (32, 512)),
    "llama": ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True}, (4, 2048)),
}


def source_of(name: str) -> str:
    kind, settings, shape = MODELS[name]
    build = getattr(transformers, kind)
    model = build(build.config_class(num_hidden_layers=2, use_cache=False, **settings)).train()
    optimizer = torch.optim.AdamW(model.parameters())
    step = ampc.compile_step(lambda m, x: m(input_ids=x, labels=x).loss, model, optimizer, max_grad_norm=1.0)
    return exported_module(step._loop, (torch.zeros(shape, dtype=torch.long),))[0]


@dataclass(frozen=True)
class Launch:
    kernel: str
    rows: int
    columns: int
    block_rows: int

    def grid(self, column_share: int, row_share: int) -> tuple[int, int]:
        """As `CudaShares::grid` in Runtime/Program.h."""
        x = min(-(-self.columns // (column_share or self.columns)), _MOST_BLOCKS)
        return x, min(-(-self.rows // (row_share or self.block_rows)), _MOST_BLOCKS // x)


def _numbers(pattern: str, text: str) -> list[int]:
    found = re.search(pattern, text)
    return [int(number) for number in found[1].split(",")] if found else []


def _commands(lowered: str) -> Iterator[tuple[tuple[Launch, ...], bool]]:
    """The launches of each command, and whether they are a batch."""
    lines = iter(re.findall(r"amp\.launch @.*", lowered))
    for first in lines:
        size = _numbers(r"amp\.batch = (\d+)", first)
        batch = [first, *(next(lines) for _ in range(sum(size) - 1))]
        launches = [
            Launch(line.split()[1][1:], *_numbers(r"\[(.*?)\]", line), *_numbers(r"block_rows = (\d+)", line) or [1])
            for line in batch
        ]
        yield tuple(launches), bool(size)


class Plan:
    def __init__(self, source: str, simulator: Simulator) -> None:
        lowered = run_tool("amp-opt", f"--amp-pipeline={OPTIONS}", given=source)
        self.commands = list(_commands(lowered))
        self.notes = [note for note in runtime.explain(source, OPTIONS)["commands"] if note["kind"] == "kernel"]
        self._simulator = simulator
        self._signatures: dict[str, str] = dict(re.findall(r"llvm\.func @(\w+)(.*)", lowered))
        header, *entries = re.split(r"(?m)^(?=\.visible \.entry)", run_tool("amp-translate", "--to-ptx", given=lowered))
        self.ptx = {name: header + entry for name, entry in zip(self._signatures, entries, strict=True)}
        batches = dict.fromkeys(self._members(launches) for launches, is_batch in self.commands if is_batch)
        self._batches = dict(zip(batches, (name for name in self.ptx if "amp_batch" in name), strict=True))
        self._load = functools.cache(lambda name: simulator.load(self.ptx[name], name))

    @staticmethod
    def _members(launches: tuple[Launch, ...]) -> tuple[str, ...]:
        return tuple(sorted({launch.kernel for launch in launches}))

    def function_of(self, launches: tuple[Launch, ...], is_batch: bool) -> str:
        if is_batch:
            return self._batches[self._members(launches)]
        return next(name for name in self.ptx if name.endswith(launches[0].kernel))

    def instructions(self, launches: tuple[Launch, ...], is_batch: bool) -> float:
        name = self.function_of(launches, is_batch)
        signature = self._signatures[name]
        shares = _numbers(r"shares = array<i64: (.*?)>", signature)
        threads = _numbers(r"reqntid = array<i32: (.*?)>", signature)[:2]
        total = 0.0
        for launch in dict.fromkeys(launches):
            member = self._members(launches).index(launch.kernel)
            x, y = launch.grid(*shares[2 * member : 2 * member + 2])
            sizes = [launch.rows, launch.columns, launch.block_rows]
            if is_batch:
                # A table of one record, searched for as long as the whole one would be.
                record = [0, member, x, y, *sizes, *[TENSOR_ADDRESS] * 256]
                self._simulator.write_table(record)
                arguments = [self._simulator.table.value, 1, len(record), len(launches).bit_length()]
            else:
                arguments = [TENSOR_ADDRESS] * signature.count("!llvm.ptr") + sizes
            blocks = {(2 * sample + 1) * x * y // (2 * _SAMPLED_BLOCKS) for sample in range(_SAMPLED_BLOCKS)}
            places = [(block, 0, x * y, 1) if is_batch else (block % x, block // x, x, y) for block in blocks]
            counts = [self._simulator.count_block(self._load(name), threads, [*arguments, *at]) for at in places]
            total += sum(counts) / len(counts) * x * y * launches.count(launch)
        return total


def measure(source: str, simulator: Simulator) -> Iterator[tuple[str, str, float, float, int, int]]:
    """For each large kernel: its name, its module, its bytes, its instructions a byte, its registers and its spills."""
    plan, seen = Plan(source, simulator), set()
    for command, note in zip(plan.commands, plan.notes, strict=True):
        if note["bytes"] >= LARGE_BYTES and command not in seen:
            seen.add(command)
            used = resources_of(plan.ptx[plan.function_of(*command)])
            per_byte = plan.instructions(*command) / note["bytes"]
            yield note["name"], note["module"], note["bytes"], per_byte, used.registers, used.spilled_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"of {', '.join(MODELS)}, or exported .mlir files")
    parser.add_argument("--simulator", type=Path, default=Path(__file__).parents[2] / "build" / "test" / "simulator")
    options = parser.parse_args()
    simulator = Simulator(options.simulator)
    rows: list[tuple[str, ...]] = [("", "kernel", "module", "MB", "instructions a byte", "registers", "bytes spilled")]
    fails = False
    for model in options.models:
        source = source_of(model) if model in MODELS else Path(model).read_text()
        for name, module, moved, per_byte, registers, spilled in measure(source, simulator):
            rows.append((model, name, module, f"{moved / 1e6:.0f}", f"{per_byte:.1f}", str(registers), str(spilled)))
            fails |= per_byte > MOST_PER_BYTE or spilled > 0
    print(markdown(rows))
    sys.exit(fails)


if __name__ == "__main__":
    main()
