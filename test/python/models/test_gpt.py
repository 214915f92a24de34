"""Hugging Face's GPT-2, unmodified."""

import copy
import re

import pytest
import torch
import transformers

import ampc
from benchmarks.workloads import gpt
from support import (
    DTYPES,
    assert_identical,
    compiled_gradients,
    cpu_autocast_gradients,
    eager_gradients,
    eager_step,
    relative_error,
    sgd_step,
    training_state,
)


def tiny_gpt(device, dropout=0.0):
    workload = gpt("tiny", dropout)
    return workload, workload.model.to(device), [x.to(device) for x in workload.batch]


def compile_workload(workload, **options):
    optimizer = workload.make_optimizer(workload.model.parameters())
    return ampc.compile_step(
        workload.loss_fn, workload.model, optimizer, max_grad_norm=workload.max_grad_norm, **options
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2"])
def test_gradients(opt_level, dtype, device):
    workload, model, batch = tiny_gpt(device)
    _, expected = eager_gradients(workload.loss_fn, model, batch)
    _, found = compiled_gradients(workload.loss_fn, model, batch, opt_level=opt_level, dtype=dtype)
    if opt_level == "O0":
        assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-4
    else:
        autocast = cpu_autocast_gradients(workload.loss_fn, model, batch, dtype)
        assert relative_error(found, expected) <= 1.5 * relative_error(autocast, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opt_level", ["O2", "O3"])
def test_training_follows_fp32(opt_level, dtype, device):
    workload, model, batch = tiny_gpt(device)
    twin = copy.deepcopy(model)
    optimizer, step = (
        workload.make_optimizer(twin.parameters()),
        compile_workload(workload, opt_level=opt_level, dtype=dtype),
    )
    start = workload.loss_fn(model, *batch).item()
    for _ in range(60):
        if not step(*batch).skipped:
            eager_step(workload.loss_fn, twin, optimizer, batch, max_grad_norm=workload.max_grad_norm)
    found, expected = (start - workload.loss_fn(trained, *batch).item() for trained in (model, twin))
    assert expected > 0.5
    assert found == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("dtype", DTYPES)
def test_training_through_an_overflow(dtype, device):
    workload, model, batch = tiny_gpt(device)
    _, expected = eager_gradients(workload.loss_fn, model, batch)
    autocast = cpu_autocast_gradients(workload.loss_fn, model, batch, dtype)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (workload.make_optimizer(side.parameters()) for side in (model, twin))
    step = ampc.compile_step(
        lambda model, factor, *batch: workload.loss_fn(model, *batch) * factor,
        model,
        optimizer,
        dtype=dtype,
        loss_scale="dynamic",
    )
    # The loss stays finite, but its scaled gradient fits neither type.
    usual, huge = torch.tensor([1, 1e36], device=device)
    start = workload.loss_fn(model, *batch).item()

    assert step(huge, *batch).skipped
    assert_identical(model.state_dict(), twin.state_dict())
    result = step(usual, *batch)
    assert (result.skipped, result.scale) == (False, 65536 / 2)
    share = 1 - optimizer.param_groups[0]["betas"][0]
    found = {name: optimizer.state[p]["exp_avg"] / share for name, p in model.named_parameters()}
    assert relative_error(found, expected) <= 1.5 * relative_error(autocast, expected)

    before = training_state(model, optimizer)
    assert step(huge, *batch).skipped
    assert_identical(training_state(model, optimizer), before)
    assert not any(step(usual, *batch).skipped for _ in range(4))
    for _ in range(5):
        eager_step(workload.loss_fn, twin, twin_optimizer, batch)
    found, expected = (start - workload.loss_fn(trained, *batch).item() for trained in (model, twin))
    assert found == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_default_configuration(attention, padded, device):
    """With the cache and every dropout on, as a pretrained model has them."""
    sizes = {"n_layer": 2, "n_embd": 24, "n_head": 3, "vocab_size": 53, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_implementation=attention)).to(device)
    tokens = torch.randint(53, (3, 13)).to(device)
    batch = transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})
    if padded:
        mask = torch.arange(13, device=device) >= torch.tensor([[0], [4], [9]], device=device)
        batch.update(attention_mask=mask.long(), labels=tokens.masked_fill(~mask, -100))
    step = sgd_step(lambda model, batch: model(**batch).loss, model, opt_level="O0")
    report = step.check(batch)
    assert max(report.parameter_errors.values()) < 1e-4, report
    ops = [line.partition(" loc(")[0] for line in step.ir().splitlines() if "amp.attention" in line]
    assert [("causal" in op, "mask" in op) for op in ops] == [(not padded, padded)] * 2 * (attention == "sdpa")


@pytest.mark.parametrize("dtype", DTYPES)
def test_fusion(dtype):
    workload, _, batch = tiny_gpt("cpu", dropout=0.1)
    step = compile_workload(workload, dtype=dtype)
    step(*batch)
    (train,) = re.findall(r"func\.func @train\(.*?\n  }", step.ir("amp-fuse"), re.DOTALL)
    assert train.count("amp.matmul ") == 3 * 9
    assert train.count("amp.flash_attention ") == train.count("amp.flash_attention_grad ") == 2
    assert train.count("amp.launch ") <= 77
