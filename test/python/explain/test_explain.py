"""`step.explain()`, as text and as a page."""

import copy
import re
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import ampc
from support import assert_identical, classify, make_batch, mlp, sgd_step, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def count(self, tag, kind):
        return sum(name == tag and attributes.get("class") == kind for name, attributes in self.tags)


def test_the_text_has_types_kernels_and_memory(device, capsys):
    step = sgd_step(classify, mlp(device), precision={"4": torch.float32})
    step(*make_batch(device))
    report = step.explain(full=True)
    text = capsys.readouterr().out
    assert text == f"{report}\n"
    assert re.search(r"\n  0 +support\.py:\d+ +matmul +bf16 +bf16 +matrix operands and results are 16-bit\n", text)
    assert re.search(r"\n  4 +support\.py:\d+ +matmul +f32 +f32 +pinned to f32\n", text)
    assert report.narrow_share == pytest.approx(7 / 12)
    assert [(each.kind, each.name) for each in report.commands] == [
        (each.kind, each.name) for each in step.profile(*make_batch(device), quiet=True).commands
    ]
    weights = 4 * (7 * 13 + 13 + 13 * 5 + 5)
    sizes = {part.part: (part.bytes, part.fp32_bytes) for part in report.memory}
    assert (sizes["weights"], sizes["16-bit weights"]) == ((weights, weights), (0, 0))


def test_activations_take_less_memory_than_in_fp32():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(8)))
    step = sgd_step(lambda model, x: model(x).mean(), model)
    step(torch.randn(1024, 64))
    arena = step.explain(quiet=True).memory[0]
    assert 0.4 < arena.bytes / arena.fp32_bytes < 0.65


def test_the_exponents_are_those_of_eager_pytorch(device):
    model, x = nn.Linear(8, 200, bias=False).to(device), torch.randn(200, 8).to(device) * 50
    step = sgd_step(lambda model, x: model(x).square().mean(), model, lr=0.0, dtype=torch.float16, loss_scale=32)
    step(x)
    activation, gradient = step.explain(quiet=True)._histograms
    y = model(x).detach()
    for spread, expected in ((activation, y), (gradient, 32 * 2 * y / y.numel())):
        exponents = expected.abs().log2()
        assert spread.top == pytest.approx(exponents.max().item(), abs=1e-3)
        for exponent, count in spread.counts.items():
            share = (exponents.floor() == exponent).float().mean().item()
            assert count / sum(spread.counts.values()) == pytest.approx(share, abs=0.02)


def test_the_page_stands_alone_and_keeps_names_as_text(device, tmp_path):
    name = "<script>é&\"'"
    model, batch = nn.ModuleDict({name: mlp(device, dropout=0.2, norm=True)}), make_batch(device)
    step = sgd_step(lambda model, *batch: classify(model[name], *batch), model, loss_scale="dynamic")
    for index in range(5):
        step(*(spoiled(batch) if index in (1, 2) else batch))
    before = copy.deepcopy((model.state_dict(), step.state_dict()["controls"]))
    report = step.explain(quiet=True)
    report.save(tmp_path / "report.html")
    assert_identical((model.state_dict(), step.state_dict()["controls"]), before)

    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert report._repr_html_() in text
    page = Page(text)
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert {f"{name}.0", f"{name}.4 matmul", "non-finite in fp32 too", "2 of 5"} <= set(page.words)
    assert (page.count("circle", "skip"), page.count("path", "top")) == (2, 4)


def test_before_the_first_call():
    step = sgd_step(classify, mlp("cpu"))
    with pytest.raises(ampc.Error, match="call the step"):
        step.explain()
    step.check(*make_batch("cpu"))
    assert "No batch was profiled" in step.explain(quiet=True)._repr_html_()


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("way", ["compile_forward", "torch.compile"])
def test_the_compiled_share_of_other_ways_in(way):
    def predict(model, x):
        return model(x).double() @ table

    model, table = torch.nn.Linear(4, 6), torch.randn(6, 12, dtype=torch.float64)
    if way == "compile_forward":
        compiled, arguments = ampc.compile_forward(model, predict), []
    else:
        compiled, arguments = torch.compile(predict, backend="ampc", options={"opt_level": "O2"}), [model]
    for _ in range(2):
        assert ampc.explain(compiled, *arguments, torch.randn(5, 4), quiet=True).compiled_share == 0.25


def assert_within_two_screens(report):
    lines = str(report).splitlines()
    assert len(lines) <= 80
    assert max(map(len, lines)) <= 120


def summary(report):
    """The text before the first table, on one line."""
    return " ".join(" ".join(str(report).split("\n\n")[:3]).split())


def test_repeated_layers_share_a_row_and_an_exception_has_its_own(capsys):
    model = nn.ModuleDict({"h": nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(10)))})
    step = sgd_step(lambda model, x: model.h(x).sum(), model, precision={"h.6": torch.float32})
    step(torch.randn(4, 8))
    report = step.explain()
    text = capsys.readouterr().out
    assert text == f"{report}\n"
    assert re.search(r"\n  h\.\{0-5,7-9\}\.0 +\S+ +matmul +9 +90\.0% +bf16 +bf16\n", text)
    assert re.search(r"\n  h\.6\.0 +\S+ +matmul +1 +10\.0% +f32 +f32\n +why: pinned to f32\n", text)
    assert re.search(r"Compiled 100% .* one program 16-bit 90\.0% .* Memory .* To act on: .*h\.6\.0", summary(report))
    assert len(report.matrix_ops) == 10
    full = str(step.explain(quiet=True, full=True))
    assert all(f"\n  h.{index}.0 " in full for index in range(10))

    words = " ".join(Page(report._repr_html_()).words[1:])
    assert words.startswith(summary(report).replace("on: -", "on"))


def test_a_model_that_does_not_fold_stays_within_two_screens():
    names = [f"{'a_long_name_' * 12}{first}{second}" for first in "abcdefgh" for second in "abcdefgh"]
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in names})
    with torch.no_grad():
        for name in names[:12]:
            model[name].weight.mul_(1e4)

    def loss_fn(model, x):
        return sum(layer(x).tanh().mean() for layer in model.values())

    pinned = dict.fromkeys(names[-20:], torch.float32)
    step = sgd_step(loss_fn, model, dtype=torch.float16, loss_scale=1, precision=pinned)
    x = torch.randn(3, 4) * 100
    step(x)
    step(*spoiled([x]))
    report = step.explain(quiet=True)
    assert_within_two_screens(report)
    assert "NaN or infinity in batch[0]" in summary(report)
    assert str(report).count("more rows") == 3
    assert all(name in str(step.explain(quiet=True, full=True)) for name in names)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("first_use", ["__call__", "check"])
def test_a_step_in_many_pieces(first_use):
    def loss_fn(model, x):
        for _ in range(50):
            x = model(x).tanh()
            x = x if x.sum() < 1e9 else -x
        return (x.double() @ torch.ones(4, 200, dtype=torch.float64)).mean()

    step = sgd_step(loss_fn, nn.Linear(4, 4))
    getattr(step, first_use)(torch.randn(3, 4))
    report = step.explain(quiet=True)
    assert_within_two_screens(report)
    assert report.compiled_share == 0.5
    assert re.search(r"Compiled 50\.0% .* in 50 pieces.* To act on: .* at test_explain\.py:\d+: ", summary(report))


def test_a_plain_step_asks_for_nothing_and_o0_for_16_bits():
    for opt_level, advice in ("O2", "Nothing to act on."), ("O0", 'opt_level="O2"'):
        step = sgd_step(classify, mlp("cpu"), opt_level=opt_level)
        step(*make_batch("cpu"))
        assert advice in summary(step.explain(quiet=True))


def test_the_lines_that_pytorch_ran_are_named():
    def run():
        return head(body(torch.randn(5, 4)))

    body, head = ampc.compile_forward(nn.Linear(4, 6)), nn.Linear(6, 12)
    report = ampc.explain(run, quiet=True)
    assert_within_two_screens(report)
    assert f"test_explain.py:{run.__code__.co_firstlineno + 1} (75.0%)" in summary(report)
    assert "operands and results are 16-bit" in str(ampc.explain(run, quiet=True, full=True))
