"""NVIDIA's assembler on every kernel of the workloads. Nothing runs, so the real size costs little."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from ampc._step.standalone import exported_module
from benchmarks.workloads import WORKLOADS, gpt
from support import sgd_step

TOOLS = Path(__file__).parents[3] / "build" / "bin"


def run(*command, text=""):
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


@functools.cache
def source_of(size, dtype):
    workload = gpt(size, dropout=0.1)
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(
        workload.loss_fn, workload.model, optimizer, dtype=dtype, max_grad_norm=workload.max_grad_norm
    )
    return exported_module(step._loop, workload.batch)[0]


def compile_gpt(size, dtype, options):
    source = source_of(size, {"f16": torch.float16, "bf16": torch.bfloat16}[dtype])
    return run(TOOLS / "amp-opt", f"--amp-pipeline=dtype={dtype} {options}", text=source).stdout


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("size", ["tiny", "gpu"])
def test_no_kernel_spills(size, target, dtype, tmp_path):
    assert spills_of(compile_gpt(size, dtype, f"target={target}"), target, tmp_path) == {}


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_no_kernel_spills_in_fp8(target, tmp_path):
    compiled = compile_gpt("gpu", "bf16", f"target={target} fp8=true fp8-size=256")
    assert "amp.scaled_matmul" in compiled
    assert spills_of(compiled, target, tmp_path) == {}


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("name", ["text", "acoustic", "detector", "parser"])
def test_the_other_workloads_with_sizes_that_vary(name, tmp_path):
    workload = WORKLOADS[name]("cpu", dropout=0.1)
    step = ampc.compile_step(workload.loss_fn, workload.model, workload.make_optimizer(workload.model.parameters()))
    open_dims = 1 if name == "detector" else 3 if name == "parser" else 2
    for tensor in workload.batch:
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim()))[:open_dims])
    step._planned(workload.batch, "")
    source, sizes = step._loop.whole.latest
    assert sizes
    options = f"--amp-pipeline=target=sm_90{sizes}"
    spills = spills_of(run(TOOLS / "amp-opt", options, text=source).stdout, "sm_90", tmp_path)
    # A known limit, which docs/kernels.md states.
    assert len(spills) <= (5 if name == "detector" else 0), spills


@pytest.mark.skipif(not (shutil.which("ptxas") and shutil.which("nvdisasm")), reason="needs ptxas and nvdisasm")
def test_large_kernels_are_under_the_instruction_limit(tmp_path, request, monkeypatch):
    model = nn.Sequential(nn.Linear(8, 3072), nn.GELU(), nn.Linear(3072, 8), nn.Linear(8, 50257, bias=False))
    step = sgd_step(lambda model, x, labels: F.cross_entropy(model(x), labels), model)
    batch = torch.zeros(16384, 8), torch.zeros(16384, dtype=torch.long)
    (tmp_path / "step.mlir").write_text(exported_module(step._loop, batch)[0])
    monkeypatch.setenv("PATH", str(TOOLS), prepend=":")
    monkeypatch.chdir(TOOLS.parents[1] / "python")
    # A process of its own, since it loads the simulator's driver under the real one's name.
    simulator = f"--simulator={request.config.invocation_params.dir / request.config.getoption('simulator')}"
    table = run(sys.executable, "-m", "benchmarks.instructions", tmp_path / "step.mlir", simulator).stdout
    counts = [float(line.split("|")[5]) for line in table.splitlines()[2:]]
    # GELU, the cross-entropy with its gradient, and GELU's gradient. A count under 3 would have missed a loop.
    assert len(counts) == 3
    assert all(3 < count <= 8 for count in counts), table


def spills_of(lowered, target, tmp_path):
    ptx = run(TOOLS / "amp-translate", "--to-ptx", text=lowered).stdout
    (tmp_path / "step.ptx").write_text(ptx)
    report = run("ptxas", "-v", f"--gpu-name={target}", tmp_path / "step.ptx", "-o", tmp_path / "step.cubin").stderr
    local_bytes = dict(re.findall(r"properties for (\w+)\s+(.*)", report))
    assert len(local_bytes) == ptx.count(".entry ") > 0
    none = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    return {name: found for name, found in local_bytes.items() if found != none}


def test_one_launch_updates_every_parameter_in_place():
    planned = compile_gpt("gpu", "bf16", "target=sm_90 stop-after=amp-plan-memory")
    parameters = set(re.findall(r"amp\.state parameter (@\S+)", planned))
    update = re.findall(r"amp\.launch .*", planned.partition("amp.publish")[2].partition("return")[0])
    placed = []
    for start, launch in enumerate(update):
        if size := re.search(r"amp\.batch = (\d+)", launch):
            placed.append(set(re.findall(r"@[^\s,\]]+", " ".join(update[start : start + int(size[1])]))))
    assert len(parameters) == 148
    assert any(parameters <= states for states in placed)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_dropout_masks_kernel(target, tmp_path):
    ptx = TOOLS.parent / "lib" / "Runtime" / "CUDA" / "DropoutMaskKernel.ptx"
    report = run("ptxas", f"-arch={target}", "-v", ptx, "-o", tmp_path / "kernel.cubin").stderr
    assert " 0 bytes spill stores" in report
