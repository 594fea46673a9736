"""How a format tells `decode` what a field holds."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any


class ImageBytes(bytes):
    """The bytes of an image file, which `decode` decodes whatever their field is called."""

    __slots__ = ()


class ImageStruct(dict[str, Any]):
    """The bytes and the path of a column that Hugging Face's `datasets` declares as an Image."""

    __slots__ = ()


class AudioStruct(dict[str, Any]):
    __slots__ = ()


class OtherStruct(dict[str, Any]):
    """A video or a document, which `decode` leaves alone."""

    __slots__ = ()


_STRUCTS = {"Image": ImageStruct, "Audio": AudioStruct, "Video": OtherStruct, "Pdf": OtherStruct, "Nifti": OtherStruct}


def media_columns(features: dict[str, Any]) -> dict[str, Callable[[Any], Any]]:
    """For each column that `datasets` declares as media, what gives its list of values their type."""
    with suppress(LookupError, AttributeError):
        return {name: partial(_typed, kind) for name, each in features.items() if (kind := _struct_of(each))}
    return {}


def _struct_of(feature: Any) -> type | None:
    while isinstance(feature, list) or isinstance(feature.get("feature"), dict):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return _STRUCTS.get(str(feature.get("_type")))


def _typed(kind: type, value: Any) -> Any:
    if type(value) is list:
        return [_typed(kind, each) for each in value]
    return kind(value) if type(value) is dict else value
