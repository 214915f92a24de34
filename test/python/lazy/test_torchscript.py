"""Scripted and traced code is compiled with the rest. Later releases of PyTorch keep its entry points private."""

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import Tensor, nn
from torch.jit._script import script
from torch.jit._trace import trace

import ampc

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(3, 4, 1, bias=False) for _ in range(2))
        self.norm, self.out = nn.BatchNorm2d(4), nn.Linear(4, 2)

    def forward(self, image: Tensor, gain: float = 2.0) -> Tensor:
        levels = [F.avg_pool2d(image, 2), image]
        x, outputs = torch.zeros(1, device=image.device, dtype=image.dtype), {"none": image}
        for index, layer in enumerate(self.lateral):
            _, _, height, width = levels[index].size()
            if index > 0:
                x = F.interpolate(x, size=(height, width), mode="bilinear", align_corners=False)
            x = x + layer(levels[index])
            levels[index] = F.relu(x.clone(), inplace=True)
        while len(levels) < 4:
            levels.append(self.norm(levels[-1]) * gain)
        outputs["top"] = levels[-1] + levels[0].mean()
        for name, level in outputs.items():
            if name == "top":
                x = level * torch.tensor([1.5], dtype=image.dtype, device=image.device)
        return self.out(x.flatten(2).amax(-1))


class Counting(Pyramid):
    def __init__(self):
        super().__init__()
        self.calls, self.sizes = 0, [1]

    def forward(self, image: Tensor) -> Tensor:
        self.calls += 1
        self.sizes.append(image.size(0))
        return self.out(image.flatten(1)[:, :4]) * self.calls / len(self.sizes)


def train(make_step, model, device, **options):
    step = make_step(
        lambda model, x: model(x).square().mean(), model, torch.optim.SGD(model.parameters(), 0.01), **options
    )
    return [step(torch.randn(size, 3, 6, 6).to(device)).loss for size in (3, 2, 4)], dict(model.state_dict())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", [lambda model, x: script(model), trace], ids=["script", "trace"])
def test_it_compiles_whole(convert, device):
    def loop(make_step):
        model = convert(Pyramid().to(device), torch.randn(2, 3, 6, 6).to(device))
        return train(make_step, model, device, fullgraph=True)

    assert_loops_agree(loop)


def test_one_that_keeps_state_is_left_to_torchscript():
    with pytest.warns(ampc.FallbackWarning, match="TorchScript"):
        assert_loops_agree(lambda make_step: train(make_step, script(Counting()), "cpu"))


def test_its_errors_are_torchscripts():
    unit = torch.jit.CompilationUnit("def half(x, n: int = 2):\n  assert x.dim() == n, 'bad rank'\n  return x / 2\n")
    for arguments, error, message in [
        ((3,), torch.jit.Error, "bad rank"),
        (("two",), RuntimeError, "Expected a value"),
    ]:
        with pytest.raises(error, match=message):
            ampc.compile_forward(nn.Linear(2, 2), lambda model, x, n: unit.half(model(x), n))(
                torch.ones(1, 2), *arguments
            )
