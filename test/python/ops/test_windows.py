"""Pooling, resizing and padding."""

import pytest
import torch
import torch.nn.functional as F

from support import check_function

LINE, IMAGE, VOLUME = (2, 3, 11), (2, 3, 9, 8), (1, 2, 5, 6, 4)
WINDOWS = {
    "max_1d": (lambda x: (F.max_pool1d(x, 3, 2, 1, 2), F.max_pool1d(x[0], 11)), LINE),
    "max_2d": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, (2, 3), ceil_mode=True)), IMAGE),
    "max_ties": (lambda x: F.max_pool2d(x.relu().clamp(max=0.5) + (x - x.detach()), 3, 1, return_indices=True), IMAGE),
    "max_3d": (lambda x: F.max_pool3d(x, 2, return_indices=True), VOLUME),
    "max_wide": (lambda x: F.max_pool2d(x, 7, 1, 3), IMAGE),
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), 3, 2, 0, (9, 8)), IMAGE),
    "average_1d": (lambda x: F.avg_pool1d(x, 4, 3, 2, True), LINE),
    "average_2d": (lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3)), IMAGE),
    "average_3d": (lambda x: F.avg_pool3d(x, (2, 3, 1), padding=(1, 1, 0)), VOLUME),
    "power": (lambda x: F.lp_pool2d(x, 2, 2), IMAGE),
    "adaptive_average": (lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (4, 3), (None, 13))], IMAGE),
    "adaptive_max": (lambda x: (*F.adaptive_max_pool2d(x, (4, 3), True), F.adaptive_max_pool2d(x, 1)), IMAGE),
    "adaptive_1d": (lambda x: (F.adaptive_avg_pool1d(x, 4), F.adaptive_max_pool1d(x, 1)), LINE),
    "adaptive_3d": (lambda x: (F.adaptive_avg_pool3d(x, 3), F.adaptive_max_pool3d(x, 2)), VOLUME),
    "nearest": (lambda x: [F.interpolate(x, scale_factor=scale) for scale in (2, 1.7, 0.4)], IMAGE),
    "nearest_sized": (lambda x: [F.interpolate(x, (13, 5), mode=mode) for mode in ("nearest", "nearest-exact")], IMAGE),
    "linear": (lambda x: F.interpolate(x, 17, mode="linear"), LINE),
    "bilinear": (lambda x: [F.interpolate(x, scale_factor=scale, mode="bilinear") for scale in (2, 1.3, 0.5)], IMAGE),
    "corners": (lambda x: [F.interpolate(x, size, mode="bilinear", align_corners=True) for size in (14, 1)], IMAGE),
    "from_one": (lambda x: F.interpolate(x[..., :1, :1], 5, mode="bilinear"), IMAGE),
    "trilinear": (lambda x: F.interpolate(x, (7, 3, 8), mode="trilinear"), VOLUME),
    "bicubic": (lambda x: F.interpolate(x, (12, 5), mode="bicubic"), IMAGE),
    "antialias": (lambda x: [F.interpolate(x, 4, mode=m, antialias=True) for m in ("bilinear", "bicubic")], IMAGE),
    "area": (lambda x: F.interpolate(x, 4, mode="area"), IMAGE),
    **{
        mode: (lambda x, mode=mode: (F.pad(x, (2, 1, 0, 3), mode), F.pad(x[0], (3, -1), mode)), IMAGE)
        for mode in ("reflect", "replicate", "circular")
    },
    "pad_3d": (lambda x: [F.pad(x, (1, 2, 3, 0, 1, 1), mode) for mode in ("reflect", "replicate")], VOLUME),
    "unfold": (lambda x: F.unfold(x, (3, 2), (1, 2), 1, (2, 1)), IMAGE),
    "fold": (lambda x: F.fold(x, (4, 5), 2), (2, 8, 12)),
    "sliding": (lambda x: (x.unfold(2, 4, 3), x.unfold(1, 2, 1)), LINE),
    "shuffle": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), (2, 8, 4, 6)),
    "grid": (lambda x, at: F.grid_sample(x, at * 0.6, align_corners=False), IMAGE, (2, 4, 5, 2)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name, device):
    function, *shapes = WINDOWS[name]
    check_function(function, [torch.randn(shape) for shape in shapes], device)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "axes"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)])
def test_sampling_on_pixels_and_borders(mode, axes, padding, device):
    """These sizes put the grid's eighths on pixels, borders and mirrors, with no rounding."""

    def sample(x, grid):
        return [
            F.grid_sample(image, grid, mode, padding, align_corners)
            for image, align_corners in ((x, True), (x[..., 1:, 1:], False))
        ]

    grid = torch.randint(-20, 21, (2, *(3, 4, 7)[-axes:], axes)) / 8
    check_function(sample, [torch.randn(2, 3, *(2, 5, 9)[-axes:]), grid], device)
