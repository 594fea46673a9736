"""Small datasets in every format, and a file server that misbehaves on request."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import tarfile
import zlib

import msgpack

from aioloader import Writer

FORMATS = ["tar", "jsonl", "csv", "tsv", "parquet", "msgpack", "mpk"]


def rows(numbers, padding=0):
    return [{"n": str(n), "text": random.Random(n).randbytes(padding).hex() + "é"} for n in numbers]


def tar_of(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def encode(format, records, folder):
    if format == "tar":
        return tar_of((f"{row['n']}.{field}", value.encode()) for row in records for field, value in row.items())
    if format == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in records).encode()
    if format == "mpk":  # a plain stream, as other tools write
        return b"".join(map(msgpack.packb, records))
    if format == "msgpack":
        with Writer(str(folder / ".own" / "{}.msgpack"), append=True) as writer:
            for row in records:
                writer.write(row)
        return max((folder / ".own").glob("[0-9]*"), key=lambda path: int(path.stem)).read_bytes()
    if format == "parquet":
        import pyarrow.parquet

        data = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data, row_group_size=max(3, len(records) // 7))
        return data.getvalue()
    text = io.StringIO()
    writer = csv.DictWriter(text, ["n", "text"], delimiter="," if format == "csv" else "\t")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def compress(suffix, data):
    if suffix == "zst":
        import zstandard

        return zstandard.compress(data)
    return gzip.compress(data, mtime=0) if suffix == "gz" else {"bz2": bz2, "xz": lzma}[suffix].compress(data)


def write_shards(folder, extension, counts, padding=0):
    """Files whose records are numbered on from one to the next. Returns the pattern that names them."""
    folder.mkdir(parents=True, exist_ok=True)
    format, _, suffix = extension.lower().partition(".")
    for at, count in enumerate(counts):
        data = encode(format, rows(range(sum(counts[:at]), sum(counts[:at]) + count), padding), folder)
        (folder / f"part-{at:03}.{extension}").write_bytes(compress(suffix, data) if suffix else data)
    return f"part-{{000..{len(counts) - 1:03}}}.{extension}"


def number(record):
    return int(record["n"])


def numbers(records):
    return list(map(number, records))


class Files:
    """An `answer` for the test server. `fault(request)` may say "503", "stall", "drop" or a length to cut at."""

    def __init__(self, folder, *, ranges=True, versions=True, head=True, fault=lambda request: None):
        self.folder, self.ranges, self.versions, self.head, self.fault = folder, ranges, versions, head, fault
        self.sent = []  # the path, first byte and length of each body

    def __call__(self, request):
        path, fault = self.folder / request.path.partition("?")[0].rpartition("/")[2], self.fault(request)
        if fault in ("stall", "drop"):
            request.server.closing.wait(None if fault == "stall" else 0)
            return request.drop()
        if fault == "503" or not path.is_file() or (request.command == "HEAD" and not self.head):
            return request.reply(503 if fault else 501 if path.is_file() else 404)
        data = path.read_bytes()
        headers = {"ETag": f'"{zlib.crc32(data)}"'} if self.versions else {}
        if self.versions and request.headers.get("If-None-Match") == headers["ETag"]:
            return request.reply(304)
        status, start, size = 200, 0, len(data)
        if self.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            status, start = 206, int(wanted[1])
            if start >= size:
                return request.reply(416, Content_Range=f"bytes */{size}")
            data = data[start : int(wanted[2]) + 1 if wanted[2] else None]
            headers["Content_Range"] = f"bytes {start}-{start + len(data) - 1}/{size}"
        if request.command == "GET":
            self.sent.append((path.name, start, len(data[:fault])))
        request.reply(status, data[:fault], len(data), **headers)
        if fault is not None:
            request.drop()
