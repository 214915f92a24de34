"""The benchmark: every contender does the same work, and the figures follow from the rounds."""

import dataclasses
import functools
import json
import re
from xml.etree import ElementTree

import pytest
import torch

import ampc
from benchmarks import attention_plans, compare, floor, plans
from benchmarks.chart import chart
from benchmarks.contenders import CONTENDERS, forget_programs
from benchmarks.ratios import Ratio, paired_ratio
from benchmarks.results import Result, summary
from benchmarks.rounds import Timing
from benchmarks.stock import STOCK_WORKLOADS, lora, model_loss, padded_tokens
from benchmarks.workloads import Workload, adamw, gpt


def test_contenders_make_the_same_updates():
    def losses(contender):
        torch.manual_seed(0)
        step = CONTENDERS[contender](gpt("tiny", 0.0))
        try:
            return torch.tensor([float(step()) for _ in range(5)])
        finally:
            forget_programs()

    expected = losses("eager")
    assert expected[-1] < expected[0] - 0.1
    for contender in ("autocast", "ampc", "ampc-amp"):
        torch.testing.assert_close(losses(contender), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", STOCK_WORKLOADS)
def test_a_stock_workload_is_padded_and_has_eagers_gradients(name):
    workload = STOCK_WORKLOADS[name]("tiny", 0.1)
    optimizer = workload.make_optimizer(workload.model.train().parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, opt_level="O0", fullgraph=True)
    report = step.check(*workload.batch)
    assert report, report
    assert report.tolerance == 1e-4
    assert workload.batch[-1].float().mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(("contender", "frozen"), [("eager", torch.float32), ("autocast", torch.bfloat16)])
def test_a_peer_holds_frozen_weights_in_the_type_that_it_multiplies(contender, frozen):
    workload = lora("tiny", 0.1)
    CONTENDERS[contender](workload)
    assert {(x.requires_grad, x.dtype) for x in workload.model.parameters()} == {(True, torch.float32), (False, frozen)}


def test_torch_compile_sees_the_model_and_its_loss_as_one_graph(monkeypatch):
    graphs, compile_function = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend=backend))
    CONTENDERS["compile"](gpt("tiny", 0.1))()
    assert len(graphs) == 1


def test_ratios_are_to_the_peer_with_the_best_median():
    timings = [
        Timing("eager", 1, 9, 8, [10, 400, 500], None, 800),
        Timing("compile", 40, 9, 8, [210, 190, 200], 4, 250),
        Timing("ampc-backend", 6, 9, 8, [168, 152, 160], 3, 300),
        Timing("ampc", 5, 9, 8, [105, 900, 100], 2, 200),
    ]
    result = Result("<gpt>", timings, matrix_flops=10**10, peak_flops=2e11)
    assert [row["speed_over_best_peer"] for row in result.rows()] == [0.475, 1, 1.25, 2]
    speeds = [Ratio(2, None), Ratio(1.25, None), None]
    assert list(result.ratios().values()) == [*speeds, 2.1, 0.25, 0.8, 1.2, 0.125, 0.5]
    cells = [cell.strip() for cell in result.table().splitlines()[5].split("|")[1:-1]]
    assert cells == ["ampc", "105.0", "100.0 to 900.0", "2.00", "2.10", "200", "5.0", "2.0", "9.000", "8.000"]
    slower = dataclasses.replace(result, timings=[*timings[:3], Timing("ampc", 5, 9, 8, [420, 380, 400])])
    assert re.search(r"\| speed / best peer +\| +2\.00 \| +0\.50 \| +1\.00 \|", summary([result, slower]))
    bars = ElementTree.fromstring(chart([result], "a CPU")).findall("{*}rect[@x]")
    assert [int(bar.get("width")) for bar in bars] == [440, 352, 231]


@pytest.mark.parametrize(("rounds", "ranks"), [(5, None), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (41, (14, 28))])
def test_an_interval_has_the_ranks_of_the_sign_test(rounds, ranks):
    assert paired_ratio(range(rounds, 0, -1), [1] * rounds).interval == ranks


def test_rounds_go_on_while_a_ratio_is_uncertain_but_not_for_shared_drift():
    drift = [100 + 37 * index % 90 for index in range(9)]

    def is_resolved(ours):
        return compare.is_resolved([Timing("eager", 1, 9, 8, drift[: len(ours)]), Timing("ampc", 1, 9, 8, ours)])

    assert is_resolved([time / 2 for time in drift])
    assert not is_resolved([time / 2 for time in drift[:8]])
    assert not is_resolved([70] * 9)


def test_the_floor_counts_both_passes_of_a_recurrent_layer():
    rnn = torch.nn.LSTM(3, 5)
    workload = Workload(rnn, torch.optim.SGD, lambda model, x: model(x)[0].sum(), (torch.randn(7, 2, 3),))
    # The input and the first hidden state need no gradient.
    assert floor.matrix_flops(workload) == 2 * 2 * 20 * (2 * 7 * 3 + (3 * 7 - 1) * 5)


def test_the_floor_heeds_a_convolutions_groups():
    layer, x = torch.nn.Conv1d(6, 6, 3, groups=6), torch.randn(2, 6, 7, requires_grad=True)
    assert (
        floor.matrix_flops(Workload(layer, torch.optim.SGD, lambda model, x: model(x).sum(), (x,)))
        == 3 * 2 * 2 * 5 * 18
    )


def test_a_plan_needs_no_device():
    assert "amp.matmul" in plans.source_of("gpt", "tiny")


def test_a_second_shape_is_planned_from_the_module_that_a_step_runs():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    bert = attention_plans.SUBJECTS["bert"]
    subject = dataclasses.replace(bert, make_config=functools.partial(bert.make_config, **sizes), rows=4, steps=24)
    source, options = attention_plans.module_of(subject, attention_plans.FORMS["padded-new-length"])
    assert set(re.findall(r"\bs\d+=(\d+)", options)) == {"4", "24"}
    assert "target=sm_90" in options

    model = subject.make_model(subject.make_config(attention_probs_dropout_prob=0.0)).train()
    step = ampc.compile_step(model_loss, model, adamw(model.parameters()), max_grad_norm=1.0)
    for rows, steps in ((4, 24), (3, 16)):
        tokens, mask = padded_tokens(9, rows, steps)
        step(tokens, torch.randint(2, (rows,)), mask)
    assert source == step._loop.whole.latest[0]


def test_a_run_writes_every_round(tmp_path, capsys):
    path = tmp_path / "results.json"
    compare.main(
        ["gpt", "--size", "tiny", "--rounds", "2", "--steps", "1", "--json", str(path), "--contenders", "ampc"]
    )
    document = json.loads(path.read_text())
    (result,) = document["workloads"]["gpt"]
    assert document["version"] == 1
    assert len(result["rounds_ms"]) == 2
    assert result["last_loss"] < result["first_loss"]
    assert result["speed_over_best_peer"] is None
    assert result["warm_first_step_seconds"] > 0
    assert result["peak_mib"] is not None
    assert 0 < document["floors"]["gpt"]["ms"] < result["median_ms"]
    assert f"{result['median_ms']:.3f}" in capsys.readouterr().out


def test_an_untuned_peer_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=r"the peers need clang\+\+-22"):
        compare.main(["--size", "tiny", "--contenders", "autocast"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["t6"], "no workload is named t6"), (["--rounds", "0"], "at least 1"), (["--json", "."], "must name a file")],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        compare.main(arguments)
    assert message in capsys.readouterr().err
