import gzip
import io
import json
import pickle
import struct
import sys
import zlib

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps

from aioloader import CollateError, FormatError, collate, decode, dumps, loads, mix, read
from aioloader.media import load_audio, load_image
from tests.cases import slow_but
from tests.media.recordings import encode_video, picture
from tests.shards import Files, tar_of
from tests.support import load


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def image(kind, mode="RGB", colour=(200, 100, 50)):
    return saved(lambda file: Image.new(mode, (5, 4), colour).save(file, kind))


def npy(array):
    return saved(lambda file: np.save(file, array))


@pytest.mark.parametrize("extension", ["jpg", "JPEG", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "avif", "jp2"])
def test_an_image_is_a_uint8_tensor_with_channels_first(extension):
    field = f"left.{extension}"
    pixels = decode({field: image(Image.registered_extensions()[f".{extension.lower()}"])})[field]
    assert (pixels.dtype, pixels.shape) == (torch.uint8, (3, 4, 5))
    assert pixels[:, 0, 0].tolist() == pytest.approx([200, 100, 50], abs=4)


def test_images_of_any_mode_collate():
    files = [image("PPM", "L", 9), image("PNG", "RGBA", (9, 9, 9, 0)), image("PNG", "LA", (9, 0))]
    batch = collate([decode({"pgm": data}) for data in files])["pgm"]
    assert batch.shape == (3, 3, 4, 5) and (batch == 9).all()


DEEP = np.array([[3, 200, 1000], [1010, 65_535, 256]])


@pytest.mark.parametrize(
    ("kind", "pixels"),
    [
        *((kind, DEEP.astype(np.uint16)) for kind in ("PNG", "TIFF", "PPM", "JPEG2000")),
        ("TIFF", DEEP.astype(">u2")),
        ("TIFF", (DEEP * -1000).astype(np.int32)),
        ("TIFF", (DEEP / 7e4).astype(np.float32)),
    ],
)
def test_a_deep_image_keeps_its_values(kind, pixels):
    found = decode({"png": saved(lambda file: Image.fromarray(pixels).save(file, kind))})["png"].numpy()
    assert found.tolist() == [pixels.tolist()] * 3 and found.dtype == pixels.dtype.newbyteorder("=")


def png_of(pixels, colour_type):
    """Pillow cannot write 16 bits of colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_sixteen_bits_of_colour_are_kept_and_never_batched_with_eight():
    planes = np.stack([DEEP, DEEP // 2, DEEP // 3, DEEP // 4])
    pixels = planes.transpose(1, 2, 0)
    ppm = b"P6 3 2 65535\n" + pixels[..., :3].astype(">u2").tobytes()
    for data in (png_of(pixels[..., :3], 2), png_of(pixels, 6), ppm):
        assert decode({"png": data})["png"].tolist() == planes[:3].tolist()
    for data in (png_of(pixels[..., :2], 4), b"P2 3 2 65535\n3 200 1000 1010 65535 256\n"):
        assert decode({"png": data})["png"].tolist() == [DEEP.tolist()] * 3
    with pytest.raises(CollateError, match=r"(?i)uint16"):
        collate([decode({"png": image("PNG", mode, 9)}) for mode in ("L", "I;16")])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_turns_every_format_alike_and_only_when_asked(kind, orientation):
    picture, exif = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14), Image.Exif()
    exif[0x0112] = orientation
    record = {"jpg": saved(lambda file: picture.save(file, kind, exif=exif))}
    stored, upright = decode(record, upright=False)["jpg"], decode(record)["jpg"]
    assert torch.equal(stored, decode({"jpg": saved(lambda file: picture.save(file, kind))})["jpg"])
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(record["jpg"])))
    assert upright.permute(1, 2, 0).tolist() == np.array(expected).tolist()


def test_a_struct_is_decoded_from_its_bytes_or_its_path_and_a_video_stays(tmp_path):
    (tmp_path / "a.png").write_bytes(image("PNG"))
    video = {"bytes": b"\0\0\0 ftypisom", "path": None}
    structs = [{"bytes": image("TGA"), "path": None}, {"bytes": None, "path": str(tmp_path / "a.png")}]
    decoded = decode({"images": structs, "video": video})
    assert [each[:, 0, 0].tolist() for each in decoded["images"]] == [[200, 100, 50]] * 2 and decoded["video"] == video
    for bad, problem in [
        ({"bytes": b"<html>", "path": None}, "not an image"),
        ({"bytes": b"\0\0\0 ftypheic", "path": None}, "not an image"),
        ({"bytes": None, "path": "b.jpg"}, "fetch"),
    ]:
        with pytest.raises(FormatError, match=f"field 'image': .*{problem}"):
            decode({"image": bad})


@pytest.mark.parametrize("format", slow_but(["jsonl", "mpk", "tar"], "jsonl"))
def test_only_a_local_table_may_name_a_local_file(format, tmp_path, server):
    (tmp_path / "private.png").write_bytes(image("PNG"))
    row = {"image": {"bytes": None, "path": str(tmp_path / "private.png")}}
    text = json.dumps(row).encode()
    data = {"jsonl": text, "mpk": msgpack.packb(row), "tar": tar_of([("0.json", text)])}[format]
    (tmp_path / f"a.{format}").write_bytes(data)
    server.answer = Files(tmp_path)
    local, remote = (
        read(f"{folder}/a.{format}").map(lambda row: json.loads(row["json"]) if format == "tar" else row)
        for folder in (tmp_path, server.url)
    )
    for refused in (
        remote.map(decode),
        remote.map(lambda row: load_audio(row["image"]), on="process", concurrency=1),
        remote.batch(2, collate=list).map(lambda rows: load_image(rows[0]["image"])),
        mix([local, remote]).map(lambda rows: [decode(row) for row in rows], batch_size=2),
    ):
        with pytest.raises(FormatError, match="a remote table may not name a local file"):
            load(refused)
    assert [row["image"].shape for row in load(mix([local, remote]).map(decode, errors="skip"))] == [(3, 4, 5)]
    assert load(remote.map(lambda row: load_image(row["image"]["path"])))[0].shape == (3, 4, 5)


@pytest.mark.parametrize("options", [{}, {"on": "process", "concurrency": 1}])
def test_a_column_is_decoded_as_its_file_declares(options, tmp_path):
    (tmp_path / "5d41402a").write_bytes(image("PNG"))
    talk, gif = encode_video([picture(0)] * 9, sound=0.3), {"bytes": image("GIF"), "path": "a.gif"}
    good = {
        "speech": {"bytes": talk, "path": "talk.mp4"},
        "pages": [None, {"bytes": None, "path": str(tmp_path / "5d41402a")}, {"bytes": image("PNG"), "path": "a.wav"}],
        "clip": gif,
    }
    bad = good | {"pages": [{"bytes": b"<html>", "path": "index.php"}]}
    features = {"speech": {"_type": "Audio"}, "pages": {"feature": {"_type": "Image"}}, "clip": {"_type": "Video"}}
    table = pa.Table.from_pylist([good, bad], metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "a.parquet")
    rows = load(read(tmp_path / "a.parquet"))
    assert rows == [good, bad] and loads(dumps(rows)) == rows
    (row,) = load(read(tmp_path / "a.parquet").map(decode, errors="skip", **options))
    assert torch.equal(row["speech"]["array"], load_audio(talk)) and row["clip"] == gif
    assert [page if page is None else page.shape for page in row["pages"]] == [None, (3, 4, 5), (3, 4, 5)]
    with pytest.raises(FormatError, match="field 'pages': it is not an image"):
        decode(rows[1])


def test_images_inside_structs_are_decoded(tmp_path):
    png, declared = {"bytes": image("PNG"), "path": "a.wav"}, {"image": {"_type": "Image"}, "text": {"_type": "Value"}}
    row = {"pair": {"image": png, "text": "a"}, "turns": [{"image": None, "text": "b"}, {"image": png, "text": "c"}]}
    features = json.dumps({"info": {"features": {"pair": declared, "turns": {"feature": declared}}}})
    pq.write_table(pa.Table.from_pylist([row], metadata={"huggingface": features}), tmp_path / "a.parquet")
    (found,) = load(read(tmp_path / "a.parquet").map(decode))
    assert found["pair"]["image"].shape == found["turns"][1]["image"].shape == (3, 4, 5)
    assert found["turns"][0] == {"image": None, "text": "b"} and found["pair"]["text"] == "a"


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
    "other format.png": image("EPS"),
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
