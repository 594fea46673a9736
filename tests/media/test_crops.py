import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from aioloader.media.image import turned
from aioloader.media.parts import Crop, CropOptions, as_stored

sides = st.integers(1, 5_000)
DRAWS = 4_000
SHAPES = [
    (500, 375, (0.08, 1), (3 / 4, 4 / 3)),
    (200, 900, (0.08, 1), (3 / 4, 4 / 3)),
    (900, 100, (0.5, 1), (3 / 4, 4 / 3)),
    (640, 480, (0.2, 0.4), (0.5, 3)),
]


def by_the_definition(width, height, scale, ratio):
    """Top, left, height and width: ten tries at a uniform area and a log-uniform shape, then the centre."""
    for _ in range(10):
        area = width * height * np.interp(torch.rand(()), (0, 1), scale)
        shape = math.exp(np.interp(torch.rand(()), (0, 1), np.log(ratio)))
        across, down = round((area * shape) ** 0.5), round((area / shape) ** 0.5)
        if across <= width and down <= height:
            return int(torch.randint(height - down + 1, ())), int(torch.randint(width - across + 1, ())), down, across
    shape = np.clip(width / height, *ratio)
    across, down = (width, round(width / shape)) if shape >= width / height else (round(height * shape), height)
    return (height - down) // 2, (width - across) // 2, down, across


def by_torchvision(width, height, scale, ratio):
    transforms = pytest.importorskip("torchvision.transforms")
    return transforms.RandomResizedCrop.get_params(torch.empty(0, height, width), scale, ratio)


@pytest.mark.slow
@pytest.mark.parametrize("reference", [by_the_definition, by_torchvision])
@pytest.mark.parametrize(("width", "height", "scale", "ratio"), SHAPES)
def test_random_crops_are_distributed_as_random_resized_crops(reference, width, height, scale, ratio):
    torch.manual_seed(0)
    theirs = np.array([reference(width, height, scale, ratio) for _ in range(DRAWS)])
    options = CropOptions(224, "random", scale=scale, ratio=ratio)
    crops = [options.choose(width, height, seed) for seed in range(DRAWS)]
    ours = np.array([(crop.top, crop.left, crop.bottom - crop.top, crop.right - crop.left) for crop in crops])

    def measures(top, left, down, across):
        return top, left, down, across, down * across, across / down, top + down, left + across, top - left

    for one, other in zip(measures(*ours.T), measures(*theirs.T), strict=True):
        assert ks_2samp(one, other, method="asymp").statistic < 0.045


def test_half_are_flipped_whatever_their_box():
    crops = [CropOptions(8, "random", flip=True).choose(500, 375, seed) for seed in range(DRAWS)]
    flips = np.array([crop.flip for crop in crops])
    assert flips.mean() == pytest.approx(0.5, abs=0.03)
    assert np.abs(np.corrcoef(flips, np.array([crop[:4] for crop in crops]).T)[0, 1:]).max() < 0.06
    assert [crop[:4] for crop in crops[:50]] == [CropOptions(8, "random").choose(500, 375, n)[:4] for n in range(50)]


def test_a_seed_keeps_its_crop():
    assert CropOptions(224, "random", flip=True).choose(500, 375, 0) == Crop(95, 10, 241, 132, 224, 224, False, True)


def test_with_resize_a_random_crop_takes_every_place_at_one_scale():
    crops = {CropOptions(4, "random", resize=5).choose(70, 50, seed)[:4] for seed in range(200)}
    assert crops == {(left, top, left + 40, top + 40) for left in (0, 10, 20, 30) for top in (0, 10)}


@given(sides, sides, sides | st.tuples(sides, sides), st.sampled_from([None, "center", "random"]), st.integers(0))
def test_a_box_lies_in_the_picture(width, height, size, kind, seed):
    crop = CropOptions(size, kind, True).choose(width, height, seed)
    assert 0 <= crop.left < crop.right <= width and 0 <= crop.top < crop.bottom <= height
    if kind or isinstance(size, tuple):
        assert (crop.height, crop.width) == (size if isinstance(size, tuple) else (size, size))
    else:
        assert min(crop.height, crop.width) == size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_stored_crop_holds_the_pixels_of_the_upright_one(orientation):
    stored = np.arange(99).reshape(9, 11)
    upright = turned(stored, orientation)
    crop = as_stored(Crop(1, 2, 4, 8, 3, 6), *upright.shape[::-1], orientation)
    part = stored[crop.top : crop.bottom, crop.left : crop.right]
    assert part.shape == (crop.height, crop.width) and np.array_equal(turned(part, orientation), upright[2:8, 1:4])


def test_nothing_is_drawn_unless_something_is_random():
    before = torch.get_rng_state()
    CropOptions(224, "center", resize=256).choose(500, 375)
    CropOptions(224, "random").choose(500, 375, seed=1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"size": size}, "size must be") for size in (0, -1, 2.5, True, "224", (3,), (3, 0), (3, 224, 224))),
        ({"size": 8, "crop": "middle"}, "crop must be"),
        ({"crop": "center"}, "needs size="),
        ({"flip": 0.5}, "flip must be"),
        ({"size": 8, "resize": 10}, "needs crop="),
        ({"size": 8, "crop": "center", "resize": 6}, "less than size=8"),
        ({"size": (8, 30), "crop": "center", "resize": (20, 20)}, "less than size="),
        ({"size": 8, "crop": "center", "scale": (0.5, 1)}, "applies only"),
        ({"size": 8, "crop": "random", "resize": 10, "ratio": (1, 1)}, "applies only"),
        ({"size": 8, "crop": "random", "scale": (1, 0.5)}, "lowest, highest"),
        ({"size": 8, "crop": "random", "scale": 0.5}, "lowest, highest"),
        ({"size": 8, "crop": "random", "ratio": (0, 1)}, "lowest, highest"),
        ({"size": 8, "crop": "random", "scale": (8, 100)}, "share of"),
    ],
)
def test_bad_options_are_refused_before_any_picture_is_seen(options, message):
    with pytest.raises(ValueError, match=message):
        CropOptions(**options)
