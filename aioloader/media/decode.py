"""The ready function for `map` after reading records that hold encoded files."""

import gzip
import io
import json
import math
import os
import re
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.checks import require
from aioloader.errors import FormatError
from aioloader.formats.base import Limits
from aioloader.formats.declared import AudioStruct, ImageBytes, ImageStruct
from aioloader.media.audio import SOUND_EXTENSIONS, decode_sound, is_only_sound
from aioloader.media.image import FORMATS, NotAnImage, decode_image
from aioloader.media.opening import bytes_of_struct
from aioloader.tensors.codec import dumps, loads

# What the bytes of a tar member mean, by the last extension of its field's name. Nothing here is pickle.

_TEXT = ("txt", "text")
_INTEGERS = ("cls", "index", "id")
_MSGPACK = ("msgpack", "mp")
_PIECE = 1 << 20


def decode_field(field: str, data: bytes, max_bytes: int, upright: bool = True, audio: bool = False) -> Any:
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz":
        with gzip.open(io.BytesIO(data)) as file:
            data = _expand(file, max_bytes, max_bytes)
        extension = stem.rpartition(".")[2]
    if extension in FORMATS:
        return torch.from_numpy(decode_image(data, max_bytes, upright))
    if audio and extension in SOUND_EXTENSIONS:
        return decode_sound(data, max_bytes)
    if extension in _TEXT:
        return data.decode("utf-8")
    if extension in _INTEGERS:
        return int(data)
    if extension == "json":
        return json.loads(data)
    if extension == "npy":
        return _decode_npy(data)
    if extension == "npz":
        return _decode_npz(data, max_bytes)
    return loads(data) if extension in _MSGPACK else data


def encode_field(field: str, value: Any) -> bytes:
    """The inverse of `decode_field`. Bytes are taken to be encoded already."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    stem, _, extension = field.rpartition(".")
    if extension == "gz":
        return gzip.compress(encode_field(stem, value), mtime=0)
    if extension == "json":
        return encode_json(value)
    if extension in _MSGPACK:
        return dumps(value)
    if extension in _INTEGERS:
        return _encode_integer(value)
    if extension in FORMATS:
        return _encode_image(value, extension)
    if extension == "npy":
        return _encode_npy(value)
    if extension == "npz" and isinstance(value, Mapping):
        return _encode_npz(value)
    if isinstance(value, str) and extension != "npz":
        return value.encode()
    raise TypeError(f"a {type(value).__name__} cannot be stored as {extension!r}: end the name in .json, .npy or .mp")


def encode_json(value: Any) -> bytes:
    # orjson would turn NaN into null without a word.
    return json.dumps(value, default=_for_json, ensure_ascii=False, separators=(",", ":")).encode()


def _for_json(value: Any) -> Any:
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}: write .msgpack instead")


def _encode_integer(value: Any) -> bytes:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if not isinstance(value, int):
        raise TypeError(f"it takes an integer, not {type(value).__name__}")
    return b"%d" % value


def _expand(file: IO[bytes] | gzip.GzipFile, room: int, max_bytes: int) -> bytes:
    pieces = []
    while piece := file.read(min(_PIECE, room + 1)):
        room -= len(piece)
        if room < 0:
            raise ValueError(f"it expands to more than max_bytes={max_bytes}")
        pieces.append(piece)
    return b"".join(pieces)


def _encode_image(value: Any, extension: str) -> bytes:
    pillow = require("PIL.Image", "images", "Encoding an image")
    if not isinstance(value, pillow.Image):
        pixels = _as_array(value)
        if isinstance(value, torch.Tensor) and pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise TypeError("an image is a Pillow image, a uint8 tensor (C, H, W) or a uint8 array (H, W, C)")
        value = pillow.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    file = io.BytesIO()
    try:
        value.save(file, FORMATS[extension], **({"quality": 95} if FORMATS[extension] in ("JPEG", "WEBP") else {}))
    except OSError as error:
        raise ValueError(str(error)) from error
    return file.getvalue()


def _decode_npy(data: bytes) -> NDArray[Any]:
    file, npy = io.BytesIO(data), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it is an array of objects, which needs pickle")
    needed, given = math.prod(shape) * max(dtype.itemsize, 1), len(data) - file.tell()
    if needed > given or min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} needs {needed} bytes, but there are {given}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _decode_npz(data: bytes, max_bytes: int) -> dict[str, NDArray[Any]]:
    arrays, room = {}, max_bytes
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            # zipfile bounds what one read expands to only for these two, which are all that NumPy writes.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member.filename} is compressed in a way that NumPy does not write")
            with archive.open(member) as file:
                content = _expand(file, room, max_bytes)
            room -= len(content)
            arrays[member.filename.removesuffix(".npy")] = _decode_npy(content)
    return arrays


def _as_array(value: Any) -> NDArray[Any]:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _encode_npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, _as_array(value), allow_pickle=False)
    return file.getvalue()


def _encode_npz(arrays: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _encode_npy(array))
    return file.getvalue()


# Whole records, and the structs of Hugging Face's `datasets`.

_STRUCT = {"bytes", "path"}
_MAY_BE_MEDIA = (dict, list, ImageBytes, ImageStruct, AudioStruct)
_SOUND = re.compile(
    rb"RIFF....WAVE|RF64|riff|fLaC|OggS(?!.{24}\x80theora)|ID3|FORM....AIF|....ftypM4[AB]|caff|\.snd|#!AMR|NIST_1A|wvpk"
    rb"|\x0bw|\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]",
    re.DOTALL,
).match
# AVIF and HEIF are pictures in the boxes of MP4.
_SOUND_OR_VIDEO = re.compile(
    rb"....ftyp(?!avi|hei|mif1|msf1)|\x1aE\xdf\xa3|RIFF....AVI|OggS|FLV|0&\xb2u|G.{187}G.{187}G", re.DOTALL
).match


def decode(
    record: Mapping[str, Any],
    *,
    max_bytes: int = Limits.max_record_bytes,
    upright: bool = True,
    audio: bool = False,
) -> dict[str, Any]:
    """A new record in which each field of bytes is decoded by its extension. Unknown ones, and pickles, stay bytes.

    Images become RGB tensors (3, H, W), `cls` an integer, `txt` text, `json` its value, `npy` an array. The images
    and sounds of Hugging Face datasets, and the images of MDS shards, are decoded whatever their field is called.
    `max_bytes` bounds what one field may expand to. `upright=False` ignores an image's EXIF orientation.
    `audio=True` also decodes fields such as `wav`, `flac` and `mp3`, each to a dict of "array" and "sampling_rate".
    """
    if not isinstance(record, Mapping):
        raise TypeError(f"decode takes a record, a dict of fields named by extension, not {type(record).__name__}")
    decoded = dict(record)
    for field, value in record.items():
        try:
            if type(value) in _MAY_BE_MEDIA:
                decoded[field] = _decode_media(value, max_bytes, upright)
            elif isinstance(value, bytes | bytearray | memoryview) and isinstance(field, str):
                decoded[field] = decode_field(field, bytes(value), max_bytes, upright, audio)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # the decoders' libraries raise errors of every type for bad data
            shard = str(record.get("__url__", ""))
            where = [shard] * bool(shard) + ([f"key {record['__key__']!r}"] if "__key__" in record else [])
            raise FormatError(", ".join([*where, f"field {field!r}: {error}"]), shard) from error
    return decoded


def _decode_media(value: Any, max_bytes: int, upright: bool) -> Any:
    if type(value) is list and value and (value[0] is None or type(value[0]) in _MAY_BE_MEDIA):
        return [_decode_media(each, max_bytes, upright) for each in value]
    if type(value) is ImageBytes:
        return torch.from_numpy(decode_image(value, max_bytes, upright))
    if type(value) is dict and value.keys() != _STRUCT:
        return {name: _decode_media(each, max_bytes, upright) for name, each in value.items()}
    if type(value) not in (dict, ImageStruct, AudioStruct) or value.keys() != _STRUCT:
        return value
    if not isinstance(value["bytes"], bytes | None):
        return value
    if type(value) is ImageStruct:
        return torch.from_numpy(decode_image(bytes_of_struct(value), max_bytes, upright))
    if type(value) is AudioStruct:
        return decode_sound(bytes_of_struct(value), max_bytes)
    extension = os.path.splitext(value["path"] or "")[1][1:].lower()
    if value["bytes"] is None and extension not in (*FORMATS, *SOUND_EXTENSIONS):
        return value
    data = bytes_of_struct(value)
    if _SOUND(data) or extension in SOUND_EXTENSIONS:
        return decode_sound(data, max_bytes)
    if _SOUND_OR_VIDEO(data):
        return decode_sound(data, max_bytes) if is_only_sound(data) else value
    try:
        return torch.from_numpy(decode_image(data, max_bytes, upright))
    except NotAnImage:
        if extension in FORMATS or not (extension or data.startswith(b"%PDF")):
            raise
        return value
