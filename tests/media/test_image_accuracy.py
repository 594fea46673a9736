"""`load_image` takes shortcuts that torchvision does not. They must not show, in the pixels or to a model."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from aioloader.media import load_image
from aioloader.media.parts import CropOptions
from tests.media.pictures import centre, cut, difference, encoded, opened, photograph
from tests.support import need_model

MODEL = "timm/resnet18.a1_in1k"


class WithPillow:
    def __init__(self, data):
        self.image = opened(data).convert("RGB")

    def centre(self, size, resize=None):
        return centre(self.image, size, resize)

    def cut(self, crop):
        return cut(self.image, crop)


class WithTorchvision:
    def __init__(self, data):
        self.v2 = pytest.importorskip("torchvision.transforms.v2")
        decode = pytest.importorskip("torchvision.io").decode_jpeg
        self.image = decode(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def centre(self, size, resize=None):
        return self.v2.CenterCrop(size)(self.v2.Resize(resize or size)(self.image))

    def cut(self, crop):
        box = (crop.top, crop.left, crop.bottom - crop.top, crop.right - crop.left)
        part = self.v2.functional.resized_crop(self.image, *box, [crop.height, crop.width])
        return part.flip(2) if crop.flip else part


references = pytest.mark.parametrize("reference", [WithPillow, WithTorchvision])


@references
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("shape", [None, (500, 375), (333, 501), (2001, 1499)])
def test_centre_crops_are_within_three_grey_levels_at_every_scale_of_decoding(reference, number, shape):
    data = encoded(photograph(number, shape))
    theirs = reference(data)
    for size in (20, 44, 53, 88, 106, 177, 213, 224, 300, (60, 150), (224, 100)):
        assert difference(load_image(data, size, "center"), theirs.centre(size)) < 3
    assert difference(load_image(data, 224, "center", resize=256), theirs.centre(224, 256)) < 1


@references
@pytest.mark.parametrize(("shape", "size"), [((500, 375), 224), (None, 96), (None, 40), ((2001, 1499), 224)])
def test_random_crops_are_within_three_grey_levels(reference, shape, size):
    data = encoded(photograph(0, shape))
    theirs = reference(data)
    crops = [CropOptions(size, "random", True).choose(*opened(data).size, seed) for seed in range(20)]
    ours = [load_image(data, size, "random", True, seed=seed) for seed in range(20)]
    assert difference(torch.stack(ours), torch.stack([theirs.cut(crop) for crop in crops])) < 3


@pytest.fixture(scope="module")
def weights():
    need_model(MODEL)
    code = f"import huggingface_hub; print(huggingface_hub.hf_hub_download({MODEL!r}, 'model.safetensors'))"
    path = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    with open(path, "rb") as file:
        return pytest.importorskip("safetensors.torch").load(file.read())


def resnet18(weights, images):
    """The probability of each class. timm itself would need torchvision."""

    def layer(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics)

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = functional.max_pool2d(layer((images / 255 - mean) / deviation, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        inner = layer(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu()
        x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (x + layer(inner, f"{block}.conv2", f"{block}.bn2")).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).softmax(1)


@pytest.mark.slow
@references
@pytest.mark.parametrize("shape", [None, (2000, 1335)])
def test_a_pretrained_resnet_agrees_on_centre_crops_and_random_ones(reference, shape, weights):
    ours, theirs = [], []
    for data in (encoded(photograph(number, shape)) for number in (0, 1)):
        each, options = reference(data), CropOptions(224, "random", True)
        ours += [load_image(data, 224, "center", resize=resize) for resize in (None, 256)]
        theirs += [each.centre(224, resize) for resize in (None, 256)]
        ours += [load_image(data, 224, "random", True, seed=seed) for seed in range(10)]
        theirs += [each.cut(options.choose(*opened(data).size, seed)) for seed in range(10)]
    ours, theirs = resnet18(weights, torch.stack(ours)), resnet18(weights, torch.stack(theirs))
    (first, second), classes = theirs.topk(2).values.T, theirs.argmax(1)
    decided = first - second > 0.1
    assert decided.sum() >= 12 and torch.equal(ours.argmax(1)[decided], classes[decided])
    assert ((ours - theirs).abs().sum(1) / 2).mean() < 0.05
