"""`step.explain()`, as text and as a page."""

import copy
import re
from html.parser import HTMLParser

import pytest
import torch
from support import assert_identical, classify, make_batch, mlp, sgd_step, spoiled
from torch import nn

import ampc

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
    report = step.explain()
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
    model, x = nn.Linear(8, 200, bias=False).to(device), torch.randn(200, 8, device=device) * 50
    step = sgd_step(lambda model, x: model(x).square().mean(), model, lr=0.0, dtype=torch.float16, loss_scale=32)
    step(x)
    activation, gradient = step.explain(quiet=True)._spreads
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
