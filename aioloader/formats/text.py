"""What the formats made of lines share: line ends, wide encodings, offsets and the limit on a record's size."""

import codecs
import io
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Mark, Options, Parser, actual_kind
from aioloader.tensors.table import Table

WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # in this order, as one's mark begins with another's


def declared(head: bytes, given: str | None) -> tuple[str | None, int]:
    """The encoding of the byte-order mark, or else `given`, and the mark's size. Raises LookupError for `given`."""
    for encoding in ("utf-8", *WIDE):
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    name = given and codecs.lookup(given).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        if head:
            raise LookupError(f'there is no byte-order mark, so pass "{name}-le" or "{name}-be"')
        return None, 0
    if name is not None and name not in WIDE and (not name or "\r\n".encode(name) != b"\r\n"):
        raise LookupError(f"lines in {given!r} cannot be told apart")
    return name, 0


def not_text(encoding: str | None) -> str:
    """What to say of bytes that do not decode."""
    return (
        f"is not {encoding or 'UTF-8'} text: pass the file's encoding="
        + '. Excel saves Western text as encoding="cp1252"' * (encoding != "cp1252")
    )


def has_lone_return(text: bytes) -> bool:
    if b"\r" not in text:
        return False
    codes = np.frombuffer(text, np.uint8)
    return bool((codes[1:][codes[:-1] == ord("\r")] != ord("\n")).any())


class TextParser(Parser):
    """Cuts bytes into lines, with their ends, for `_begin` and `_records`. UTF-16 and UTF-32 arrive as UTF-8.

    The mark stays at the start of the file until `_begin` has learnt the context.
    """

    _is_json = False

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._offset, self._line, self._context = mark or Mark()  # of the first of `_lines`
        if self._context is None:
            self._line = 0
        self._head: bytes | None = b""  # None once the encoding is known
        self._lines: list[bytes] = []  # complete, but not yet part of an item
        self._held = 0  # their size
        self._retry_at = 0
        self._tail: list[bytes] = []  # the line that has not ended
        self._tail_size = 0
        self._problem: str | None = None  # why there will be no more lines
        self._to_skip = options.skip_rows or 0
        if self._context is not None:
            self._use(self._context["encoding"] or declared(b"", options.encoding)[0])

    def _begin(self, lines: list[bytes], final: bool) -> tuple[dict[str, Any], int] | FormatError | None:
        """The context and how many lines lie above the records, or None if it takes more lines to tell."""
        raise NotImplementedError

    def _records(self, lines: list[bytes], final: bool) -> tuple[Sequence[Item], Sequence[int], int]:
        """The items, the index of the line where each begins, and how many lines are done with."""
        raise NotImplementedError

    def _regular(self, text: bytes) -> Table | None:
        """What `_records` would give for UTF-8 `text`, if each line is a good record and they can be read by column.

        It ends with a newline. To cut it into lines would cost a good part of what reading it by column does.
        """
        return None

    def mark(self) -> Mark:
        return Mark() if self._context is None else Mark(self._offset, self._line, self._context)

    def feed(self, data: bytes) -> Sequence[Item]:
        return self._advance(data, final=False)

    def finish(self, *, whole: bool = True) -> Sequence[Item]:
        return self._advance(b"", final=True)

    def _advance(self, data: bytes, final: bool) -> Sequence[Item]:
        if self.broken:
            return []
        if self._head is not None:
            data = self._head = self._head + data
            if len(data) < HEAD_BYTES and not final:
                return []
            try:
                encoding, self._offset = declared(data, self.options.encoding)
            except LookupError as error:
                return [self._stop(self._break(f"encoding= cannot be used: {error}"))]
            if what := actual_kind(data, json=not self._is_json):
                return [self._stop(self._break(f"this is not {'JSONL' if self._is_json else 'a table'} but {what}"))]
            if encoding is None and b"\0" in data[:4]:
                problem = 'this is not UTF-8 text. If it is UTF-16, pass encoding="utf-16-le" or "utf-16-be"'
                return [self._stop(self._break(problem))]
            self._use(encoding)
            data = data[self._offset :]
        uncut = self._context is not None and self.starts is None and not (final or self._lines or self._wide)
        if uncut and (table := self._read_uncut(data)) is not None:
            return table
        self._split(self._narrow(data, final), final)
        if self._held < self._retry_at and not (final or self._problem):
            return []
        items = self._drain(final and not self._problem, irregular=uncut)
        if self._problem and not self.broken:
            # Lines that wait for the context lie above the one that is wrong.
            index = len(self._lines) if self._context is None else 0
            items = [*items, self._stop(self._bad_line(self._problem, index, breaking=True))]
        # Waiting for twice as much keeps a record of many lines linear in time.
        self._retry_at = min(2 * self._held, self.options.limits.max_record_bytes + 1)
        return items

    def _read_uncut(self, data: bytes) -> Table | None:
        """The lines that `data` completes, if they are regular. Otherwise nothing changes."""
        end = data.rfind(b"\n") + 1
        if not (end and self._by_column) or b"\r" in data[end:-1]:  # A lone CR would end a line too.
            return None
        if self._tail_size + len(data) > self.options.limits.max_record_bytes:
            return None
        if (table := self._regular(b"".join([*self._tail, memoryview(data)[:end]]))) is not None:
            self._offset += self._tail_size + end
            if self._line is not None:
                self._line += len(table)
            self._tail, self._tail_size = [data[end:]] if end < len(data) else [], len(data) - end
        return table

    @property
    def _by_column(self) -> bool:
        """Whether `_regular` is worth a try."""
        return False

    def _use(self, encoding: str | None) -> None:
        self._head = None
        self._encoding = encoding
        self._wide = codecs.getincrementaldecoder(encoding)("surrogatepass") if encoding in WIDE else None
        self._line_encoding = "utf-8" if self._wide else encoding

    def _text(self, line: bytes) -> str:
        """Raises UnicodeError."""
        return line.decode(self._line_encoding or "utf-8")

    def _narrow(self, data: bytes, final: bool) -> bytes:
        if not self._wide:
            return data
        try:
            text = self._wide.decode(data, final)
        except UnicodeDecodeError as error:
            text = error.object[: error.start].decode(str(self._encoding), "surrogatepass")
            self._problem = f"the file is truncated or is not {self._encoding} ({error.reason})"
        return text.encode("utf-8", "surrogatepass")

    def _split(self, data: bytes, final: bool) -> None:
        tail, limit = self._tail, self.options.limits.max_record_bytes
        lines: list[bytes] = []
        size = self._tail_size + len(data)
        after_return = bool(tail) and tail[-1].endswith(b"\r")
        if data:
            tail.append(data)
        self._tail_size = size
        if tail and (final or after_return or b"\n" in data or b"\r" in data):
            text = b"".join(tail)
            # `readlines` is several times as quick as `splitlines`.
            lines = text.splitlines(keepends=True) if has_lone_return(text) else io.BytesIO(text).readlines()
            # A CR may be the first half of a CRLF.
            ends = b"\r" if self._problem else b"" if final else b"\n"
            self._tail = [] if lines[-1].endswith((ends, b"\n")) else [lines.pop()]
            self._tail_size = sum(map(len, self._tail))
        if size > limit:
            sizes = [*map(len, lines), self._tail_size]
            if max(sizes) > limit:
                del lines[next(index for index, each in enumerate(sizes) if each > limit) :]
                self._problem = self._too_long()
                size = sum(map(len, lines)) + self._tail_size
        self._lines += lines
        self._held += size - self._tail_size

    def _drain(self, final: bool, irregular: bool) -> Sequence[Item]:
        if self._context is None:
            above = min(self._to_skip, len(self._lines))
            self._to_skip -= above
            while above < len(self._lines) and self._lines[above].isspace():
                above += 1
            self._drop(above)
            begun = self._begin(self._lines, final or bool(self._problem)) if self._lines else None
            if begun is None:
                return []
            if isinstance(begun, FormatError):
                return [self._stop(begun)]
            self._context = {"encoding": self._encoding, **begun[0]}
            self._drop(begun[1])
        lines = self._lines
        tried = not irregular and self._by_column and lines and lines[-1].endswith(b"\n")
        table = self._regular(b"".join(lines)) if tried else None
        items, firsts, used = self._records(lines, final) if table is None else (table, range(len(table)), len(table))
        if self.starts is not None:
            offsets = list(accumulate(self._sizes(self._lines), initial=self._offset))
            self.starts.extend(map(offsets.__getitem__, firsts))
        self._drop(used)
        return items

    def _sizes(self, lines: list[bytes]) -> list[int]:
        """As they are in the file."""
        if self._wide:
            wide = str(self._encoding)
            return [len(line.decode("utf-8", "surrogatepass").encode(wide, "surrogatepass")) for line in lines]
        return list(map(len, lines))

    def _drop(self, count: int) -> None:
        kept = sum(map(len, self._lines[count:]))
        self._offset += sum(self._sizes(self._lines[:count])) if self._wide else self._held - kept
        if self._line is not None:
            self._line += count
        del self._lines[:count]
        self._held = kept

    def _stop(self, error: FormatError) -> FormatError:
        if self.starts is not None:
            self.starts.append(self.mark().offset)
        return error

    def _too_long(self) -> str:
        return self.options.limits.too_large("a record is")

    def _bad_line(self, problem: str, index: int, *, breaking: bool = False) -> FormatError:
        make = self._break if breaking else self._bad
        if self._line is None:
            return make(problem, offset=self._offset + sum(self._sizes(self._lines[:index])))
        return make(problem, line=self._line + index + 1)
