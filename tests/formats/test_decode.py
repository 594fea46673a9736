import gzip
import io
import pickle
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from aioloader import FormatError, collate, decode, dumps


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def image(kind, mode="RGB", colour=(200, 100, 50)):
    return saved(lambda file: Image.new(mode, (5, 4), colour).save(file, kind))


def npy(array):
    return saved(lambda file: np.save(file, array))


@pytest.mark.parametrize("extension", ["jpg", "JPEG", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm"])
def test_an_image_is_a_uint8_tensor_with_channels_first(extension):
    field = f"left.{extension}"
    pixels = decode({field: image(Image.registered_extensions()[f".{extension.lower()}"])})[field]
    assert (pixels.dtype, pixels.shape) == (torch.uint8, (3, 4, 5))
    assert pixels[:, 0, 0].tolist() == pytest.approx([200, 100, 50], abs=4)


def test_images_of_any_mode_collate():
    files = [image("PPM", "L", 9), image("PNG", "RGBA", (9, 9, 9, 0)), image("PNG", "I;16", 9 << 8)]
    batch = collate([decode({"pgm": data}) for data in files])["pgm"]
    assert batch.shape == (3, 3, 4, 5) and (batch == 9).all()


def test_fields_are_decoded_into_a_new_record():
    record = {
        "txt": "é".encode(),
        "cls": b"7\n",
        "meta.json": b'{"a": [1]}',
        "mp": dumps((1, 2)),
        "txt.gz": gzip.compress(b"long"),
        "npy": npy(np.arange(2)),
        "npz": saved(lambda file: np.savez_compressed(file, a=np.arange(3))),
    }
    before, decoded = dict(record), decode(record)
    for array, length in [(decoded.pop("npy"), 2), (decoded.pop("npz")["a"], 3)]:
        assert array.tolist() == list(range(length)) and array.flags.writeable
    assert decoded == {"txt": "é", "cls": 7, "meta.json": {"a": [1]}, "mp": (1, 2), "txt.gz": "long"}
    assert record == before


def test_pickles_and_unknown_fields_stay_as_they_are():
    record = dict.fromkeys(["pkl", "pth", "pt", "wav", "__key__", 5], pickle.dumps(1)) | {"json": {"a": 1}, "cls": "x"}
    assert decode(record) == record


BAD = {
    "cut.jpg": image("JPEG")[:-20],
    "other format.png": image("PCX"),
    "large.png": saved(lambda file: Image.new("1", (2000, 2000)).save(file, "PNG")),
    "txt": b"\xff",
    "cls": b"cat",
    "json": b"{",
    "deep.json": b"[" * 100_000,
    "objects.npy": npy(np.array([None])),
    "claim.npy": npy(np.arange(2)).replace(b"(2,), }" + b" " * 12, b"(2000000000000,), }"),
    "npz": b"PK",
    "large.npz": saved(lambda file: np.savez_compressed(file, a=np.zeros(100_000), b=np.zeros(100_000))),
    "mp": b"\x92\1",
    "cut.txt.gz": gzip.compress(b"text")[:-3],
    "large.txt.gz": gzip.compress(bytes(2 << 20)),
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_field_is_named_with_its_shard_and_key(field):
    with pytest.raises(FormatError, match=f"^a.tar, key 'k', field '{field}': ") as caught:
        decode({"__url__": "a.tar", "__key__": "k", field: BAD[field]}, max_bytes=1 << 20)
    assert caught.value.file == "a.tar"
    assert ("max_bytes=" in str(caught.value)) == field.startswith("large")


def test_a_missing_pillow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"aioloader\[images\]"):
        decode({"png": b""})
