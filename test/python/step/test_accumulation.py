"""Accumulation windows whose calls differ, or that end early."""

import copy

import pytest
import torch
from eager_loop import assert_loops_agree
from torch import nn

import ampc
from support import assert_identical, classify, make_batch, mlp, sgd_step, spoiled, through_a_file


def batch_on(device):
    return [x.to(device) for x in make_batch("cpu")]


@pytest.mark.parametrize(
    "options", [{}, {"opt_level": "O2", "dtype": torch.float16, "loss_scale": 64, "tolerance": 0.02}]
)
def test_a_micro_batch_with_no_labels_keeps_its_window(options, device):
    def make_loop(make_step):
        model = mlp(device)
        step = make_step(classify, model, accumulate=2)
        for is_ignored in (True, False, False, True):
            x, labels = batch_on(device)
            loss = step(x, labels.fill_(-100) if is_ignored else labels).loss
            assert loss.isnan() == is_ignored
        return model.state_dict()

    assert_loops_agree(make_loop, **options)


def test_micro_batches_may_use_different_parameters(device):
    def make_loop(make_step):
        model = nn.ModuleDict({"trunk": nn.Linear(7, 7)} | {head: mlp("cpu", norm=True) for head in "abc"}).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        options = {"accumulate": 2, "max_grad_norm": 0.5, "scheduler": scheduler}
        step = make_step(lambda m, head, x, labels: classify(m[head], m.trunk(x), labels), model, optimizer, **options)
        losses = [step(head, *batch_on(device)).loss for head in "aaabbabbabaa"]
        return losses, model.state_dict(), len(optimizer.state)

    assert_loops_agree(make_loop)


def test_freezing_within_a_window(device):
    def make_loop(make_step):
        model = mlp(device)
        step = make_step(classify, model, accumulate=2)
        for is_trained in (False, True, True, False, False, False):
            model[0].requires_grad_(is_trained)
            step(*batch_on(device))
        return model.state_dict()

    assert_loops_agree(make_loop)


def test_flush_applies_the_mean_of_a_short_window(device):
    def make_loop(make_step):
        model = mlp(device, norm=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = make_step(classify, model, optimizer, accumulate=4, max_grad_norm=0.6, scheduler=scheduler)
        for count in (6, 4, 1):
            for _ in range(count):
                step(*batch_on(device))
            step.flush()
        return model.state_dict(), scheduler.last_epoch

    assert_loops_agree(make_loop)


def test_flush_skips_a_spoiled_window(device):
    model, batch = mlp(device, norm=True), make_batch(device)
    step, before = sgd_step(classify, model, accumulate=4), copy.deepcopy(model.state_dict())
    assert step.flush() is None
    step(*batch), step(*spoiled(batch))
    assert step.flush().skipped
    assert_identical(model.state_dict(), before)
    step(*batch)
    assert step.flush().grad_norm > 0


def counting(model, x, labels):
    model.count = model.count + 1
    return classify(model, x, labels)


def test_a_skip_takes_back_the_buffers_of_its_window_even_after_a_resume(device):
    def start():
        model = mlp(device, norm=True)
        model.register_buffer("count", torch.zeros((), device=device))
        return model, sgd_step(counting, model, accumulate=3)

    (model, step), resumed, batch = start(), start(), make_batch(device)
    before = copy.deepcopy(model.state_dict())
    step(*batch), step(*batch)
    assert (model.count, model[1].num_batches_tracked) == (2, 2)
    for part, saved in zip(resumed[::-1], through_a_file([step.state_dict(), model.state_dict()]), strict=True):
        part.load_state_dict(saved)
    for each_model, each_step in ((model, step), resumed):
        assert each_step(*spoiled(batch)).skipped
        assert_identical(each_model.state_dict(), before)


def test_a_window_of_version_2_goes_on(device):
    """There the model held its buffers as they were before the window, and the step their running values."""
    model, batch = mlp(device, norm=True), make_batch(device)
    twin, step = copy.deepcopy(model), sgd_step(classify, model, accumulate=2)
    step(*batch)
    controls = {name: x for name, x in step.state_dict()["controls"].items() if not name.endswith(":backup")}
    controls |= {f"{name}:staged": buffer.cpu().clone() for name, buffer in model.named_buffers()}
    old = {"format": "ampc.step", "version": 2, "accumulate": 2, "scheduler_is_due": False, "repairs": {}}
    loaded, resumed = sgd_step(classify, twin, accumulate=2), sgd_step(classify, twin, accumulate=2)
    loaded.load_state_dict(old | {"controls": controls})
    resumed.load_state_dict(loaded.state_dict())
    step(*batch), resumed(*batch)
    assert_identical(twin.state_dict(), model.state_dict())


def test_a_grad_scalers_rule_is_kept():
    def new_step():
        return sgd_step(classify, mlp("cpu"), dtype=torch.float16)

    first, second, batch = new_step(), new_step(), make_batch("cpu")
    first.load_state_dict(torch.amp.GradScaler("cpu", 4.0, 4.0, growth_interval=2).state_dict())
    assert [first(*batch).scale for _ in range(3)] == [4, 4, 16]
    second.load_state_dict(through_a_file(first.state_dict()))
    assert [second(*batch).scale for _ in range(2)] == [16, 64]
    with pytest.raises(ampc.Error, match="growth_factor"):
        second.load_state_dict(first.state_dict() | {"rule": first.state_dict()["rule"] | {"growth_factor": 0.5}})
