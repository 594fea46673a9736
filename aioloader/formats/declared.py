"""Fields whose file declares what they hold: images, sounds and JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aioloader.checks import require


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


# Columns of Parquet and Arrow files whose declared type is JSON, at any depth.

Parse = Callable[[Any], Any]


def json_parser(kind: Any, feature: Any) -> Parse | None:
    """For a value of this Arrow type, if it holds any JSON. `feature` is what Hugging Face's `datasets` calls it."""
    types = require("pyarrow.types", "tables", "reading a table")
    feature = {"feature": feature[0]} if feature and isinstance(feature, list) else feature
    feature = feature if isinstance(feature, dict) else {}
    if feature.get("_type") == "Json" or getattr(kind, "extension_name", "") == "arrow.json":
        return None if feature.get("decode") is False else json.loads
    if types.is_struct(kind):
        fields = {each.name: parse for each in kind if (parse := json_parser(each.type, feature.get(each.name)))}
        return partial(_of_struct, fields) if fields else None
    if types.is_map(kind):
        return partial(_of_map, parse) if (parse := json_parser(kind.item_type, None)) else None
    if hasattr(kind, "value_field") and (parse := json_parser(kind.value_type, feature.get("feature"))):
        return partial(_of_list, parse)
    return None


def _unless_null(parse: Parse, value: Any) -> Any:
    return None if value is None else parse(value)


def _of_struct(fields: dict[str, Parse], value: dict[str, Any]) -> dict[str, Any]:
    return value | {name: _unless_null(parse, value[name]) for name, parse in fields.items()}


def _of_map(parse: Parse, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(key, _unless_null(parse, value)) for key, value in pairs]


def _of_list(parse: Parse, values: list[Any]) -> list[Any]:
    return [_unless_null(parse, value) for value in values]
