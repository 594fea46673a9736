"""The ready function for `map` after reading records that hold encoded files."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from aioloader.errors import FormatError
from aioloader.formats.base import Limits
from aioloader.formats.images import AudioStruct, ImageBytes, ImageStruct
from aioloader.media.image_files import FORMATS, NotAnImage, decode_image
from aioloader.media.members import decode_field
from aioloader.media.opening import bytes_of_struct
from aioloader.media.sounds import SOUND_EXTENSIONS, decode_sound, is_only_sound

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
