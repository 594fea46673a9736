"""`read(filters=)`: which files, row groups and rows an expression of pyarrow's can match."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import product
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.checks import require

_MOST_CASES = 64


@cache
def _pyarrow() -> Any:
    for part in ("acero", "compute", "dataset", "fs", "parquet"):
        require(f"pyarrow.{part}", "tables", "filters=")
    return require("pyarrow", "tables", "filters=")


def _plain(schema: Any) -> Any:
    """Polars writes text as views, which pyarrow can neither compare nor pick from."""
    arrow = _pyarrow()
    plain = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}

    def changed(field: Any) -> Any:
        kind = field.type
        if "_view" not in str(kind):
            return field
        if arrow.types.is_struct(kind):
            return field.with_type(arrow.struct(map(changed, kind)))
        if arrow.types.is_dictionary(kind):
            return field.with_type(arrow.dictionary(kind.index_type, plain.get(str(kind.value_type), kind.value_type)))
        is_list = hasattr(kind, "value_field")
        return field.with_type(arrow.large_list(changed(kind.value_field)) if is_list else plain.get(str(kind), kind))

    return arrow.schema(map(changed, schema))


def without_views(batch: Any) -> Any:
    return batch.cast(_plain(batch.schema)) if any("_view" in str(kind) for kind in batch.schema.types) else batch


class Bounds(NamedTuple):
    """What statistics say of a column. They leave out NaN."""

    low: Any
    high: Any
    has_nulls: bool


@dataclass(frozen=True, eq=False)
class RowFilter:
    expression: Any
    folders: Any = None  # the schema of the columns that folders give
    constants: Mapping[str, Any] = field(default_factory=dict)  # their values for one file
    conjunctions: Sequence[Sequence[Any]] = ()  # if it was given as triples

    @classmethod
    def of(cls, filters: Any) -> "RowFilter":
        arrow = _pyarrow()
        if isinstance(filters, arrow.compute.Expression):
            if "FieldPath(" in str(filters):
                raise ValueError("filters= must name its columns, and not give their positions")
            return cls(filters)
        try:
            conjunctions = [filters] if isinstance(filters[0][0], str) else filters
            if not all(isinstance(name, str | tuple) for each in conjunctions for name, _, _ in each):
                raise TypeError("a triple begins with a column's name")
            return cls(arrow.parquet.filters_to_expression(filters), conjunctions=conjunctions)
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(
                "filters= takes an expression of pyarrow.compute, or triples such as [('year', '>=', 2020)], not "
                f"{filters!r:.200} ({error}). For a function, use filter()"
            ) from None

    def text(self) -> str:
        """All of it, in every process the same. `str` abridges a long set of values, and shows it in any order."""
        arrow, sets = _pyarrow(), []
        for part in arrow.ipc.open_file(self.expression.__reduce__()[1][0]).get_batch(0).columns:
            if arrow.types.is_struct(part.type) and part.type.get_field_index("value_set") >= 0:
                values = part.field("value_set").flatten()
                sets.append(sorted(re.split(",?\n", values.to_string(window=len(values)))))
        return re.sub("(?s)value_set=.*?null_matching", "", str(self.expression)) + str(sets)

    def with_folders(self, partitions: Sequence[Mapping[str, Any]]) -> "RowFilter":
        names = {name: None for each in partitions for name in each if name in str(self.expression)}
        table = _pyarrow().table({name: [each.get(name) for each in partitions] for name in names})
        return replace(self, folders=table.schema)

    def schema(self, stored: Any = ()) -> Any:
        """Of the columns that it uses, given a file's schema. Raises ValueError if it cannot be applied."""
        known = {each.name: each for each in [*(self.folders or ()), *_plain(stored)]}
        text = str(self.expression)
        used = [each for name, each in known.items() if name in text]
        if problem := self._problem(used):
            names = ", ".join(map(repr, known)) or "none"
            raise ValueError(f"filters= cannot be applied to the columns {names:.1000}: {problem}")
        # The name of one column may be part of another's.
        return _pyarrow().schema([each for each in used if self._problem([x for x in used if x is not each])])

    def _problem(self, fields: list[Any]) -> str | None:
        arrow = _pyarrow()
        try:
            found = self._evaluated(arrow.Table.from_batches([], arrow.schema(fields)))
        except arrow.ArrowException as error:
            missing = re.match(r"No match for (?:FieldRef\.Name\((.*?)\)|(.*?)) in ", str(error))
            return f"there is no column {missing[1] or missing[2]!r}" if missing else str(error)
        return None if found.type == arrow.bool_() else f"it gives {found.type}, and not true or false"

    def _evaluated(self, table: Any) -> Any:
        acero = _pyarrow().acero
        source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
        plan = acero.Declaration("project", acero.ProjectNodeOptions([self.expression]), [source])
        return plan.to_table(use_threads=False).column(0)

    def matches(self, batch: Any, schema: Any) -> NDArray[np.bool_]:
        """For each row of a batch, which has the columns of `schema` that no folder gives."""
        arrow, own = _pyarrow(), {*batch.schema.names}
        columns = [
            batch.column(name).cast(kind)
            if name in own
            else arrow.repeat(arrow.scalar(self.constants.get(name), kind), len(batch))
            for name, kind in zip(schema.names, schema.types, strict=True)
        ]
        found = self._evaluated(arrow.table(columns or [arrow.nulls(len(batch))], schema.names or [""]))
        return np.asarray(found.fill_null(False).to_numpy(), bool)

    def may_match(self, schema: Any, parts: Sequence[Mapping[str, Any]]) -> list[bool]:
        """For each file or row group, given the `Bounds` or the one value of some of its columns."""
        arrow = _pyarrow()
        form, disk = arrow.dataset.IpcFileFormat(), arrow.fs.LocalFileSystem()  # Nothing is read.
        cases = [
            form.make_fragment(str(at), disk, case) for at, known in enumerate(parts) for case in _cases(schema, known)
        ]
        left = arrow.dataset.FileSystemDataset(cases, schema, form, disk).get_fragments(self.expression)
        found = {int(case.path) for case in left}
        return [at in found for at in range(len(parts))]

    def of_folders(self) -> "RowFilter | None":
        """One that needs no file's columns and matches at least as much, if that can be told without a file."""
        with suppress(ValueError):
            self.schema()
            return self
        own = [[each for each in triples if each[0] in self.folders.names] for triples in self.conjunctions]
        return replace(RowFilter.of(own), folders=self.folders) if own and all(own) else None


def _cases(schema: Any, known: Mapping[str, Any]) -> list[Any]:
    """Expressions of which one is true for each row."""
    arrow = _pyarrow()
    choices, count = [[arrow.compute.scalar(True)]], 1
    for name, kind in zip(schema.names, schema.types, strict=True):
        column, kind = arrow.compute.field(name), kind.value_type if arrow.types.is_dictionary(kind) else kind
        with suppress(KeyError, TypeError, ValueError, OverflowError, arrow.ArrowException):
            if not isinstance(found := known[name], Bounds):
                cases = [column.is_null() if found is None else column == arrow.scalar(found, kind)]
            elif found.low <= found.high and not arrow.types.is_time(kind):  # Python's times have no nanoseconds.
                cases = [(column >= arrow.scalar(found.low, kind)) & (column <= arrow.scalar(found.high, kind))]
                cases += [column == arrow.scalar(np.nan, kind)] if arrow.types.is_floating(kind) else []
                cases += [column.is_null()] * found.has_nulls
            else:
                continue
            if count * len(cases) <= _MOST_CASES:
                choices, count = [*choices, cases], count * len(cases)
    return [reduce(and_, each) for each in product(*choices)]
