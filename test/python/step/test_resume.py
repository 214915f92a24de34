"""Checkpoints."""

import itertools

import pytest
import torch

import ampc
from support import assert_identical, classify, make_batch, mlp, sgd_step, spoiled, through_a_file, training_state


class Run:
    def __init__(self, device, seed, opt_level="O2", defers=False):
        torch.manual_seed(seed)
        self.model = mlp(device, dropout=0.3, norm=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.step = ampc.compile_step(
            classify,
            self.model,
            self.optimizer,
            opt_level=opt_level,
            dtype=torch.float16,
            loss_scale=ampc.LossScale(init=16, growth_interval=4),
            accumulate=2,
            scheduler=self.scheduler,
        )
        if defers:
            # As on a GPU, where a call returns before its status is known.
            self.step._loop.model.session.trainer.is_asynchronous = True

    def train(self, batches):
        results = [self.step(*batch) for batch in batches]
        return torch.tensor([[float(result.loss), result.scale, result.skipped] for result in results]).nan_to_num()

    def save(self, order=("model", "optimizer", "scheduler", "step")):
        return {name: through_a_file(getattr(self, name).state_dict()) for name in order}

    def load(self, checkpoint):
        for name, state in through_a_file(checkpoint).items():
            getattr(self, name).load_state_dict(state)

    def assert_continues(self, batches, history, final):
        assert_identical(self.train(batches), history)
        assert_identical(training_state(self.model, self.optimizer), final)


@pytest.fixture
def batches(device):
    return [spoiled(make_batch(device)) if index == 2 else make_batch(device) for index in range(16)]


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
def test_resume_is_exact_at_any_call(opt_level, batches, device):
    run, checkpoints, history = Run(device, 0, opt_level), [], []
    for batch in batches:
        checkpoints.append(run.save())
        history.append(run.train([batch]))
    history, final = torch.cat(history), training_state(run.model, run.optimizer)
    assert history[:, 1].unique().tolist() == [16, 32]

    # The first is loaded before any call, and the others into a step that has run.
    resumed = Run(device, 1, opt_level)
    for position in (9, 0, 1, 3, 8):
        resumed.load(checkpoints[position])
        resumed.assert_continues(batches[position:], history[position:], final)


@pytest.mark.parametrize("defers", [False, True])
def test_order_of_saving_does_not_matter(defers, batches, device):
    straight = Run(device, 0)
    history, final = straight.train(batches), training_state(straight.model, straight.optimizer)
    run = Run(device, 0, defers=defers)
    start = run.save()
    for order in itertools.permutations(("optimizer", "scheduler", "step")):
        run.load(start)
        for batch in batches[:6]:
            run.step(*batch)
        checkpoint = run.save((*order, "model"))
        run.assert_continues(batches[6:], history[6:], final)
        run.load(checkpoint)
        run.assert_continues(batches[6:], history[6:], final)


def test_state_survives_a_step_that_has_not_run(batches, device):
    run, idle = Run(device, 0), Run(device, 1)
    run.train(batches[:5])
    idle.step.load_state_dict(run.step.state_dict())
    assert_identical(idle.step.state_dict()["controls"], run.step.state_dict()["controls"])


def test_bad_state_changes_nothing(batches, device):
    run = Run(device, 0)
    run.train(batches[:1])
    good = run.step.state_dict()
    run.train(batches[1:2])
    before = run.step.state_dict()

    def with_control(name, value):
        return good | {"controls": good["controls"] | {name: value}}

    for state, message in [
        (run.optimizer.state_dict(), "does not come from"),
        (None, "does not come from"),
        (good | {"version": 4}, "version 4"),
        (good | {"controls": {}}, "incomplete"),
        (good | {"accumulate": 3}, "accumulate=2"),
        (with_control("other.weight:accumulated", torch.zeros(3)), "other.weight"),
        (with_control("0.weight:accumulated", torch.zeros(3)), r"shape \(13, 7\)"),
        (with_control("amp:scale", torch.tensor(0.0)), "loss scale is 0"),
    ]:
        with pytest.raises(ampc.Error, match=message):
            run.step.load_state_dict(state)
        assert_identical(run.step.state_dict()["controls"], before["controls"])


def test_dropout_follows_the_seed(device):
    model, batch = mlp(device, dropout=0.5), make_batch(device)

    def losses(seed):
        torch.manual_seed(seed)
        step = sgd_step(classify, model, lr=0.0)
        return [float(step(*batch).loss) for _ in range(3)]

    first = losses(1)
    assert losses(1) == first
    assert len({*first, *losses(2**64 - 1)}) == 6
