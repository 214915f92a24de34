"""Convolutions, and the norms that go with them."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import (
    DTYPES,
    assert_same_weights,
    check_function,
    compiled_gradients,
    eager_gradients,
    eager_step,
    relative_error,
    sgd_step,
)


def conv(name, **settings):
    return functools.partial(getattr(F, name), **settings)


CONVOLUTIONS = {
    "1d": (conv("conv1d", padding=2, dilation=2), (2, 3, 11), (5, 3, 3), (5,)),
    "1d_unbatched": (conv("conv1d", stride=3), (3, 11), (5, 3, 2)),
    "1d_same_uneven": (conv("conv1d", padding="same"), (2, 3, 9), (4, 3, 4), (4,)),
    "2d": (conv("conv2d", padding=1), (2, 3, 7, 6), (5, 3, 3, 3), (5,)),
    "2d_strided": (conv("conv2d", stride=(2, 3), padding=(3, 0)), (2, 3, 10, 11), (4, 3, 5, 2)),
    "2d_pointwise": (conv("conv2d", stride=2), (2, 9, 6, 6), (7, 9, 1, 1), (7,)),
    "2d_grouped": (conv("conv2d", groups=2, dilation=(1, 2)), (2, 6, 7, 8), (4, 3, 3, 3), (4,)),
    "2d_depthwise": (conv("conv2d", groups=19, padding=1, stride=2), (2, 19, 7, 7), (19, 1, 3, 3), (19,)),
    "2d_multiplier": (conv("conv2d", groups=3), (1, 3, 5, 5), (6, 1, 2, 2)),
    "2d_whole": (conv("conv2d"), (1, 1, 3, 3), (1, 1, 3, 3)),
    "3d": (conv("conv3d", stride=(1, 2, 1), padding=1), (2, 2, 4, 5, 3), (3, 2, 3, 2, 3), (3,)),
    "transposed_1d": (conv("conv_transpose1d", stride=2, padding=1), (2, 3, 6), (3, 4, 4), (4,)),
    "transposed_2d": (conv("conv_transpose2d", stride=2, output_padding=1, groups=2), (2, 4, 3, 4), (4, 3, 3, 3), (6,)),
    "transposed_far": (conv("conv_transpose1d", dilation=3, output_padding=2, padding=1), (2, 3, 6), (3, 4, 2)),
    "transposed_3d": (conv("conv_transpose3d", stride=2), (1, 2, 2, 3, 2), (2, 3, 2, 2, 3), (3,)),
}
NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "batch_plain": lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    "batch_cumulative": lambda: nn.BatchNorm2d(8, momentum=None),
    "batch_evaluating": lambda: nn.BatchNorm2d(8).eval(),
    "batch_frozen": lambda: nn.BatchNorm2d(8).eval().requires_grad_(False),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "local_response": lambda: nn.LocalResponseNorm(3),
    "weight": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3)),
    "weight_whole": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1), dim=None),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 8, 3)),
    **{mode: lambda mode=mode: nn.Conv2d(8, 8, 3, padding=2, padding_mode=mode) for mode in ("reflect", "circular")},
}


def wave(model, x):
    y = model(x)
    return (y * torch.arange(y.numel(), device=y.device).sin().reshape(y.shape)).tanh().mean()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, device):
    function, *shapes = CONVOLUTIONS[name]
    check_function(function, [torch.randn(shape) for shape in shapes], device)


@pytest.mark.parametrize("name", NORMS)
def test_three_updates_through_a_norm(name, device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), NORMS[name](), nn.SiLU(), nn.Conv2d(8, 2, 1)).to(device)
    twin, step = copy.deepcopy(model), sgd_step(wave, model, opt_level="O0")
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for x in torch.randn(3, 4, 3, 8, 7).to(device):
        step(x)
        eager_step(wave, twin, optimizer, [x])
    assert_same_weights(model, twin)


def test_batch_norm_far_from_zero(device):
    x = torch.randn(64, 8, 20, 20, dtype=torch.float64) + 1000
    model = nn.BatchNorm2d(8).to(device)
    step = sgd_step(lambda model, x: ((y := model(x)).sin().mean(), y), model, opt_level="O0")
    expected = F.batch_norm(x.float().double(), None, None, training=True)
    assert relative_error(step(x.float().to(device)).extras.cpu(), expected) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
def test_sixteen_bits(opt_level, dtype, device):
    layers = [nn.Conv2d(3, 18, 3, 2), nn.Tanh(), nn.Conv2d(18, 18, 3, groups=18), nn.ConvTranspose2d(18, 5, 2, 2)]
    model, batch = nn.Sequential(*layers).to(device), [torch.randn(4, 3, 15, 15).to(device)]
    _, expected = eager_gradients(wave, model, batch)
    _, found = compiled_gradients(wave, model, batch, opt_level=opt_level, dtype=dtype)
    assert 1e-5 < relative_error(found, expected) < 2 * torch.finfo(dtype).eps


def test_activations_stay_channels_last(device):
    block = [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)]
    model = nn.Sequential(*block, *copy.deepcopy(block), nn.AdaptiveAvgPool2d(1)).to(device)
    step = sgd_step(wave, model)
    step(torch.randn(5, 8, 6, 6).to(device))
    assert len(re.findall(r"amp\.transpose .* -> tensor<5x", step.ir("amp-assign-precision"))) == 1
