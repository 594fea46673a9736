"""Columns of Parquet and Arrow files whose declared type is JSON, at any depth."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from aioloader.extras import require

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
