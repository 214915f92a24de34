"""An export carries the step's schedule and its symbolic sizes to `amp-run`."""

import copy
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import simulator
import torch
import torch.nn.functional as F
from command_line import amp_run, run_tool, trained, weights_in
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import ampc
from support import assert_identical, classify, mlp

ROWS = 8
RUN = "exported", "x.npy", "labels.npy", "--no-shuffle"
SCHEDULERS = {
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda k: min(1, k / 4)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=12),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [3]
    ),
}


@pytest.fixture(autouse=True)
def batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, labels = torch.randn(4 * ROWS, 7), torch.randint(5, (4 * ROWS,))
    x[2 * ROWS] = torch.nan
    np.save("x.npy", x.numpy())
    np.save("labels.npy", labels.numpy())
    return list(zip(x.split(ROWS), labels.split(ROWS), strict=True))


def scheduled(model, kind):
    first, *others = model.parameters()
    optimizer = torch.optim.AdamW([{"params": [first], "lr": torch.tensor(0.05)}, {"params": others}], 0.01, eps=1e-4)
    return optimizer, SCHEDULERS[kind](optimizer)


def scheduled_step(kind="warm-up", **options):
    model = mlp("cpu")
    optimizer, scheduler = scheduled(model, kind)
    return ampc.compile_step(classify, model, optimizer, scheduler=scheduler, **options), model, scheduler


@pytest.mark.parametrize(("kind", "device"), [*((kind, "cpu") for kind in SCHEDULERS), ("one cycle", "cuda")])
def test_amp_run_follows_the_schedule_as_eager_does_and_a_skip_holds_it(kind, device, batches):
    step, model, _ = scheduled_step(kind, opt_level="O0")
    step.export("exported", *batches[0], updates=20)
    environment = os.environ | {"LD_LIBRARY_PATH": str(simulator.BUILT)}
    state = trained(*RUN, "--epochs", 3, "--device", device, env=environment)
    twin = copy.deepcopy(model)
    optimizer, scheduler = scheduled(twin, kind)
    for batch in [*batches[:2], batches[3]] * 3:
        optimizer.zero_grad()
        classify(twin, *batch).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(weights_in(state, twin), dict(twin.state_dict()), rtol=1e-3, atol=1e-4)


def test_a_schedule_goes_on_from_the_export_and_from_a_checkpoint(batches):
    step, model, scheduler = scheduled_step("one cycle", accumulate=2)
    for batch in (*batches[:2], batches[3]):
        step(*batch)
    before = copy.deepcopy((scheduler.state_dict(), scheduler.optimizer.state_dict()["param_groups"]))
    rate = scheduler.optimizer.param_groups[0]["lr"]
    step.export("exported")
    assert (scheduler.state_dict(), scheduler.optimizer.state_dict()["param_groups"]) == before
    assert scheduler.optimizer.param_groups[0]["lr"] is rate
    trained(*RUN, "--steps", 6)
    state = trained(*RUN, "--steps", 13, "--resume")
    for index in range(13):
        step(*batches[index % 4])
    assert_identical(weights_in(state, model), dict(model.state_dict()))


def test_traced_optimizers_follow_their_own_schedules_at_another_batch_size(batches):
    def optimizers_for(model):
        first, *others = model.parameters()
        optimizers = [torch.optim.RAdam([first], eps=1e-4), torch.optim.Adagrad(others, 0.05, eps=1e-4)]
        cycle = lr_scheduler.OneCycleLR(optimizers[0], 0.1, total_steps=12)
        return optimizers, [cycle, SCHEDULERS["warm-up"](optimizers[1])]

    twin = copy.deepcopy(model := mlp("cpu"))
    optimizers, schedulers = optimizers_for(model)
    batch = [tensor[:3] for tensor in batches[0]]
    for tensor in batch:
        torch._dynamo.mark_dynamic(tensor, 0)
    ampc.compile_step(classify, model, optimizers, scheduler=schedulers, opt_level="O0").export("exported", *batch)
    state = trained(*RUN, "--epochs", 3, "--sizes", f"batch={ROWS}")
    optimizers, schedulers = optimizers_for(twin)
    for batch in [*batches[:2], batches[3]] * 3:
        twin.zero_grad()
        classify(twin, *batch).backward()
        for each in (*optimizers, *schedulers):
            each.step()
    torch.testing.assert_close(weights_in(state, twin), dict(twin.state_dict()), rtol=1e-3, atol=1e-4)


def test_resuming_a_finished_run_reports_no_loss(batches):
    scheduled_step()[0].export("exported", *batches[0], updates=4)
    trained(*RUN)
    assert amp_run(*RUN, "--checkpoint", "run.safetensors", "--resume").strip() == "step 4/4, no batch was run"


def test_a_run_beyond_the_schedule_is_refused_before_it_starts(batches):
    scheduled_step()[0].export("exported", *batches[0], updates=2)
    assert "3 updates to go, but the exported schedule has only 2" in amp_run(*RUN, "--steps", 3, status=1)
    assert trained(*RUN, "--steps", 2)["param_groups[1]:lr:schedule"].shape == (0,)
    resume = "--steps", 4, "--resume"
    assert "only 0 left" in amp_run(*RUN, *resume, "--checkpoint", "run.safetensors", status=1)
    state = trained(*RUN, *resume, "--lr", 0.25)
    assert (state["param_groups[1]:lr"], state["amp-run:steps"]) == (0.25, 4)
    assert not [name for name in state if name.endswith(":schedule")]


def test_a_scheduler_that_the_step_lacks_trains_at_no_rate_of_zero(batches):
    model = mlp("cpu")
    step = ampc.compile_step(classify, model, scheduled(model, "warm-up")[0])
    with pytest.warns(UserWarning, match="scheduler that compile_step was not given"):
        step.export("exported", *batches[0])
    assert "the saved learning rate is 0" in amp_run(*RUN, status=1)


def test_a_scheduler_that_changes_the_rule_is_refused(batches):
    class EndsDecay(lr_scheduler.StepLR):
        def get_lr(self):
            self.optimizer.param_groups[0]["weight_decay"] = 0.1 * (self.last_epoch < 3)
            return super().get_lr()

    model = mlp("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    step = ampc.compile_step(classify, model, optimizer, scheduler=EndsDecay(optimizer, 99))
    with pytest.raises(ampc.Error, match="Pass updates=3"):
        step.export("exported", *batches[0])
    assert optimizer.param_groups[0]["weight_decay"] == 0.1
    step.export("exported", *batches[0], updates=3)
    assert load_file("exported/state.safetensors")["param_groups[0]:lr:schedule"].shape == (3,)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.places = nn.Parameter(torch.randn(12, 8))

    def forward(self, tokens):
        rows, length = tokens.shape
        x = (self.embed(tokens) + self.places[:length]).view(rows, length, 2, 4).transpose(1, 2)
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(x.transpose(1, 2).reshape(rows * length, 8))


def tag(model, tokens, labels):
    return F.cross_entropy(model(tokens), labels.flatten(), reduction="sum") / len(tokens)


def tokens(*shape):
    return torch.randint(11, shape), torch.randint(11, shape)


def tagger_step(loss_fn=tag):
    model = Tagger()
    return ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), 0.05), opt_level="O0"), model


def assert_trains_as_eager(model, rows, length, *options, loss_fn=tag):
    data, twin = tokens(2 * rows, length), copy.deepcopy(model)
    np.save("x.npy", data[0].numpy())
    np.save("labels.npy", data[1].numpy())
    state = trained(*RUN, *options, name=f"{rows}x{length}.st")
    optimizer = torch.optim.SGD(twin.parameters(), 0.05)
    for batch in zip(*(tensor.split(rows) for tensor in data), strict=True):
        optimizer.zero_grad()
        loss_fn(twin, *batch).backward()
        optimizer.step()
    torch.testing.assert_close(weights_in(state, twin), dict(twin.state_dict()), rtol=1e-4, atol=1e-5)


def test_sizes_that_have_varied_stay_open():
    step, model = tagger_step()
    for shape in [(4, 4), (4, 6), (1, 6), (4, 4)]:
        step(*tokens(*shape))
    step.export("exported")
    assert_trains_as_eager(model, 4, 4)
    assert_trains_as_eager(model, 7, 11, "--sizes", "batch=7,length=11")
    assert "the sizes do not meet $require(length <= 12)" in amp_run(*RUN, "--sizes", "length=13", status=1)
    run_tool("amp-opt", "exported/model.mlir")


def test_a_marked_size_stays_open_and_no_other_does():
    (step, model), batch = tagger_step(), tokens(4, 4)
    for tensor in batch:
        torch._dynamo.mark_dynamic(tensor, 0)
    step.export("exported", *batch)
    assert_trains_as_eager(model, 3, 4, "--sizes", "batch=3")
    assert 'no size named "length". It has: batch' in amp_run(*RUN, "--sizes", "length=4", status=1)


@pytest.fixture
def row_counter():
    """An export whose buffer `seen` counts how often it has had each of 12 rows."""

    def count(model, rows):
        model.seen.add_((rows == torch.arange(12)).sum(0))
        return model(rows.float()).mean()

    model, rows = nn.Linear(1, 1), torch.arange(12)[:, None]
    model.register_buffer("seen", torch.zeros(12))
    np.save("rows.npy", rows.numpy())
    torch._dynamo.mark_dynamic(batch := rows[:3], 0)
    ampc.compile_step(count, model, torch.optim.SGD(model.parameters(), 0.01)).export("exported", batch)
    return "exported", "rows.npy", "--resume"


@pytest.mark.parametrize("order", [("--seed", 5), ("--no-shuffle",)])
def test_a_resumed_run_keeps_its_order_and_sizes(row_counter, order):
    options = *order, "--sizes", "batch=2"
    trained(*row_counter, *options, "--steps", 2)
    assert_identical(
        trained(*row_counter, "--steps", 9), trained(*row_counter, *options, "--steps", 9, name="whole.st")
    )


def test_a_resumed_run_with_other_options_takes_each_example_once_in_an_epoch(row_counter):
    def refusal(*options):
        return amp_run(*row_counter, *options, "--checkpoint", "run.safetensors", status=1)

    trained(*row_counter, "--seed", 5, "--sizes", "batch=2", "--steps", 8)
    for order in ("--seed", 6), ("--no-shuffle",):
        assert "within an epoch that began with --seed 5" in refusal(*order, "--epochs", 3)
    assert "has reached epoch 2, but the run ends with epoch 1" in refusal()
    assert "has reached step 8, but the run ends with step 7" in refusal("--steps", 7)
    state = trained(*row_counter, "--sizes", "batch=4", "--epochs", 2)
    assert (state["seen"].tolist(), state["amp-run:steps"]) == ([2] * 12, 10)
    state = trained(*row_counter, "--seed", 6, "--sizes", "batch=6", "--epochs", 4)
    assert (state["seen"].tolist(), state["amp-run:steps"]) == ([4] * 12, 14)
    trained(*row_counter, "--steps", 15)
    np.save("rows.npy", np.arange(18)[:, None])
    assert "has 18 rows, but had 12" in amp_run(*row_counter, "--epochs", 5, "--checkpoint", "run.safetensors")


@pytest.mark.parametrize(("skipped", "least"), [(1, 3), (4, 6)])
def test_a_size_that_shrinks_stays_open_above_its_least_value(skipped, least):
    def predict(model, x, labels):
        return tag(model, x[:, :-skipped], labels[:, skipped:])

    (step, model), batch = tagger_step(predict), tokens(4, 8)
    for tensor in batch:
        torch._dynamo.mark_dynamic(tensor, 1)
    step.export("exported", *batch)
    for length in least, 11:
        assert_trains_as_eager(model, 4, length, "--sizes", f"length={length}", loss_fn=predict)
    assert f"$require({least} <= length)" in amp_run(*RUN, "--sizes", f"length={least - 1}", status=1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda loss, rows: loss * rows**-0.5, r"test_export.py:\d+ passes .*, which no formula gives"),
        (lambda loss, rows: loss.square() if rows % 2 else loss, "at batch=5 the loss function makes other calls"),
        (lambda loss, rows: loss * torch.from_numpy(np.float32([rows])), "other tensors from outside the batch"),
    ],
)
def test_a_size_that_python_uses_otherwise_is_fixed(change, reason):
    (step, _), batch = tagger_step(lambda model, x, y: change(tag(model, x, y), len(x))), tokens(4, 3)
    for tensor in batch:
        torch._dynamo.mark_dynamic(tensor, 0)
    with pytest.warns(UserWarning, match=f"takes only this batch's shapes: .*{reason}"):
        step.export("exported", *batch)
    assert "$" not in Path("exported/model.mlir").read_text()


def test_names_that_look_like_symbols_are_left_alone(batches):
    model = nn.ModuleDict({f"s{index}": nn.Linear(7, 7, bias=False) for index in range(100)})
    loss_fn = lambda model, x: sum(layer.weight.sum() for layer in model.values()) * x.mean()  # noqa: E731
    torch._dynamo.mark_dynamic(x := batches[0][0], 0)
    with warnings.catch_warnings(action="error"):
        ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters())).export("exported", x)
    assert load_file("exported/state.safetensors").keys() >= model.state_dict().keys()


def test_an_assert_on_the_batch_or_a_weight_is_checked_in_every_step(batches):
    # pytest would rewrite an assert in this file.
    source = "def f(m, x, y):\n assert m[0].bias.max() < 100\n assert not x.isnan().any()\n return classify(m, x, y)"
    model, scope = mlp("cpu"), {"classify": classify}
    exec(compile(source, "losses.py", "exec"), scope)
    ampc.compile_step(scope["f"], model, torch.optim.SGD(model.parameters(), 0.1)).export("exported", *batches[0])
    amp_run(*RUN, "--steps", 2)
    assert "an assert on a tensor failed" in amp_run(*RUN, "--steps", 3, status=1)
