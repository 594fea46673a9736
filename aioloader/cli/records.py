"""The arguments that `peek` and `index` share."""

import argparse
from typing import Any

from aioloader.formats.registry import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="+", help="a path, URL, folder, glob or {000..099} range")
    parser.add_argument("--format", help=f"one of {', '.join(FORMATS)} (default: by extension)")
    parser.add_argument("--split", help="of a folder that has several, or 'all'")
    parser.add_argument("--config", help="of a Hugging Face dataset, if it has several")
    parser.add_argument("--skip-rows", type=int, metavar="N", help="rows above a CSV's header")
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether a CSV's first row has names")
    parser.add_argument("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="of a CSV")
    parser.add_argument("--encoding", help="of a CSV or JSON file")
    parser.add_argument(
        "--storage",
        action="append",
        default=[],
        type=_pair,
        metavar="KEY=VALUE",
        help="such as endpoint=http://localhost:9000 or skip_signature=true; may be repeated",
    )


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("it must look like KEY=VALUE")
    return key, value
