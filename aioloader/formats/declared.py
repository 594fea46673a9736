"""Fields whose file declares what they hold: images, sounds, labels and JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aioloader.checks import require


class ImageBytes(bytes):
    """The bytes of an image file, which `decode` decodes whatever their field is called."""

    __slots__ = ()


class RemotePath(str):
    """The path in a Hugging Face struct without bytes, from a table that is not on this machine."""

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


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """For each column of labels, the names that its numbers stand for."""
    found = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for name, feature in features.items():
            if (label := _innermost(feature)).get("_type") == "ClassLabel":
                found[name] = list(label["names"])
    return found


def mark_remote_paths(value: Any) -> None:
    if type(value) is dict and value.get("bytes", b"") is None and type(value.get("path")) is str:
        value["path"] = RemotePath(value["path"])
    for inner in value.values() if type(value) is dict else value if type(value) in (list, tuple) else ():
        mark_remote_paths(inner)


def _innermost(feature: Any) -> Any:
    """What a list, or a list of lists, holds."""
    while isinstance(feature, list) or isinstance(feature.get("feature"), dict):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature


Parse = Callable[[Any], Any]


def json_parser(kind: Any, feature: Any) -> Parse | None:
    """For a value of this Arrow type, if it holds any JSON. `feature` is what Hugging Face's `datasets` calls it."""
    return _at_any_depth(_as_json, kind, feature)


def media_marker(kind: Any, feature: Any) -> Parse | None:
    """The same for images and sounds, which get their declared type for `decode`."""
    return _at_any_depth(_as_media, kind, feature)


def _as_json(kind: Any, feature: dict[str, Any]) -> Parse | None:
    is_json = feature.get("_type") == "Json" or getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads if is_json and feature.get("decode") is not False else None


def _as_media(kind: Any, feature: dict[str, Any]) -> Parse | None:
    return _STRUCTS.get(str(feature.get("_type"))) if str(kind).startswith("struct<") else None


def _at_any_depth(leaf: Callable[[Any, dict[str, Any]], Parse | None], kind: Any, feature: Any) -> Parse | None:
    types, inside = require("pyarrow.types", "tables", "reading a table"), partial(_at_any_depth, leaf)
    feature = {"feature": feature[0]} if feature and isinstance(feature, list) else feature
    feature = feature if isinstance(feature, dict) else {}
    if parse := leaf(kind, feature):
        return parse
    if types.is_struct(kind):
        fields = {each.name: parse for each in kind if (parse := inside(each.type, feature.get(each.name)))}
        return partial(_of_struct, fields) if fields else None
    if types.is_map(kind):
        return partial(_of_map, parse) if (parse := inside(kind.item_type, None)) else None
    if hasattr(kind, "value_field") and (parse := inside(kind.value_type, feature.get("feature"))):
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
