"""Documents of tokens, the rows that `pack` lays them in, and the batch that transformers takes."""

from array import array as stdlib_array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.errors import CollateError
from aioloader.log import log
from aioloader.tensors.collate import collate
from aioloader.tensors.padding import IGNORED

_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
_MADE_BY_PACK = ("input_ids", "position_ids", "attention_mask")


@dataclass(slots=True)
class Document:
    """Each of `fields` has an entry for each token. `left_out` names those that are there, but cannot be packed."""

    tokens: NDArray[np.int64]
    fields: dict[Any, NDArray[Any]]
    left_out: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + sum(array.nbytes for array in self.fields.values())

    def __getitem__(self, part: Any) -> "Document":
        return Document(self.tokens[part], {name: array[part] for name, array in self.fields.items()}, self.left_out)

    @classmethod
    def of(cls, sample: Any, eos: int | None) -> "Document":
        tokens = _token_ids(sample)
        fields, left_out = _aligned(sample, len(tokens)) if isinstance(sample, Mapping) else ({}, ())
        document = cls(tokens, fields, left_out)
        mask = sample.get("attention_mask") if isinstance(sample, Mapping) else None
        if isinstance(mask, _SEQUENCES) and len(mask) == len(tokens) and 0 in mask:  # The tokenizer has padded it.
            document = document[np.asarray(mask).astype(bool)]
        return document if eos is None else document._ended(eos)

    def _ended(self, eos: int) -> "Document":
        """The end has the last token's fields, and is learned if that token is."""
        fields = {}
        for name, array in self.fields.items():
            last = array[-1:] if len(array) else np.zeros((1, *array.shape[1:]), array.dtype)
            if name == "labels":
                learned = len(array) and array[-1] != IGNORED
                last = np.array([eos if learned and self._labels_are_tokens() else IGNORED])
            fields[name] = np.concatenate([array, last])
        return Document(np.concatenate([self.tokens, (eos,)]), fields, self.left_out)

    def _labels_are_tokens(self) -> bool:
        labels = self.fields["labels"]
        return bool(((labels == self.tokens) | (labels == IGNORED)).all())


def _token_ids(sample: Any) -> NDArray[np.int64]:
    found = sample.get("input_ids", sample) if isinstance(sample, Mapping) else getattr(sample, "ids", sample)
    if type(found) is list and found and type(found[0]) is int:
        with suppress(TypeError, OverflowError):  # This is twice as quick as NumPy, which first looks for a type.
            return np.frombuffer(stdlib_array("q", found), np.int64)
    array = np.asarray(found if isinstance(found, _SEQUENCES) else None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        shape = f" of {array.dtype} with shape {array.shape}" if array.ndim else ""
        shape += f" with the keys {list(found)!s:.200}" if isinstance(found, Mapping) else ""
        raise TypeError(
            "pack() takes a flat list, array or tensor of token ids, or a dict that has one as 'input_ids', "
            f"not a {type(found).__name__}{shape}: tokenize in a map stage first"
        )
    return array.astype(np.int64, copy=not isinstance(found, list))


def _aligned(sample: Mapping[Any, Any], length: int) -> tuple[dict[Any, NDArray[Any]], tuple[Any, ...]]:
    fields, left_out = {}, []
    for name, value in sample.items():
        if name in _MADE_BY_PACK or value is None:
            continue
        size = len(value) if isinstance(value, _SEQUENCES) and getattr(value, "ndim", 1) > 0 else None
        array = _numbers(value) if size == length else None
        if name == "labels" and size is not None:
            if array is None or array.ndim != 1 or (length and array.dtype.kind not in "iu"):
                raise ValueError(
                    f"'labels' must have one whole number for each of the {length} 'input_ids', but it has {size} "
                    "entries: use -100 for the tokens that are not to be learned"
                )
            fields[name] = array.astype(np.int64, copy=False)
        elif array is not None:
            if length:
                fields[name] = array
        elif name == "labels" or (size and size > 8 and abs(size - length) <= 2):  # It seems meant to be aligned.
            left_out.append(name)
    return fields, tuple(left_out)


def _numbers(value: Any) -> NDArray[Any] | None:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.array(value)
    except ValueError:  # Its entries differ in shape.
        return None
    return array if array.dtype.kind in "biuf" else None


class RowMaker:
    """It remembers what it has warned of."""

    def __init__(self, length: int, pad: int) -> None:
        self._length = length
        self._pad = pad
        self._positions = np.arange(length)
        self._warned: set[Any] = set()

    def row(self, pieces: Sequence[Document]) -> dict[Any, torch.Tensor]:
        pieces = [piece for piece in pieces if piece.tokens.size]
        tokens, positions, mask = (np.zeros(self._length, np.int64) for _ in range(3))
        filled = 0
        for piece in pieces:
            start, filled = filled, filled + piece.tokens.size
            tokens[start:filled], positions[start:filled] = piece.tokens, self._positions[: filled - start]
            for name in piece.left_out:
                self._warn(name, "pack() leaves out the field %r, since it does not have a number for each token")
        mask[:filled], tokens[filled:] = 1, self._pad
        fields = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        for name in dict.fromkeys(name for piece in pieces for name in piece.fields):
            if (column := self._column(name, pieces)) is not None:
                fields[name] = column
        return {name: torch.from_numpy(array) for name, array in fields.items()}

    def _column(self, name: Any, pieces: Sequence[Document]) -> NDArray[Any] | None:
        arrays = [piece.fields[name] for piece in pieces if name in piece.fields]
        if name == "labels":
            if len(arrays) < len(pieces):
                self._warn(name, "some documents have %r and some do not: every token of the latter is learned")
            arrays = [piece.fields.get(name, piece.tokens) for piece in pieces]
        elif len(arrays) < len(pieces) or len({array.shape[1:] for array in arrays}) > 1:
            self._warn(
                name,
                "pack() leaves out the field %r from a row in which only some documents have it for each token. "
                "Give it to all of them or to none",
            )
            return None
        shape, kind = (self._length, *arrays[0].shape[1:]), np.result_type(*{array.dtype for array in arrays})
        column = np.full(shape, IGNORED if name == "labels" else 0, kind)
        column[: sum(map(len, arrays))] = np.concatenate(arrays)
        return column

    def _warn(self, name: Any, message: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning(message, name)


def collate_packed(rows: Sequence[Mapping[str, Any]], *, flash_attention: bool = False) -> dict[str, Any]:
    """Makes `pack`'s `rows` into the arguments of a transformers model, in which no document attends to another.

    The model finds the documents from `position_ids`, but only without an `attention_mask` and a cache. `labels` is
    -100 on the padding and on each document's first token. `flash_attention` adds the boundaries that its kernels
    take, for which the batch becomes one long row.
    """
    for row in rows:
        if not isinstance(row, Mapping) or not all(name in row for name in _MADE_BY_PACK):
            found = f"the keys {list(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
            raise CollateError(f"collate_packed takes the rows that pack() makes, but got {found}")
    if odd := {name for row in rows for name in row if not all(name in other for other in rows)} - {"labels"}:
        raise CollateError(
            f"only some of the packed rows have the field {odd.pop()!r}: pack() carries a field where it has a number "
            "for each token. Make it so in every document, or remove it before pack()"
        )
    batch: dict[str, Any] = collate([{"labels": row["input_ids"], **row} for row in rows])
    padding = batch.pop("attention_mask") == 0
    # As one document, since each restart of the positions costs FlashAttention a sequence.
    batch["position_ids"] = positions = torch.where(padding, padding.cumsum(1) - 1, batch["position_ids"])
    batch["labels"] = batch["labels"].masked_fill(padding | (positions == 0), IGNORED)
    if flash_attention:
        batch = {name: value.flatten(0, 1)[None] if torch.is_tensor(value) else value for name, value in batch.items()}
        starts = (positions.flatten() == 0).nonzero().flatten()
        bounds = torch.cat([starts, torch.tensor([positions.numel()])]).int()
        longest = int(bounds.diff().max())
        batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    return batch | {"use_cache": False}
