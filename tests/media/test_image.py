import io
import struct
import sys
import warnings
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import aioloader
from aioloader import FormatError
from aioloader.media import load_image
from aioloader.media.image import decode_for_crop, plain_header
from aioloader.media.parts import Crop, CropOptions
from tests.media.pictures import as_tensor, centre, cut, difference, encoded, opened, photograph, resized
from tests.support import load, notes, run_script

SMALL = photograph(0, (120, 88))
JPEGS = {
    "420": encoded(SMALL),
    "422": encoded(SMALL, subsampling=1),
    "444": encoded(SMALL, subsampling=0),
    "restarts": encoded(SMALL, restart_marker_blocks=3),
    "progressive": encoded(SMALL, progressive=True),
    "grey": encoded(SMALL.convert("L")),
    "cmyk": encoded(SMALL.convert("CMYK")),
    "rgb": encoded(SMALL, keep_rgb=True),
    "two pictures": encoded(SMALL, "MPO", save_all=True, append_images=[SMALL.rotate(180)]),
}
PLAIN = JPEGS["420"]
SCAN = PLAIN.index(b"\xff\xda")
ODD = {
    "junk in the header": PLAIN[:SCAN] + b"junk" + PLAIN[SCAN:],
    "fill bytes": PLAIN[:SCAN] + b"\xff\xff" + PLAIN[SCAN:],
    "junk before the end": PLAIN[:-2] + b"junk" * 9 + PLAIN[-2:],
    "junk after the end": PLAIN + b"junk" * 9,
    "unknown version": PLAIN.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
    "odd scan parameters": PLAIN[: SCAN + 12] + b"\0" + PLAIN[SCAN + 13 :],
    "odd sampling": encoded(SMALL.resize((96, 96))).replace(b"\x01\x22\0\x02\x11", b"\x01\x14\0\x02\x11"),
    "unreadable exif": encoded(SMALL, exif=b"Exif\0\0nonsense"),
}
OTHERS = {
    **{f"png {mode}": encoded(SMALL.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1")},
    "transparent palette": encoded(SMALL.convert("P"), "PNG", transparency=bytes(range(200))),
    **{kind: encoded(SMALL, kind) for kind in ("WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA", "PCX")},
    "ICO": encoded(SMALL, "ICO", sizes=[SMALL.size]),
}
FILES = JPEGS | ODD | OTHERS


def in_mode(data, mode):
    with warnings.catch_warnings(action="ignore"):
        return opened(data).convert(mode)


def png(rows, width, bits, colour_type):
    """Pillow does not write every depth."""
    chunks = [b"IHDR" + struct.pack(">IIBBxxx", width, len(rows), bits, colour_type)]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_pillows_pixels(name):
    data, reference = FILES[name], in_mode(FILES[name], "RGB")
    image = load_image(data)
    assert image.dtype == torch.uint8 and image.is_contiguous() and torch.equal(image, as_tensor(reference))
    assert difference(load_image(data, 64, "center"), centre(reference, 64)) < 0.5
    assert difference(load_image(data, 64, "center", mode="grey"), centre(reference.convert("L"), 64)) < 0.6
    for seed in range(6):
        crop = CropOptions(64, "random", True).choose(*reference.size, seed)
        assert difference(load_image(data, 64, "random", True, seed=seed), cut(reference, crop)) < 0.5


@pytest.mark.parametrize("name", FILES)
def test_decode_gives_pillows_pixels_too(name):
    image = aioloader.decode({"jpg": FILES[name]})["jpg"]
    assert image.is_contiguous() and torch.equal(image, as_tensor(in_mode(FILES[name], "RGB")))


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 1, 2]), st.integers(1, 100))
def test_small_jpegs_of_noise_give_pillows_pixels(width, height, subsampling, quality):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    noise.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
    data = file.getvalue()
    assert torch.equal(load_image(data), as_tensor(opened(data)))
    assert torch.equal(aioloader.decode({"jpg": data})["jpg"], as_tensor(opened(data)))


def test_bytes_paths_structs_and_pillow_images_give_the_same(tmp_path):
    (path := tmp_path / "one.jpg").write_bytes(PLAIN)
    structs = [{"bytes": PLAIN, "path": None}, {"bytes": None, "path": str(path)}]
    for data in (bytearray(PLAIN), memoryview(PLAIN), path, str(path), *structs, opened(PLAIN), opened(PLAIN).copy()):
        assert torch.equal(load_image(data, 64, "center"), load_image(PLAIN, 64, "center"))


SIZINGS = [{}, {"size": 9}, {"size": (12, 7), "crop": "random"}, {"size": 8, "crop": "center", "resize": 11}]


@given(st.integers(4, 30), st.integers(4, 30), st.booleans(), st.sampled_from(SIZINGS), st.integers(0, 99))
def test_tensors_and_arrays_give_what_their_file_gives_in_memory_of_its_own(width, height, grey, sizing, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3)[: 3 - grey], np.uint8)
    data, planes = encoded(Image.fromarray(pixels), "PNG"), as_tensor(pixels)
    frozen = np.frombuffer(pixels.tobytes(), np.uint8).reshape(pixels.shape)
    forms = [planes, planes.numpy(), pixels, frozen, pixels[::-1].copy()[::-1], np.asfortranarray(pixels)]
    for mode in ("rgb", "grey", "deep", "mask")[: 3 + grey]:
        expected = load_image(data, flip=True, mode=mode, seed=seed, **sizing)
        for form in forms:
            image = load_image(form, flip=True, mode=mode, seed=seed, **sizing)
            assert image.dtype == expected.dtype and image.is_contiguous() and torch.equal(image, expected)
            image.zero_()
    assert np.array_equal(pixels, frozen) and torch.equal(planes, as_tensor(frozen))


@pytest.mark.parametrize("mode", ["rgb", "grey", "deep", "mask"])
@pytest.mark.parametrize("size", [(5, 1), (3, 3), (6, 7)])
def test_it_takes_whatever_it_gives(mode, size):
    image = load_image(
        encoded(Image.fromarray(np.arange(0, 6400, 100, np.uint16).reshape(8, 8)), "PNG"), size, mode=mode
    )
    again = load_image(image, mode=mode)
    assert again.dtype == image.dtype and torch.equal(again, image) and again.data_ptr() != image.data_ptr()


def test_a_pillow_image_is_left_as_it_was():
    image = opened(encoded(SMALL, orientation=6))
    assert load_image(image, 8, flip=True).zero_().shape == (3, 10, 8)
    assert load_image(image).zero_().shape == (3, 120, 88)
    assert torch.equal(as_tensor(image), as_tensor(opened(PLAIN))) and image.getexif()[0x0112] == 6


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((PLAIN, 1), {}, TypeError, "not tuple"),
        ({"jpg": PLAIN}, {}, TypeError, "the field that holds"),
        (torch.zeros(3, 4, 4), {}, TypeError, "uint8, not float32"),
        (np.zeros((4, 4, 3), np.int32), {}, TypeError, "uint8, not int32"),
        (np.zeros((3, 4, 3), np.uint8), {}, ValueError, "first or last"),
        (np.zeros((5, 5, 4), np.uint8), {}, ValueError, "1 or 3 channels"),
        (torch.zeros(4, 4, 3, dtype=torch.uint8), {}, ValueError, r"a tensor \(C, H, W\)"),
        (torch.zeros(1, 3, 4, 4, dtype=torch.uint8), {}, ValueError, "not one image"),
        (torch.zeros(9, dtype=torch.uint8), {}, ValueError, "a file's bytes"),
        (torch.zeros(3, 0, 4, dtype=torch.uint8), {}, FormatError, "no pixels"),
        (torch.zeros(3, 4, 4, dtype=torch.uint8), {"max_pixels": 15}, FormatError, "max_pixels"),
        ("s3://bucket/one.jpg", {}, ValueError, r"fetch\(\)"),
        ("no-such-file.jpg", {}, FileNotFoundError, "no-such-file"),
        ({"bytes": None, "path": "gone.jpg"}, {}, FormatError, "gone.jpg"),
        (None, {}, FormatError, "it is None"),
        (PLAIN, {"mode": "CMYK"}, ValueError, "mode must be"),
        (PLAIN, {"seed": np.random.default_rng(0)}, ValueError, "seed must be"),
        (PLAIN, {"max_pixels": 0}, ValueError, "max_pixels must be"),
    ],
    ids=range(18),
)
def test_a_wrong_argument_is_explained(data, options, error, message):
    with pytest.raises(error, match=message) as caught:
        load_image(data, **options)
    assert caught.type is error


sides = st.integers(1, 70)


@given(sides, sides, sides | st.tuples(sides, sides), st.integers(0, 9), st.sampled_from(["rgb", "grey", "deep"]))
def test_noise_of_any_shape_is_resized_as_pillow_does(width, height, size, margin, mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    noise = noise.convert("L") if mode == "grey" else noise
    larger = int(np.max(size)) + margin
    crop = CropOptions(size, "random", True).choose(width, height, margin)
    for ours, theirs in [
        (load_image(noise, size, mode=mode), as_tensor(resized(noise, size))),
        (load_image(noise, size, "center", mode=mode), centre(noise, size)),
        (load_image(noise, size, "center", resize=larger, mode=mode), centre(noise, size, larger)),
        (load_image(noise, size, "random", True, seed=margin, mode=mode), cut(noise, crop)),
    ]:
        assert ours.is_contiguous() and difference(ours, theirs) < 2.5


def chunk(content):
    return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))


LONG = b" " * (3 << 20)
XMP = b'<x tiff:Orientation="6">' + LONG + b"</x>"
EXIF = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<HHHIII", 1, 0x0112, 3, 1, 6, 0)
METADATA = {
    "profile": (b"iCCPname\0\0" + zlib.compress(LONG), 1),
    "comment": (b"zTXtComment\0\0" + zlib.compress(LONG), 1),
    "international": (b"iTXtworkflow\0\1\0en\0\0" + zlib.compress(LONG), 1),
    "xmp": (b"iTXtXML:com.adobe.xmp\0\0\0\0\0" + XMP, 6),
    "compressed xmp": (b"iTXtXML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP), 6),
    "exif": (b"zTXtRaw profile type exif\0\0" + zlib.compress(b"\nexif\n1\n" + (EXIF + LONG).hex().encode()), 6),
}


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("name", METADATA)
def test_a_png_may_have_large_metadata_which_may_turn_it(name, at):
    (content, orientation), plain = METADATA[name], OTHERS["png RGB"]
    data, expected = plain[:at] + chunk(content) + plain[at:], as_tensor(SMALL).rot90(-(orientation == 6), (1, 2))
    assert torch.equal(load_image(data), expected) and torch.equal(aioloader.decode({"png": data})["png"], expected)


def test_a_format_that_needs_another_program_is_refused():
    with pytest.raises(FormatError, match="not an image in a format that the installed Pillow reads by itself"):
        load_image(encoded(SMALL, "EPS"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_crop_is_taken_from_the_upright_image(kind, orientation):
    data = encoded(photograph(1, (203, 141)), kind, orientation)
    upright = ImageOps.exif_transpose(opened(data))
    assert torch.equal(load_image(data), as_tensor(upright))
    assert torch.equal(load_image(opened(data)), as_tensor(upright))
    assert torch.equal(load_image(data, upright=False), load_image(encoded(photograph(1, (203, 141)), kind)))
    assert difference(load_image(data, 25, "center", resize=28), centre(upright, 25, 28)) < 2
    for seed in range(4):
        crop = CropOptions((70, 90), "random", True).choose(*upright.size, seed)
        assert difference(load_image(data, (70, 90), "random", True, seed=seed), cut(upright, crop)) < 0.5


@pytest.mark.parametrize("name", ["420", "422", "444", "restarts", "grey"])
def test_a_jpeg_is_decoded_only_down_to_the_crop_and_those_rows_are_exact(name):
    data, whole = JPEGS[name], np.asarray(in_mode(JPEGS[name], "RGB"))
    for bottom in range(1, 89):
        pixels, _ = decode_for_crop(data, plain_header(data), Crop(0, 0, 120, bottom, 120, bottom), grey=False)
        assert len(pixels) < bottom + 21 and np.array_equal(pixels[: bottom + 1, :, :3], whole[: bottom + 1])


@pytest.mark.parametrize(("size", "width"), [(200, 640), (170, 320), (80, 160), (40, 80), (2, 80)])
def test_a_jpeg_is_decoded_at_the_smallest_scale_that_leaves_enough(size, width):
    data = encoded(photograph())
    pixels, _ = decode_for_crop(data, plain_header(data), CropOptions(size).choose(640, 427), grey=False)
    assert pixels.shape[1] == width


@pytest.mark.parametrize(
    "name", ["420", "restarts", "progressive", "grey", "cmyk", "png RGB", "WEBP", "GIF", "AVIF", "BMP"]
)
def test_a_truncated_file_is_an_error_whichever_crop_is_drawn(name):
    data = FILES[name]
    scans = [at for at in range(len(data)) if data.startswith((b"\xff\xda", b"\xff\xc4"), at)]
    for length in {*range(40), *range(40, len(data) - 40, len(data) // 40), *scans, len(data) - 40}:
        for seed in range(3):
            with pytest.raises(FormatError):
                load_image(data[:length], 8, "random", scale=(0.02, 0.1), seed=seed)


def test_the_end_of_a_thumbnail_is_not_taken_for_the_files():
    data = encoded(SMALL, comment=PLAIN)
    with pytest.raises(FormatError, match="truncated"):
        load_image(data[:-200], 8, "random", scale=(0.02, 0.1), seed=0)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["420", "restarts", "progressive"]), st.floats(0, 0.999), st.binary(min_size=1, max_size=2))
def test_a_damaged_jpeg_is_refused_for_every_crop_or_read_as_pillow_reads_it(name, where, junk):
    at = int(where**2 * len(JPEGS[name]))
    for damage in (junk, b"\xff" + junk):
        data = JPEGS[name][:at] + damage + JPEGS[name][at + len(damage) :]
        try:
            reference = in_mode(data, "RGB")
        except Exception:
            reference = None
        for seed in range(4):
            if reference is None:
                with pytest.raises(FormatError):
                    load_image(data, 64, "random", scale=(0.05, 0.3), seed=seed)
            elif reference.size == SMALL.size:
                crop = CropOptions(64, "random", scale=(0.05, 0.3)).choose(*reference.size, seed)
                assert (
                    difference(load_image(data, 64, "random", scale=(0.05, 0.3), seed=seed), cut(reference, crop)) < 1
                )


def test_a_warning_does_not_hide_the_failure_that_follows_it():
    """Told to pass over warnings, simplejpeg returns its buffer unwritten for this file."""
    data = bytearray(ODD["odd scan parameters"])
    data[SCAN + 6] = 0x33  # Huffman tables that it does not have
    for seed in range(4):
        with pytest.raises(FormatError):
            load_image(data, 8, "random", seed=seed)


def test_an_oversized_file_is_refused_from_its_header():
    at = plain_header(PLAIN).height_offset
    for data in (PLAIN[:at] + struct.pack(">HH", 60_000, 60_000) + PLAIN[at + 4 :], png([b""], 2**31 - 1, 8, 0)):
        with pytest.raises(FormatError, match="pixels"):
            load_image(data, 224, "center")
    for data in (PLAIN, JPEGS["cmyk"], OTHERS["WEBP"], SMALL):
        assert load_image(data, max_pixels=120 * 88).shape == (3, 88, 120)
        with pytest.raises(FormatError, match="120 by 88 pixels, which is more than max_pixels=10,559"):
            load_image(data, 8, max_pixels=120 * 88 - 1)


def test_a_thin_image_cannot_ask_for_an_enormous_result():
    data = encoded(Image.new("RGB", (1, 60_000), "red"), "PNG")
    assert load_image(data, 224, "center").shape == (3, 224, 224)
    with pytest.raises(FormatError, match="resized it would have 224 by 13,440,000"):
        load_image(data, 224)


def test_a_bad_file_is_named_and_can_be_skipped(tmp_path):
    for name, data in {"a.jpg": PLAIN, "b.jpg": b"", "c.jpg": PLAIN[:-99], "d.jpg": b"<html>", "e.jpg": PLAIN}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(FormatError, match=r"b\.jpg: it is empty") as caught:
        load(aioloader.files(tmp_path).map(load_image))
    assert caught.value.file == str(tmp_path / "b.jpg")
    with pytest.raises(FormatError) as caught:
        load(aioloader.source([PLAIN, b""]).map(load_image))
    assert "sample 1" in notes(caught.value)
    assert len(load(aioloader.files(tmp_path).map(load_image, errors="skip"))) == 2


CLASSES = np.random.default_rng(0).choice([0, 3, 21, 255], (11, 15)).astype(np.uint8).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("kind", ["L", "P", "LA", "RGB", "I;16"])
def test_a_mask_keeps_its_class_indices(kind):
    classes = CLASSES.astype(np.uint16) * 200 if kind == "I;16" else CLASSES
    image = Image.fromarray(classes)
    if kind == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    data = encoded(image.convert(kind), "PNG")
    for each in (data, opened(data)):
        mask = load_image(each, mode="mask")
        assert mask.dtype == (torch.int32 if kind == "I;16" else torch.uint8)
        assert np.array_equal(mask, classes[None])
    nearest = resized(Image.fromarray(classes.astype(np.int32)), (37, 211), Image.Resampling.NEAREST)
    assert np.array_equal(load_image(data, (37, 211), mode="mask"), as_tensor(nearest))


def test_masks_of_few_bits_count_from_zero():
    assert load_image(png([b"\x40"], 2, 1, 0), mode="mask").tolist() == [[[0, 1]]]
    assert load_image(png([b"\x1b"], 4, 2, 0), mode="mask").tolist() == [[[0, 1, 2, 3]]]
    assert load_image(png([b"\x2f"], 2, 4, 0), mode="mask").tolist() == [[[2, 15]]]


def test_a_mask_of_colours_or_floats_is_refused():
    with pytest.raises(FormatError, match="holds colours"):
        load_image(OTHERS["png RGB"], mode="mask")
    with pytest.raises(FormatError, match="holds floats"):
        load_image(encoded(Image.new("F", (4, 4)), "TIFF"), mode="mask")


@pytest.mark.parametrize("options", [{}, {"resize": 70}])
def test_a_seed_gives_an_image_and_its_mask_the_same_crop(options):
    large = Image.fromarray(CLASSES.repeat(5, 0).repeat(5, 1))
    image, mask = encoded(large.convert("RGB")), encoded(large, "PNG")

    def pair(_):
        same = {"size": 60, "crop": "random", "flip": True, "seed": aioloader.rng().integers(2**63), **options}
        return load_image(image, **same), load_image(mask, mode="mask", **same)

    pairs = load(aioloader.source(range(12)).map(pair))
    assert all(((image[:1] > 138) == (mask == 255)).float().mean() > 0.96 for image, mask in pairs)
    assert len({mask.numpy().tobytes() for _, mask in pairs}) == 12


def test_deep_images_keep_their_values():
    values = np.random.default_rng(0).integers(0, 2**16, (9, 12, 3)).astype(">u2")
    colour = load_image(png([row.tobytes() for row in values], 12, 16, 2), mode="deep")
    assert colour.dtype == torch.float32 and np.array_equal(colour, values.transpose(2, 0, 1))
    grey = values[..., 0].astype(np.uint16)
    for pixels, kind in ((grey, "PNG"), (grey, "TIFF"), (grey, "PPM"), (grey / np.float32(-7), "TIFF")):
        data = encoded(Image.fromarray(pixels), kind)
        assert np.array_equal(load_image(data, mode="deep"), pixels[None])
        reference = centre(Image.fromarray(pixels.astype(np.float32)), 5)
        torch.testing.assert_close(load_image(data, 5, "center", mode="deep"), reference, rtol=1e-4, atol=0)


def test_a_deep_image_is_scaled_to_eight_bits_and_not_clipped():
    for kind in ("PNG", "TIFF", "PPM"):
        data = encoded(Image.fromarray(np.array([[0, 300, 40_000, 65_535]], np.uint16)), kind)
        assert load_image(data).tolist() == [[[0, 1, 156, 255]]] * 3
        assert load_image(data, mode="gray").tolist() == [[[0, 1, 156, 255]]]
    for mode in ("F", "I"):
        with pytest.raises(FormatError, match="mode='deep'"):
            load_image(encoded(Image.new(mode, (4, 4)), "TIFF"))


augmented = partial(load_image, size=32, crop="random", flip=True)


def test_outside_a_stage_the_draws_are_torchs():
    torch.manual_seed(1)
    first, second = augmented(PLAIN), augmented(PLAIN)
    torch.manual_seed(1)
    assert torch.equal(augmented(PLAIN), first) and not torch.equal(first, second)


@pytest.mark.slow
def test_threads_processes_and_workers_give_the_same_contiguous_batches():
    def batches(workers=0, **options):
        pipeline = aioloader.source([PLAIN] * 16).map(augmented, **options).batch(8)
        found = load(pipeline, seed=3, workers=workers)
        assert all(batch.shape == (8, 3, 32, 32) and batch.is_contiguous() for batch in found)
        return torch.cat(found)

    expected = batches(concurrency=1)
    assert len(expected.unique(dim=0)) == 16
    for options in ({"concurrency": 4}, {"on": "process", "concurrency": 2}, {"workers": 2}):
        assert torch.equal(batches(**options), expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts threads in /proc")
def test_it_starts_no_threads_and_works_in_forked_workers(tmp_path):
    (tmp_path / "one.jpg").write_bytes(encoded(photograph()))
    code = """
import os, torch, aioloader
from aioloader.media import load_image

def started(mode):
    before = set(os.listdir("/proc/self/task"))
    load_image("one.jpg", 224, "random", True, mode=mode)
    return len(set(os.listdir("/proc/self/task")) - before)

class Crops:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return load_image("one.jpg", 224, "random", True)

torch.set_num_threads(16)
with aioloader.Loader(aioloader.source(["rgb", "grey", "deep"]).map(started, concurrency=1)) as loader:
    assert max(loader) < 8
Crops()[0]
loader = torch.utils.data.DataLoader(Crops(), 2, num_workers=2, multiprocessing_context="fork")
print(len(torch.cat(list(loader)).unique(dim=0)))
"""
    done = run_script(tmp_path, code, fresh=True)
    assert done.stdout.strip() == "8", done.stderr


class RandomCrops:
    data = encoded(SMALL, "JPEG")

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return load_image(self.data, size=8, crop="random", flip=True)


@pytest.mark.parametrize("options", [{}, {"sample_timeout": 60}, {"num_workers": 1}])
def test_the_drop_in_gives_the_crops_of_torchs_loader(options):
    def epoch(kind, **options):
        torch.manual_seed(0)
        return torch.cat(list(kind(RandomCrops(), batch_size=2, shuffle=True, **options)))

    expected = epoch(torch.utils.data.DataLoader, num_workers=options.get("num_workers", 0))
    assert torch.equal(epoch(aioloader.DataLoader, **options), expected)


def test_a_missing_extra_is_never_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    pipeline = aioloader.source([RandomCrops.data]).map(load_image, errors="skip")
    with aioloader.Loader(pipeline) as loader, pytest.raises(ImportError, match=r"aioloader\[images\]"):
        list(loader)
