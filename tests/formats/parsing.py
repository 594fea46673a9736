"""Driving a parser, and the promises that every parser makes."""

import json
from itertools import pairwise
from types import SimpleNamespace

from aioloader import FormatError
from aioloader.formats.base import Mark, Options


def parse(kind, data, size=None, mark=None, whole=True, **options):
    parser = kind("file", Options(**options), mark)
    size = size or len(data) or 1
    items = [item for at in range(0, len(data), size) for item in parser.feed(data[at : at + size])]
    return [*items, *parser.finish(whole=whole)]


def unmarked(encoding):
    """The `encoding=` that a file needs, since Python writes no byte-order mark for it."""
    return encoding if encoding.endswith(("-le", "-be")) else None


def in_memory(data):
    return SimpleNamespace(
        name="file", location="file", path=None, size=lambda: len(data), range=lambda a, b: data[a:b]
    )


def is_error(item):
    return type(item) is FormatError


def only_error(kind, data, **options):
    [item] = parse(kind, data, **options)
    assert is_error(item)
    return str(item)


def shown(items):
    return list(map(repr, items))


def check_protocol(kind, data, size, **options):
    """The same items however the bytes are cut, after every mark, and from every range. Returns them."""
    expected = parse(kind, data, **options)
    parser = kind("file", Options(**options))
    parser.starts, items, marks = [], [], {}
    for at in [*range(0, len(data), size), None]:
        items += parser.finish() if at is None else parser.feed(data[at : at + size])
        if not parser.broken:
            marks[json.dumps(parser.mark())] = len(items)
    assert shown(items) == shown(expected)
    assert len(parser.starts) == len(items)
    for saved, count in marks.items():
        mark = Mark(*json.loads(saved))
        assert shown(parse(kind, data[mark.offset :], mark=mark, **options)) == shown(items[count:])
    context = parser.mark().context
    for item, (start, end) in zip(items, pairwise([*parser.starts, len(data)]), strict=True):
        if not parser.broken:
            [alone] = parse(kind, data[start:end], mark=Mark(start, None, context), whole=False, **options)
            assert is_error(alone) if is_error(item) else repr(alone) == repr(item)
    return expected
