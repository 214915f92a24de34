import copy
import re

import pytest
import torch
from torch import nn

import ampc
from support import assert_identical, classify, make_batch, mlp, sgd_step, training_state


def test_commands_have_their_work_and_their_line(device, capsys):
    def loss_fn(model, x):
        return model(x).square().mean()

    step = sgd_step(loss_fn, nn.Linear(8, 16, bias=False).to(device), opt_level="O0")
    with pytest.raises(ampc.Error, match="profile needs a batch"):
        step.profile()
    profile = step.profile(torch.randn(32, 8).to(device))
    products = [(each.flops, each.bytes, each.source) for each in profile.commands if each.kind == "matmul"]
    line = loss_fn.__code__.co_firstlineno + 1
    assert products == [(2 * 32 * 8 * 16, 4 * (32 * 8 + 8 * 16 + 32 * 16), f"{__file__}:{line}")] * 2
    assert profile.seconds == sum(each.seconds for each in profile.commands) > 0
    text = capsys.readouterr().out
    assert re.search(rf"\n  test_profile\.py:{line} +matmul +2 .* 7\.0 KiB .* 1\.64e-05", text)
    assert "(the update)" in text


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_a_profile_changes_nothing(device, level):
    start, batches = mlp(device, dropout=0.3, norm=True), [make_batch(device) for _ in range(5)]

    def train(profiles):
        torch.manual_seed(1)
        model = copy.deepcopy(start)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scale = ampc.LossScale(init=4, growth_interval=1)
        options = {"opt_level": level, "dtype": torch.float16, "loss_scale": scale, "accumulate": 2}
        step = ampc.compile_step(classify, model, optimizer, scheduler=scheduler, **options)
        for batch in batches:
            if profiles:
                step.profile(*batches[0], quiet=True)
            step(*batch)
        return training_state(model, optimizer), step.state_dict()["controls"]

    assert_identical(train(profiles=True), train(profiles=False))
