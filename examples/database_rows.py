"""Read rows by id, a hundred to a query, with one connection for each worker thread."""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

import aioloader


def create(path: Path) -> None:
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("create table readings (id integer primary key, value real)")
        database.executemany("insert into readings values (?, ?)", [(n, n / 2) for n in range(1000)])


def read_rows(ids: list[int], database: sqlite3.Connection) -> list[dict]:
    query = f"select id, value from readings where id in ({', '.join('?' * len(ids))})"
    values = dict(database.execute(query, ids))
    return [{"id": each, "value": values[each]} for each in ids]


def main(path: Path) -> None:
    create(path)
    pipeline = (
        aioloader.source(range(1000))
        .shuffle()
        .map(read_rows, batch_size=100, setup=lambda: contextlib.closing(sqlite3.connect(path)), concurrency=2)
        .batch(64)
    )
    with aioloader.Loader(pipeline) as loader:
        print(f"the values add up to {sum(batch['value'].sum() for batch in loader):.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "readings.db")
