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


def media_columns(features: dict[str, Any]) -> dict[str, Callable[[Any], Any]]:
    """For each column that `datasets` declares as media, what gives its list of values their type."""
    with suppress(LookupError, AttributeError):
        kinds = {name: _STRUCTS.get(str(_innermost(each).get("_type"))) for name, each in features.items()}
        return {name: partial(_typed, kind) for name, kind in kinds.items() if kind}
    return {}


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


def _typed(kind: type, value: Any) -> Any:
    if type(value) is list:
        return [_typed(kind, each) for each in value]
    return kind(value) if type(value) is dict else value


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
