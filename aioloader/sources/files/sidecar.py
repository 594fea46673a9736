"""The sidecar that says where each record of a file begins, if the file has no index of its own.

Format 1 is the line `aioloader index 1`, a line of JSON, and zlib of the records' lengths as little-endian uint64.
"""

import codecs
import json
import os
import zlib
from contextlib import closing
from functools import reduce
from typing import Any

import numpy as np

from aioloader.errors import FetchError, FormatError
from aioloader.formats.base import Options
from aioloader.formats.reader import FormatReader
from aioloader.formats.registry import FORMATS
from aioloader.formats.streaming import Offsets, StreamingReader, stale
from aioloader.storage.access import Access
from aioloader.storage.file import File, local_path
from aioloader.storage.listing import sidecar_of

VERSION = 1
_MAGIC = b"aioloader index "
_ENDS = 1 << 16
_FIRST_ROWS_BYTES = 1 << 14
_WHOLE_UP_TO = 32 << 20


def write_sidecar(access: Access, file: File, format: str, reader: FormatReader) -> tuple[int, int]:
    """Returns how many records there are, and how many of them are bad."""
    assert isinstance(reader, StreamingReader)
    offsets, bad = reader.find_offsets()
    head = _describe(file, format, reader.options) | {"count": len(offsets), "first": int(offsets.bounds[0])}
    head |= {"context": offsets.context, "version": _version(file), "ends": _ends(file), "whole": _whole(file)}
    lengths = zlib.compress(np.diff(offsets.bounds).tobytes())
    _publish(access, sidecar_of(file.location), b"%s%d\n%s\n%s" % (_MAGIC, VERSION, json.dumps(head).encode(), lengths))
    return len(offsets), bad


def read_sidecar(access: Access, file: File, format: str, options: Options) -> Offsets:
    with closing(File(access, sidecar_of(file.location))) as sidecar:
        try:
            data = b"".join(sidecar.pieces())
        except FetchError as error:
            if error.status != 404 and not isinstance(error.__cause__, FileNotFoundError):
                raise
            if isinstance(reader := FORMATS[format].open(file, options), StreamingReader):
                reader.check_seekable()
            raise FormatError(f"{file.name} has no index: run `aioloader index` on it first", file.name) from None
    head, index = _decode(data, sidecar.name)
    if head["encoding"] is None and options.encoding is not None:
        # Lines have the same bounds in both, and only Windows-1252 was ever read without being named.
        fits = codecs.lookup(options.encoding).name in ("cp1252", (index.context or {}).get("encoding") or "utf-8")
        head["encoding"] = options.encoding if fits else None
    for key, ours in _describe(file, format, options).items():
        if key != "size" and ours is not None and head.get(key) != ours:
            how = "so" if key != "header" else "without --no-header" if ours else "with --no-header"
            raise FormatError(f"{sidecar.name} was not made with {key}={ours!r}: run `aioloader index` again {how}")
    if head["size"] != file.size():
        raise stale(file.name)
    if head["version"] != _version(file):  # So it is in a copy, which is as good as the original.
        whole = head.get("whole") and _whole(file)
        if head["ends"] != _ends(file) or (whole and whole != head["whole"]):
            raise stale(file.name)
    if options.header is None and format in ("csv", "tsv"):  # It raises if the first row may be a record.
        stated = {key: head[key] for key in ("skip_rows", "delimiter", "encoding")}
        with closing(File(access, file.location, file.info, piece=_FIRST_ROWS_BYTES)) as start:
            reader = FORMATS[format].open(start, Options(**stated, limits=options.limits))
            assert isinstance(reader, StreamingReader)
            reader.context()
    return index


def _decode(data: bytes, name: str) -> tuple[dict[str, Any], Offsets]:
    try:
        magic, line, body = data.split(b"\n", 2)
        version = int(magic.removeprefix(_MAGIC))
        if version <= VERSION:
            head = json.loads(line)
            inflater = zlib.decompressobj()
            lengths = np.frombuffer(inflater.decompress(body, 8 * min(head["count"], head["size"]) + 1), "<u8")
            bounds = np.cumsum(np.insert(lengths, 0, head["first"]), dtype=np.uint64)
            if not inflater.eof or len(lengths) != head["count"] or bounds[-1] != head["size"]:
                raise ValueError("its length is wrong")
            unstated = dict.fromkeys(("version", "ends", "skip_rows", "delimiter", "encoding")) | {"header": True}
            return unstated | head, Offsets(bounds, head["context"], from_sidecar=True)
    except (ValueError, LookupError, TypeError, OverflowError, zlib.error) as error:
        raise FormatError(f"{name} is damaged ({error}): run `aioloader index` again", name) from error
    raise FormatError(f"{name} has format {version}, newer than format {VERSION}: upgrade aioloader", name)


def _describe(file: File, format: str, options: Options) -> dict[str, Any]:
    text = {"skip_rows": options.skip_rows, "delimiter": options.delimiter, "encoding": options.encoding}
    header = options.header is not False if format in ("csv", "tsv") else None
    return {"format": format, "size": file.size(), "header": header} | text


def _version(file: File) -> str | None:
    path = local_path(file.location)
    return file.stat().version or "none" if path is None else str(os.stat(path).st_mtime_ns)


def _ends(file: File) -> int:
    size = file.size()
    return zlib.crc32(file.range(max(0, size - _ENDS), size), zlib.crc32(file.range(0, min(size, _ENDS))))


def _whole(file: File) -> int | None:
    """The checksum of all of it, where that takes no time."""
    if local_path(file.location) is None or file.size() > _WHOLE_UP_TO:
        return None
    return reduce(lambda checksum, piece: zlib.crc32(piece, checksum), file.pieces(), 0)


def _publish(access: Access, location: str, data: bytes) -> None:
    path = local_path(location)
    if path is None:
        return access.put(location, data)
    unfinished = os.path.join(os.path.dirname(path), f".{os.getpid()}.{os.path.basename(path)}")
    try:
        with open(unfinished, "wb") as file:
            file.write(data)
        os.replace(unfinished, path)
    except OSError as error:
        raise FetchError(f"cannot write {path}: {error.strerror}", path) from error
