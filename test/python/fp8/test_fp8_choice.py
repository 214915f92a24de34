"""Which products take FP8: by their size, by `precision=`, and by what the probe measures."""

import copy
import os

import numpy as np
import pytest
import simulator
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from command_line import trained
from torch import nn

import ampc
from benchmarks.stock import padded_tokens
from support import (
    DTYPES,
    assert_identical,
    call,
    compiled_gradients,
    eager_gradients,
    in_pieces,
    relative_error,
    sgd_step,
    through_a_file,
    training_state,
)

E4M3 = torch.float8_e4m3fn
pytestmark = [
    pytest.mark.filterwarnings("ignore::ampc.OverflowWarning"),
    pytest.mark.filterwarnings("error:.*the probe failed"),
]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.second(self.first(x).tanh()).tanh()).float(), labels)


def make_batch(device, rows=64):
    return torch.randn(rows, 64).to(device), torch.randint(64, (rows,)).to(device)


def with_faint_features(batch):
    """Under one scale for the whole input, the weight's gradient for these features is lost."""
    x, labels = batch
    return torch.cat([x[:, :32], x[:, 32:] / 2**20], 1), labels


def with_an_outlier_that_cancels(model, batch):
    """Two large features carry a small difference, which 4 digits cannot hold under any scale."""
    x, labels = batch[0].clone(), batch[1]
    x[:, :2] += 12 * torch.randn_like(x[:, :1])
    model.first.weight.detach()[:, :2] = torch.tensor([0.5, -0.5])
    return x, labels


def choices(step):
    return {op.module: op.fp8 for op in step.explain(quiet=True).matrix_ops}


@pytest.mark.parametrize(
    ("options", "rows", "expected"),
    [
        ({}, 64, ("", "", "")),
        ({"fp8": True}, 64, ("", "", "")),
        ({"fp8": 64}, 64, ("tensor", "tensor", "")),
        ({"fp8": 64}, 63, ("", "", "")),
        ({"fp8": 64, "opt_level": "O0"}, 64, ("", "", "")),
        ({"fp8": 64, "precision": {"first": torch.bfloat16, "head": E4M3}}, 64, ("", "tensor", "tensor")),
        ({"precision": {"*": E4M3, "second": torch.float32}}, 8, ("tensor", "", "tensor")),
    ],
)
def test_size_and_precision_decide_and_logits_keep_their_digits(options, rows, expected):
    step = sgd_step(call, Network(), **options)
    step(*make_batch("cpu", rows))
    assert tuple(choices(step).values()) == expected


def test_a_product_whose_sizes_all_reach_1024_takes_fp8_by_default():
    step = sgd_step(lambda model, x: model(x).square().mean(), nn.Linear(1024, 1024), fp8=True)
    step(torch.randn(1024, 1024))
    assert step.explain(quiet=True).fp8_share == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp8": 0}, "fp8 must be True, False, or the least size"),
        ({"fp8": "yes"}, "fp8 must be"),
        ({"precision": {"first": torch.float8_e5m2}}, "torch.float32, torch.bfloat16 or torch.float8_e4m3fn"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(ampc.Error, match=message):
        sgd_step(call, Network(), **options)


def gradients_by_step(model, batch, dtype):
    return compiled_gradients(call, model, batch, dtype=dtype, fp8=16)[1]


def gradients_in_pieces(model, batch, dtype):
    with pytest.warns(ampc.FallbackWarning):
        return compiled_gradients(in_pieces, model, batch, dtype=dtype, fp8=16)[1]


def gradients_by_backend(model, batch, dtype):
    torch.compiler.reset()
    (torch.compile(model, backend="ampc", options={"dtype": dtype, "fp8": 16})(*batch) * 1024).backward()
    return {name: p.grad / 1024 for name, p in model.named_parameters()}


WAYS = pytest.mark.parametrize("way", [gradients_by_step, gradients_in_pieces, gradients_by_backend])


@WAYS
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_network_has_the_error_of_fp8_and_no_more(way, dtype, device):
    model, batch = Network().to(device), make_batch(device)
    expected = eager_gradients(call, model, batch)[1]
    assert 0.03 < relative_error(way(model, batch, dtype)["first.weight"], expected["first.weight"]) < 0.12


@WAYS
def test_faint_features_have_their_gradients_at_the_first_step(way, device):
    model, batch = Network().to(device), with_faint_features(make_batch(device))
    expected = eager_gradients(call, model, batch)[1]["first.weight"][:, 32:]
    unrepaired = compiled_gradients(call, model, batch, fp8=16, repair=False)[1]
    assert relative_error(unrepaired["first.weight"][:, 32:], expected) > 0.5
    assert relative_error(way(model, batch, torch.bfloat16)["first.weight"][:, 32:], expected) < 0.12


@pytest.mark.parametrize("column", [0, 101, 299])
def test_one_faint_feature_among_hundreds_keeps_its_gradient(column, device):
    def loss_fn(model, x):
        return model(x).square().mean()

    model, x = nn.Linear(300, 32).to(device), torch.randn(64, 300, device=device)
    x[:, column] /= 1e6
    found, expected = compiled_gradients(loss_fn, model, [x], fp8=16)[1], eager_gradients(loss_fn, model, [x])[1]
    assert 0.02 < relative_error(found["weight"][:, column], expected["weight"][:, column]) < 0.12


def test_products_that_the_probe_has_no_room_to_measure_stay_in_16_bits():
    def loss_fn(model, x):
        return model(x).square().mean()

    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 128), nn.Linear(128, 64))
    x, options = torch.randn(1024, 64), {"fp8": 16, "precision": {"4": E4M3}}
    with pytest.raises(ampc.Error, match="the least that would do") as refusal:
        sgd_step(loss_fn, model, memory_budget=2, **options)(x)
    step = sgd_step(loss_fn, model, memory_budget=int(str(refusal.value).split()[-1]), **options)
    with pytest.warns(ampc.OverflowWarning) as said:
        assert not step(x).skipped
    assert "the probe failed" in str(said[0].message)
    assert choices(step) == {"0": "off", "3": "off", "4": "tensor"}
    assert "could not be measured. Remedy: returned the op to 16 bits" in str(step.overflows[0])


def test_evaluation_takes_fp8_too(device):
    model, x = nn.Linear(64, 64).to(device), make_batch(device)[0]
    assert 0.02 < relative_error(ampc.compile_forward(model, fp8=16)(x), model(x)) < 0.05


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_outlier_that_cancels_returns_its_product_alone_to_16_bits(dtype, device):
    model = Network().to(device)
    batch = with_an_outlier_that_cancels(model, make_batch(device))
    step = sgd_step(call, model, dtype=dtype, fp8=16)
    with pytest.warns(ampc.OverflowWarning, match=r"rounding: the matmul in first .* in FP8 .*to 16 bits"):
        step(*batch)
    assert step.state_dict()["repairs"] == {"first#0": "no-fp8"}
    assert choices(step) == {"first": "off", "second": "tensor", "head": ""}


def test_precision_overrides_the_probe():
    model = Network()
    batch = with_an_outlier_that_cancels(model, make_batch("cpu"))
    step = sgd_step(call, model, precision={"first": E4M3})
    step(*batch)
    assert step.explain(quiet=True).matrix_ops[0].operand_type == "fp8"


def test_a_product_whose_user_magnifies_its_error_stays_in_16_bits(device):
    def loss_fn(model, x, goal):
        return F.mse_loss(model["fitted"](x), goal) + model["other"](x).square().mean() / 1e4

    model = nn.ModuleDict({"fitted": nn.Linear(64, 64), "other": nn.Linear(64, 64)}).to(device)
    x = make_batch(device)[0]
    batch = x, (model["fitted"](x) + 0.05 * torch.randn_like(x)).detach()
    step = sgd_step(loss_fn, model, fp8=16)
    step(*batch)
    assert choices(step)["fitted"] == "off"


def test_a_product_that_drifts_moves_to_row_scales_and_then_to_16_bits(device):
    model = Network().to(device)
    step = sgd_step(call, model, lr=0.0, fp8=16)
    found = []
    for number in range(129):
        batch = make_batch(device)
        if number > 8:
            batch = with_an_outlier_that_cancels(model, batch)
        step(*(with_faint_features(batch) if number else batch))
        found.append(step.state_dict()["repairs"].get("first#0"))
    assert found == [None] * 8 + ["row-scales"] * 120 + ["no-fp8"]


def test_a_batch_that_brings_a_product_up_to_the_size_is_probed():
    step = sgd_step(call, Network(), fp8=64)
    step(*make_batch("cpu", 16))
    step(*with_faint_features(make_batch("cpu")))
    assert step.state_dict()["repairs"] == {"first#0": "row-scales"}


def train_where_one_rank_alone_comes_to_fp8(rank, device, options):
    model = Network().to(device)
    step = sgd_step(call, model, fp8=64, process_group=dist.group.WORLD, fullgraph=True, **options)
    for rows in [(16, 16), (16, 64), (64, 16), (64, 64)]:
        step(*with_faint_features(make_batch(device, rows[rank])))
    return {event.step for event in step.overflows}, choices(step), model.first.weight.detach().cpu()


@pytest.mark.parametrize("options", [{}, {"accumulate": 4}, {"shard": True}], ids=str)
def test_ranks_probe_together_when_one_of_them_must(options, on_both):
    first, second = on_both(train_where_one_rank_alone_comes_to_fp8, options)
    assert first[:2] == second[:2] == ({1}, {"first": "rows", "second": "tensor", "head": ""})
    assert_identical(first[2], second[2])


def test_a_resumed_run_has_the_same_choices_and_the_same_bits(device):
    def start():
        model = copy.deepcopy(initial)
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, ampc.compile_step(call, model, optimizer, fp8=16)

    initial = Network().to(device)
    batches = [with_faint_features(make_batch(device)), *(make_batch(device) for _ in range(9))]
    whole, resumed = start(), start()
    for batch in batches[:3]:
        whole[2](*batch)
    for ours, theirs in zip(resumed, whole, strict=True):
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    for batch in batches[3:]:
        whole[2](*batch)
        resumed[2](*batch)
    assert choices(resumed[2])["first"] == "rows"
    assert_identical(training_state(*resumed[:2]), training_state(*whole[:2]))


def test_the_explanation_gives_each_choice_with_its_errors(tmp_path):
    model = Network()
    step = sgd_step(call, model, lr=0.0, fp8=16)
    step(*with_an_outlier_that_cancels(model, make_batch("cpu")))
    report = step.explain(quiet=True)
    first, second, head = report.matrix_ops
    assert first.fp8_error > 0.1 > second.fp8_error > 0.02
    assert 0.04 < second.fp8_gradient_error < 0.1
    assert head.fp8_error is None
    assert report.fp8_share == pytest.approx(1 / 3)
    assert "in 1 of 2 products that could take it" in str(report)
    report.save(tmp_path / "page.html")
    assert f"{first.fp8_error:.1%}" in (tmp_path / "page.html").read_text()


def test_a_check_allows_for_fp8():
    step = sgd_step(call, Network(), fp8=16)
    report = step.check(*make_batch("cpu"))
    assert report
    assert report.gradient_error > 0.03
    assert "the same step at O0" in str(report)
    assert "FP8" in str(report)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_an_export_trains_in_fp8_with_its_repairs(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batch = Network(), with_faint_features(make_batch("cpu"))
    np.save("x.npy", batch[0].numpy())
    np.save("labels.npy", batch[1].numpy())
    step = sgd_step(call, model, lr=1.0, fp8=16)
    step(*batch)
    step.export("exported", *batch)
    expected = eager_gradients(call, model, batch)[1]["first.weight"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(simulator.BUILT)}
    state = trained("exported", "x.npy", "labels.npy", "--no-shuffle", "--device", where, env=environment)
    found = model.first.weight - state["first.weight"]
    assert 0.03 < relative_error(found, expected) < 0.12
    assert not found[:, 32:].eq(0).all(0).any()


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_stock_transformer_on_a_padded_batch_stays_near_fp32(family, device):
    def loss_fn(model, tokens, mask):
        return model(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss

    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 256}
    config = getattr(transformers, f"{family}Config")(vocab_size=97, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    batch = [x.to(device) for x in padded_tokens(97, 3, 27)]
    expected = eager_gradients(loss_fn, model, batch)[1]
    assert relative_error(compiled_gradients(loss_fn, model, batch, fp8=32)[1], expected) < 0.12
    step = sgd_step(loss_fn, model, fp8=32)
    step(*batch)
    assert step.explain(quiet=True).fp8_share > 0.7
