"""Photographs, and what Pillow makes of them the way that torchvision calls it."""

import io
from functools import cache

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images


@cache
def photograph(number=0, size=None):
    """A temple full of fine detail, or a flower."""
    image = Image.fromarray(load_sample_images().images[number])
    return image.resize(size, Image.Resampling.BICUBIC) if size else image


def encoded(image, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **{"quality": 90} if kind == "JPEG" else {}, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def as_tensor(image):
    return torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())


def resized(image, size, resample=Image.Resampling.BILINEAR):
    if isinstance(size, int):
        size = [int(size * side / min(image.size)) for side in (image.height, image.width)]
    return image.resize((size[1], size[0]), resample)


def centre(image, size, resize=None):
    image = resized(image, resize or size)
    height, width = (size, size) if isinstance(size, int) else size
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return as_tensor(image.crop((left, top, left + width, top + height)))


def cut(image, crop):
    part = as_tensor(resized(image.crop(crop[:4]), (crop.height, crop.width)))
    return part.flip(2) if crop.flip else part


def difference(one, other):
    """The mean, in grey levels."""
    assert one.shape == other.shape
    return float((one.float() - other.float()).abs().mean())
