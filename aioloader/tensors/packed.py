"""Documents of tokens, the rows that `pack` lays them in, and the batch that transformers takes."""

import re
from array import array as stdlib_array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.errors import CollateError
from aioloader.tensors.collate import as_tensor, collate
from aioloader.tensors.padding import IGNORED, LABEL_MASKS

_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
_MADE_BY_PACK = ("input_ids", "position_ids", "attention_mask")
_WHOLE_NUMBERS = ("labels", "position_ids", "attention_mask", *LABEL_MASKS)
# transformers' names for pictures, whose first axis may equal the number of tokens by chance.
_MEDIA = re.compile(r"pixel_(values|attention_mask)|.*_grid_thw$|image_sizes$").match
_PER_TOKEN = re.compile(r".*(masks?|type_ids)$").match
_TO_ALL = (
    "give it to all of them before pack(), or to none. To learn a whole document, its 'labels' are its 'input_ids'"
)


@dataclass(slots=True)
class Document:
    """Each of `fields` has an entry for each token. `arrays`, such as images, belong to the document as a whole."""

    tokens: NDArray[np.int64]
    fields: dict[Any, NDArray[Any]]
    only_eos: bool = False  # it was empty, and so could not show which of its fields are per token
    arrays: dict[Any, Any] = field(default_factory=dict)
    unsure: dict[Any, Any] = field(default_factory=dict)  # as they were given: fields that may be `arrays` after all

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + sum(array.nbytes for array in {**self.fields, **self.arrays}.values())

    def __getitem__(self, part: Any) -> "Document":
        for name in self.arrays:
            raise ValueError(
                f"the document has {len(self):,} tokens, more than a row, and its {name!r} cannot be cut with them: "
                "filter or shorten such documents before pack()"
            )
        return Document(self.tokens[part], {name: array[part] for name, array in self.fields.items()}, self.only_eos)

    @classmethod
    def of(cls, sample: Any, eos: int | None, *, whole: bool = False) -> "Document":
        tokens = _token_ids(sample)
        fields, arrays = _fields_of(sample, len(tokens), whole) if isinstance(sample, Mapping) else ({}, {})
        unsure = {name: sample[name] for name, array in fields.items() if whole and array.ndim > 1}
        real = fields.pop("attention_mask", None)
        for name in LABEL_MASKS:
            if name in fields:
                fields["labels"] = np.where(fields[name], fields.get("labels", tokens), IGNORED)
        document = cls(tokens, fields)
        if real is not None and not real.all():  # The tokenizer has padded it.
            document = document[real.astype(bool)]
        document = document if eos is None else document._ended(eos)
        document.arrays, document.unsure = arrays, unsure
        return document

    def _ended(self, eos: int) -> "Document":
        """The end has the last token's fields, and is learned if that token is."""
        fields = {}
        for name, array in self.fields.items():
            last = array[-1:] if len(array) else np.zeros((1, *array.shape[1:]), array.dtype)
            if name == "labels":
                learned = len(array) and array[-1] != IGNORED
                last = np.array([eos if learned and self._labels_are_tokens() else IGNORED])
            elif name == "position_ids" and len(array):
                last = last + 1
            fields[name] = np.concatenate([array, last])
        return Document(np.concatenate([self.tokens, (eos,)]), fields, only_eos=not len(self))

    def _labels_are_tokens(self) -> bool:
        labels = self.fields["labels"]
        return bool(((labels == self.tokens) | (labels == IGNORED)).all())


def agree_on_fields(documents: Sequence[Document], describe: Callable[[int], str]) -> None:
    """An array that is not per token in one document has one entry for each token of another only by chance."""
    for name, other in {name: at for at, each in enumerate(documents) for name in each.arrays}.items():
        for at, document in enumerate(documents):
            if name in document.unsure:
                del document.fields[name]
                document.arrays[name] = _tensor(document.unsure.pop(name))
            elif name in document.fields:
                raise ValueError(
                    f"pack() finds that the field {name!r} has an entry for each token in {describe(at)}, but not in "
                    f"{describe(other)}. If it is not meant to be per token, give it a second axis"
                )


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


def _fields_of(sample: Mapping[Any, Any], length: int, whole: bool) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Those that are per token, and the other arrays. Text, and single numbers such as an id, are left out."""
    fields, arrays = {}, {}
    for name, value in sample.items():
        if name == "input_ids" or value is None:
            continue
        size = len(value) if isinstance(value, _SEQUENCES) and getattr(value, "ndim", 1) > 0 else None
        array = _numbers(value) if size == length and not _MEDIA(str(name)) else None
        if name in _WHOLE_NUMBERS:
            kinds = "iu" if name in ("labels", "position_ids") else "biuf"
            if array is None or array.ndim != 1 or (length and array.dtype.kind not in kinds):
                remedy = "use -100 for the tokens that are not to be learned" if name == "labels" else "make it so"
                raise ValueError(
                    f"{name!r} must have one whole number for each of the {length} 'input_ids', but it has "
                    f"{'one value' if size is None else f'{size} entries'}: {remedy}, or remove it before pack()"
                )
            fields[name] = array.astype(np.int64, copy=False) if kinds == "iu" or not length else array
        elif array is not None:
            if length:
                fields[name] = array
        elif _has_array(value):
            if not whole or (tensor := _tensor(value)) is None or (tensor.ndim == 1 and _PER_TOKEN(str(name))):
                raise ValueError(
                    f"pack() cannot carry the field {name!r}, which does not have an entry for each of the {length} "
                    "'input_ids': remove it before pack(), or keep the documents apart with bucket(). Images and the "
                    "like need whole=True, and one array for each document"
                )
            arrays[name] = tensor
    return fields, arrays


def _tensor(value: Any) -> Any:
    """None unless it is one array of numbers."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, list | tuple) and all(
        torch.is_tensor(each) and each.shape == value[0].shape for each in value
    ):
        return torch.stack(value)
    return None if (array := _numbers(value)) is None else as_tensor(array)


def _joined(name: Any, arrays: list[torch.Tensor], error: type[Exception]) -> torch.Tensor:
    if len(shapes := {tuple(array.shape[1:]) for array in arrays}) > 1:
        raise error(f"the field {name!r} has the shapes {sorted(shapes)} after its first axis: make them equal")
    return torch.cat(arrays)


def _has_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim > 0 and len(value) > 0 and (torch.is_tensor(value) or value.dtype.kind not in "USO")
    if isinstance(value, Mapping):  # Lists in a record's metadata are no input of a model.
        return any(_has_array(each) for each in value.values() if not isinstance(each, list | tuple))
    if not (isinstance(value, _SEQUENCES) and value):
        return False
    return all(isinstance(each, int | float | np.number) for each in value) or _has_array(value[0])


def _numbers(value: Any) -> NDArray[Any] | None:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.array(value)
    except ValueError:  # Its entries differ in shape.
        return None
    return array if array.dtype.kind in "biuf" else None


class RowMaker:
    def __init__(self, length: int, pad: int) -> None:
        self._length = length
        self._pad = pad
        self._positions = np.arange(length)

    def row(self, pieces: Sequence[Document]) -> dict[Any, torch.Tensor]:
        pieces = [piece for piece in pieces if piece.tokens.size]
        tokens, positions, mask = (np.zeros(self._length, np.int64) for _ in range(3))
        filled = 0
        for piece in pieces:
            start, filled = filled, filled + piece.tokens.size
            tokens[start:filled], positions[start:filled] = piece.tokens, self._positions[: filled - start]
            if "position_ids" in piece.fields:
                positions[start:filled] = piece.fields["position_ids"]
                if start and positions[start] == positions[start - 1] + 1:
                    raise ValueError(
                        "a document's 'position_ids' go on from those of the one before it, so a model would take the "
                        "two for one: start them anew in each document, or remove them before pack()"
                    )
        mask[:filled], tokens[filled:] = 1, self._pad
        fields = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        for name in dict.fromkeys(name for piece in pieces for name in piece.fields if name != "position_ids"):
            fields[name] = self._column(name, pieces)
        row = {name: torch.from_numpy(array) for name, array in fields.items()}
        for name in dict.fromkeys(name for piece in pieces for name in piece.arrays):
            row[name] = _joined(name, [piece.arrays[name] for piece in pieces if name in piece.arrays], ValueError)
        return row

    def _column(self, name: Any, pieces: Sequence[Document]) -> NDArray[Any]:
        arrays = [piece.fields[name] for piece in pieces if name in piece.fields]
        if len(arrays) < len(pieces) and any(name not in each.fields and not each.only_eos for each in pieces):
            raise ValueError(f"only some documents have the field {name!r}: {_TO_ALL}")
        if len(shapes := {array.shape[1:] for array in arrays}) > 1:
            raise ValueError(f"the field {name!r} has the shapes {sorted(shapes)} for a token: make them equal")
        shape, kind = (self._length, *arrays[0].shape[1:]), np.result_type(*{array.dtype for array in arrays})
        column = np.full(shape, IGNORED if name == "labels" else 0, kind)
        blank = column[:1].copy()
        arrays = [piece.fields.get(name, blank) for piece in pieces]
        column[: sum(map(len, arrays))] = np.concatenate(arrays)
        return column


def collate_packed(rows: Sequence[Mapping[str, Any]], *, flash_attention: bool = False) -> dict[str, Any]:
    """Makes `pack`'s `rows` into the arguments of a transformers model, in which no document attends to another.

    Attention finds the documents from `position_ids`, but only without an `attention_mask` and a cache. Other layers
    and FlashAttention take `seq_idx` or `cu_seq_lens_q`. `labels` is -100 on the padding and on each document's first
    token. `flash_attention` makes the batch one long row, as the kernels of flash-linear-attention need. Fields that
    are not per token, such as `pixel_values`, are joined along their first axis.
    """
    for row in rows:
        if not isinstance(row, Mapping) or not all(name in row for name in _MADE_BY_PACK):
            found = f"the keys {list(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
            raise CollateError(f"collate_packed takes the rows that pack() makes, but got {found}")
    arrays = dict.fromkeys(name for row in rows for name in row if _is_joined(name, row))
    if odd := {name for row in rows for name in row if name not in arrays and not all(name in other for other in rows)}:
        raise CollateError(f"only some of the packed rows have the field {min(odd, key=str)!r}: {_TO_ALL}")
    stacked = [{name: value for name, value in row.items() if name not in arrays} for row in rows]
    batch: dict[str, Any] = collate([{"labels": row["input_ids"], **row} for row in stacked])
    padding = batch.pop("attention_mask") == 0
    # As one document, since each restart of the positions costs FlashAttention a sequence.
    batch["position_ids"] = positions = torch.where(padding, padding.cumsum(1) - 1, batch["position_ids"])
    firsts = positions.diff(prepend=positions[:, :1]) != 1  # as transformers finds them
    batch["labels"] = batch["labels"].masked_fill(padding | firsts, IGNORED)
    bounds = torch.from_numpy(np.append(np.flatnonzero(firsts.numpy()), firsts.numel()).astype(np.int32))
    longest = int(bounds.diff().max())
    if flash_attention:
        batch = {name: value.flatten(0, 1)[None] if torch.is_tensor(value) else value for name, value in batch.items()}
    batch["seq_idx"] = firsts.view_as(batch["position_ids"]).cumsum(1, dtype=torch.int32) - 1
    batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    batch |= {name: _joined(name, [row[name] for row in rows if name in row], CollateError) for name in arrays}
    return batch | {"use_cache": False}


def _is_joined(name: Any, row: Mapping[Any, Any]) -> bool:
    value = row[name]
    return torch.is_tensor(value) and value.ndim > 0 and bool(_MEDIA(str(name)) or len(value) != len(row["input_ids"]))
