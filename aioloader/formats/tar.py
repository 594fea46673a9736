"""Tar archives in WebDataset's convention: adjacent members that share a key are one sample."""

import re
from itertools import islice, takewhile
from struct import Struct
from typing import Any
from zlib import adler32

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import Item, Mark, Options, Parser, actual_kind
from aioloader.formats.fields import convert

BLOCK = 512

_FIELDS = Struct("100s24x12s12x8sB188xB").unpack_from  # name, size, checksum, type, first byte of the prefix
_ZEROS = bytes(BLOCK)
_METADATA = re.compile(r"__[^/]*__(?:$|/)").match
_PLAIN = re.compile(rb"(?!__)[ -~]+(?<!/)").fullmatch
_REGULAR = frozenset(b"07\0")
_EXTENSIONS = frozenset(b"xXLK")
_BODILESS = frozenset(b"123456")
_HARD_LINK, _SPARSE, _LONG_NAME, _LONG_LINK = b"1SLK"
_MAX_EXTENSION_BYTES = 1 << 24
_KEYS_KEPT = 1 << 15
_MEMOS_KEPT = 1 << 10
_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
# Most pax headers only hold times, and need no parsing.
PAX_MATTERS = re.compile(rb" (?:path=|size=|GNU\.sparse\.)").search

# For a checksum field, the low half of adler32 over a header that it fits: the byte sum, far quicker than sum().
ADLER_SUMS: dict[bytes, int] = {}


def number(field: bytes) -> int:
    """Of a header in the ustar, GNU or pax dialect. Nonsense raises ValueError."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    if not (match := _OCTAL.fullmatch(field)):
        raise ValueError(f"{field!r} is not a number")
    return int(match[1] or b"0", 8)


def checksum_fits(header: bytes) -> bool:
    field = header[148:156]
    try:
        claimed = number(field)
    except ValueError:
        return False
    rest = header[:148] + header[156:]
    total = sum(rest) + 8 * ord(" ")
    if claimed == total:
        if len(ADLER_SUMS) > 1 << 14:
            ADLER_SUMS.clear()
        ADLER_SUMS[field] = (1 + sum(header)) % 65521
        return True
    # Some old tars add the bytes up as signed.
    return claimed == total - 256 * sum(byte > 127 for byte in rest)


def pax_records(body: bytes) -> dict[bytes, bytes]:
    records: dict[bytes, bytes] = {}
    at = 0
    while at < len(body) and body[at]:
        space = body.index(b" ", at)
        end = at + int(body[at:space])
        key, equals, value = body[space + 1 : end].partition(b"=")
        if not (space < end <= len(body) and equals and value.endswith(b"\n")):
            raise ValueError("a pax record has the wrong length")
        records[key] = value[:-1]
        at = end
    if not records.get(b"size", b"0").isdigit():
        raise ValueError("a pax size is not a number")
    return records


# Small members are parsed many at a time, for as long as they are ordinary. All others, and every error, are left to
# the loop in `TarParser._parse`.

_BULK_SAMPLES = 64  # Fewer do not repay the calls of NumPy.
_BULK_BYTES = 1 << 20
_MAGIC = int.from_bytes(b"usta", "little")
_PAX = ord("x")
# A header's size, its checksum, and the byte that ends each: the place, the least value and the range of each byte.
_PLACES = np.r_[124:136, 148:156]
_LEAST = np.frombuffer(b"00000000000\0" + b"000000\0 ", np.uint8)
_RANGES = np.frombuffer(b"77777777777\0" + b"777777\0 ", np.uint8) - _LEAST
_POWERS = 8 ** np.arange(10, -1, -1)
_DOTTED = re.compile(r"\.[^/\0]*\0").search


def _ordinary_members(blocks: NDArray[np.uint8]) -> tuple[list[bytes], NDArray[np.int64], NDArray[np.int64]]:
    """The names, bodies' offsets and sizes of the first members, while they are files with sound ustar headers."""
    found = np.flatnonzero(blocks[:-1, 257:261].view("<u4") == _MAGIC)
    headers = blocks.take(found, 0)
    digits, kinds = headers[:, _PLACES] - _LEAST, headers[:, 156]
    sizes = digits[:, :11] @ _POWERS
    # Half a header's sum fits 16 bits. The checksum's own six digits, zero byte and space count as eight spaces.
    totals = headers.reshape(-1, 2, 256).sum(2, np.uint16).sum(1, np.int64) - digits[:, 12:18].sum(1, np.int64) - 64
    pax = (kinds == _PAX) & (sizes <= BLOCK)
    sound = (totals == digits[:, 12:18] @ _POWERS[5:]) & (digits <= _RANGES).all(1) & (headers[:, 345] == 0)
    sound &= (kinds == ord("0")) | pax
    # A body can hold what looks like a header, so each must begin where the member before it ends.
    sound &= found == np.append(0, found + (sizes + 1023 >> 9))[:-1]
    count = len(sound) if sound.all() else sound.argmin()
    files: Any = slice(count)
    if (pax := pax[:count]).any():
        files = [] if PAX_MATTERS(blocks.take(found[:count][pax] + 1, 0).data) else np.flatnonzero(~pax)
    return headers[:, :100].view("S100")[files, 0].tolist(), (found[files] + 1) * BLOCK, sizes[files]


def _alike_samples(names: list[bytes], first_key: str) -> tuple[list[str], list[str]]:
    """The keys and the fields, if the names are those of samples that all have the same fields in the same order."""
    texts = b"\0".join(names).decode("utf-8", "surrogateescape").split("\0")
    endings = [text[len(first_key) :] for text in takewhile(lambda text: text.startswith(f"{first_key}."), texts)]
    if len(texts) != len(names) or not endings or "/" in "".join(endings):
        return [], []
    step, stop = len(endings), len(texts) - len(texts) % len(endings)
    keys = "\0".join([*texts[:stop:step], ""]).split(f"{endings[0]}\0")
    joined = "\0".join(["", *keys])
    if len(keys) != stop // step + 1 or _DOTTED(joined) or any(odd in joined for odd in ("/\0", "\0\0", "\0__")):
        return [], []
    if any("\0".join([*texts[at:stop:step], ""]) != f"{endings[at]}\0".join(keys) for at in range(1, step)):
        return [], []
    return keys[:-1], [ending[1:].lower() for ending in endings]


class TarParser(Parser):
    """A sample is given only once the next key or the end mark shows that it is complete.

    `tarfile` cannot be fed bytes, and takes an archive that is cut at a header for a whole one.
    To notice a key that comes back, it remembers the first keys and the latest ones, not all of them.
    """

    key_field = "__key__"

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._offset = mark.offset if mark else 0  # of the first byte not yet parsed
        self._start = self._offset  # of the next item
        self._pieces: list[bytes] = []
        self._missing = 0  # bytes to come before parsing can go on
        self._skip = 0  # bytes to come of a member that nobody wants
        self._zeros = 0  # blocks since the last member
        self._extended: int | None = None  # where the coming member's extension headers began
        self._overrides: dict[bytes, bytes] = {}
        self._key: str | None = None
        self._sample: dict[str, Any] = {}
        self._unwanted: list[str] = []  # its fields that `columns` leaves out
        self._size = 0
        self._flaw: FormatError | None = None
        self._first_keys: set[str] = set()
        self._older_keys: set[str] = set()
        self._keys: set[str] = set()
        self._sizes: dict[bytes, int] = {}
        self._fields: dict[bytes, str] = {}
        self._columns = None if options.columns is None else frozenset(options.columns)
        self._bulk_from = 0  # the offset before which `_parse_bulk` is not tried again
        self._reshapes = bool(options.columns or options.types)

    def mark(self) -> Mark:
        return Mark(self._start)

    def feed(self, data: bytes) -> list[Item]:
        items: list[Item] = []
        at = 0
        while at < len(data) and not self.broken:
            step = min(self._skip or self._missing, len(data) - at)
            if self._skip:
                self._skip -= step
                self._offset += step
            elif self._pieces:  # Only the member that was cut is put together; the rest is parsed where it lies.
                self._pieces.append(data[at : at + step])
                self._missing -= step
                if not self._missing:
                    whole, self._pieces = b"".join(self._pieces), []
                    self._parse(whole, 0, items)
            else:
                self._parse(data, at, items)
                break
            at += step
        return items

    def finish(self, *, whole: bool = True) -> list[Item]:
        items: list[Item] = []
        if self.broken:
            return items
        rest = b"".join(self._pieces)
        end = self._offset + len(rest)
        if self._zeros and rest.strip(b"\0"):
            self._fail(items, self._no_header(rest, self._offset), self._offset)
        elif self._zeros or not (whole or rest or self._skip or self._extended is not None):
            self._close(items, end - len(rest) - self._zeros * BLOCK)
        elif not end:
            self._fail(items, "the file is empty, which no tar archive is", 0)
        elif end < BLOCK and actual_kind(rest):
            self._fail(items, self._no_header(rest, 0), 0)
        else:
            lost = "" if self._key is None else f", so sample {self._key!r} may be incomplete"
            self._fail(items, f"the archive is truncated: it stops before its end mark{lost}", end)
        return items

    def _parse(self, data: bytes, at: int, items: list[Item]) -> None:
        # One long loop, as a call for each member would cost a fifth of the speed.
        base, length, need = self._offset - at, len(data), BLOCK
        columns, limit, url = self._columns, self.options.limits.max_record_bytes, self.name
        adler_sum, known_size, known_field = ADLER_SUMS.get, self._sizes.get, self._fields.get
        sample, overrides, plain = self._sample, self._overrides, None
        while (body := at + BLOCK) <= length:
            header = data[at:body]
            raw_name, raw_size, checksum, kind, prefixed = _FIELDS(header)
            if adler32(header) & 0xFFFF != adler_sum(checksum):
                if header == _ZEROS:
                    self._zeros += 1
                    if self._zeros == 2:
                        self._close(items, base + at - BLOCK)
                        self._first_keys, self._older_keys, self._keys = set(), set(), set()
                    at = body
                    continue
                if not checksum_fits(header):
                    return self._fail(items, self._no_header(header, base + at), base + at)
            if self._zeros:
                if self._zeros == 1:
                    return self._fail(items, "the archive is corrupt: a header is all zeros", base + at - BLOCK)
                self._zeros = 0
            try:
                size = known_size(raw_size) or self._size_of(raw_size)
                if kind in _EXTENSIONS:
                    if size > _MAX_EXTENSION_BYTES:
                        raise ValueError(f"an extension header claims {size:,} bytes")
                    if (end := body + (size + 511 & -512)) > length:
                        need = end - at
                        break
                    if kind == _LONG_NAME:
                        overrides[b"path"] = data[body : body + size].partition(b"\0")[0]
                    elif kind != _LONG_LINK and PAX_MATTERS(data, body, body + size):
                        overrides |= pax_records(data[body : body + size])
                    if self._extended is None:
                        self._extended = base + at
                    at = end
                    continue
                if prefixed and header[257:263] == b"ustar\0":
                    raw_name = header[345:500].partition(b"\0")[0] + b"/" + raw_name
                if overrides:
                    raw_name = overrides.get(b"GNU.sparse.name") or overrides.get(b"path") or raw_name
                    size = int(overrides.get(b"size", size))
                    if b"GNU.sparse.size" in overrides or b"GNU.sparse.major" in overrides:
                        kind = _SPARSE
            except ValueError as error:
                return self._fail(items, f"the archive is corrupt: {error}", base + at)

            # Most names are a plain key and an extension that has been seen before.
            stem, _, extension = raw_name.partition(b".")
            if (field := known_field(extension)) and (stem == plain or stem.isalnum() or _PLAIN(stem)):
                key, plain = stem.decode(), stem
            else:
                key, field = self._split(raw_name)
            if kind not in _REGULAR:
                size = 0 if kind in _BODILESS else size
                if kind == _SPARSE:
                    if key != self._key and field is not None:
                        self._close(items, base + at if self._extended is None else self._extended)
                    return self._fail(items, f"{key!r} has a sparse member: pack it without --sparse", base + at)
                if kind != _HARD_LINK:
                    field = None
            end = body + (size + 511 & -512)
            if key != self._key and field is not None:
                many = self._key is not None and length - at > _BULK_SAMPLES * (base + at - self._start)
                self._close(items, base + at if self._extended is None else self._extended)
                if many and not overrides and (parsed := self._parse_bulk(data, at, base + at, key, items)):
                    at, self._extended = at + parsed, None
                    continue
                if key in self._keys or key in self._older_keys or key in self._first_keys:
                    problem = f"the members of key {key!r} are not adjacent: sort the archive (tar --sort=name)"
                    return self._fail(items, problem, base + at)
                self._key = key
                sample = self._sample = {"__key__": key, "__url__": url}
            if field is not None and (columns is None or field in columns):
                if (total := self._size + size) > limit:
                    problem = self.options.limits.too_large(f"sample {key!r} claims {total:,} bytes,")
                    return self._fail(items, problem, base + at)
                if end > length:
                    need = end - at
                    break
                if field in sample:
                    self._flaw = self._bad(f"sample {key!r} has a duplicate of field {field!r}", offset=base + at)
                elif kind == _HARD_LINK:
                    problem = f"field {field!r} of {key!r} is a hard link: pack it with tar --hard-dereference"
                    self._flaw = self._bad(problem, offset=base + at)
                sample[field] = data[body : body + size]
                self._size = total
            elif field is not None and len(self._unwanted) < _MEMOS_KEPT:
                self._unwanted.append(field)
            if overrides:
                overrides.clear()
            self._extended = None
            at = end
        if at < length:
            self._pieces.append(data[at:])
        self._skip = max(at - length, 0)
        self._missing = need - max(length - at, 0)
        self._offset = base + min(at, length)

    def _parse_bulk(self, data: bytes, at: int, offset: int, key: str, items: list[Item]) -> int:
        """Gives the ordinary samples that begin with `key`, whose first header is at `at`. Returns their length."""
        if offset < self._bulk_from:
            return 0
        length = min(len(data) - at, _BULK_BYTES, self.options.limits.max_record_bytes) & -BLOCK
        names, bodies, sizes = _ordinary_members(np.frombuffer(data, np.uint8, length, at).reshape(-1, BLOCK))
        keys, fields = _alike_samples(names, key)
        del keys[_KEYS_KEPT - len(self._keys) :]
        distinct, all_fields, step = set(keys), {"__key__", "__url__", *fields}, len(fields)
        if (
            len(keys) < _BULK_SAMPLES // 2
            or len(distinct) < len(keys)
            or not all(map(distinct.isdisjoint, (self._keys, self._older_keys, self._first_keys)))
            or len(all_fields) < 2 + step
            or not all_fields.issuperset(self._columns or ())
        ):
            self._bulk_from = 2 * offset + length  # so that an irregular archive pays for few tries
            return 0
        self._bulk_from = offset + length
        keys.pop()  # That sample may go on. It shows that the one before it is complete.
        url, starts, stops = self.name, (bodies + at).tolist(), (bodies + sizes + at).tolist()
        samples: list[dict[str, Any]] = [{"__key__": key, "__url__": url} for key in keys]
        for first, field in enumerate(fields):
            if self._columns is None or field in self._columns:
                for sample, start, stop in zip(samples, starts[first::step], stops[first::step], strict=False):
                    sample[field] = data[start:stop]
        ends = stops[step - 1 :: step][: len(keys)]
        if self.options.types or self.starts is not None:
            for self._key, self._sample, end in zip(keys, samples, ends, strict=True):
                self._close(items, offset + (end - at + 511 & -512))
        else:
            items += samples
            self._keys.update(keys)
            self._start = offset + (ends[-1] - at + 511 & -512)
        return self._start - offset

    def _size_of(self, raw: bytes) -> int:
        size = int(raw[:11], 8) if raw[:11].isdigit() and not raw[11] else number(raw)
        if len(self._sizes) < _MEMOS_KEPT:
            self._sizes[raw] = size
        return size

    def _split(self, raw: bytes) -> tuple[str, str | None]:
        """A member's key and field. One that belongs to no sample has no field."""
        name = raw.partition(b"\0")[0].decode("utf-8", "surrogateescape")
        base_name = name.rfind("/") + 1
        dot = name.find(".", base_name)
        if dot <= base_name or (name[0] == "_" and _METADATA(name)):
            return name, None
        key, field = name[:dot], name[dot + 1 :].lower()
        if "." not in key and len(raw) < BLOCK and len(self._fields) < _MEMOS_KEPT:
            extension = raw.partition(b".")[2]
            self._fields[extension] = self._fields[extension.rstrip(b"\0")] = field
        return key, field

    def _close(self, items: list[Item], following: int) -> None:
        """Gives the open sample, if any. The next item begins at `following`."""
        if (key := self._key) is not None:
            items.append(self._flaw or (self._shaped(key) if self._reshapes else self._sample))
            if self.starts is not None:
                self.starts.append(self._start)
            self._keys.add(key)
            if len(self._keys) == _KEYS_KEPT:
                self._first_keys = self._first_keys or self._keys
                self._older_keys, self._keys = self._keys, set()
            self._key = self._flaw = None
            self._size, self._unwanted = 0, []
        self._start = following

    def _shaped(self, key: str) -> Item:
        sample = self._sample
        for column in self.options.columns or ():
            if column not in sample:
                fields = [*islice(sample, 2, None), *self._unwanted]
                return self._bad(f"sample {key!r} has no field {column!r}, only {fields!s:.500}", offset=self._start)
        if problem := convert(sample, self.options.types):
            return self._bad(f"in sample {key!r}, {problem}", offset=self._start)
        return sample

    def _no_header(self, block: bytes, offset: int) -> str:
        if self._zeros > 1:
            return "there is data after the archive's end mark, and it is not another archive"
        if offset:
            return "the archive is corrupt: a header's checksum is wrong"
        what = actual_kind(block)
        return f"this is not a tar archive but {what}" if what else "this is not a tar archive, or a corrupt one"

    def _fail(self, items: list[Item], problem: str, offset: int) -> None:
        items.append(self._break(problem, offset=offset))
        if self.starts is not None:
            self.starts.append(self._start)
