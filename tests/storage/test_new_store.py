"""A store is one class and one line in `STORES`."""

import pytest

from aioloader import FetchError, files, read, source
from aioloader.cli.main import main
from aioloader.storage.store import STORES, Body, Entry, Info, Store, Transient, final
from tests.shards import numbers, write_shards
from tests.support import load

CONTENTS = {}
FAILURES = []


class ToyStore(Store):
    async def get(self, location, on_length=None):
        if FAILURES:
            raise FAILURES.pop()
        if location not in CONTENTS:
            raise final(location, "there is no such toy", 404)
        return CONTENTS[location], Info(len(CONTENTS[location]), "1")

    async def stat(self, location, known=None):
        return (await self.get(location))[1]

    async def open(self, location, start, stop):
        data, info = await self.get(location)
        pieces = iter([data[start:stop]])

        async def read():
            return next(pieces, b"")

        return Body(info, start, read)

    async def list(self, folder, on_page):
        return [Entry(name, len(data)) for name, data in CONTENTS.items() if name.startswith(folder)]

    async def put(self, location, data):
        CONTENTS[location] = data


@pytest.fixture(autouse=True)
def toys(monkeypatch, tmp_path):
    monkeypatch.setitem(STORES, "toy", f"{__name__}:ToyStore")
    write_shards(tmp_path, "jsonl", [3, 2])
    CONTENTS.clear()
    CONTENTS.update({f"toy://box/in/{path.name}": path.read_bytes() for path in sorted(tmp_path.iterdir())})


@pytest.mark.parametrize("pattern", ["toy://box/in", "toy://box/*/*.jsonl", "toy://box/in/part-{000..001}.jsonl"])
def test_it_is_listed_fetched_and_read(pattern):
    assert load(files(pattern)) == list(CONTENTS)
    assert load(files(pattern).fetch()) == list(CONTENTS.values())
    assert numbers(load(read(pattern))) == list(range(5))


def test_it_keeps_an_index():
    assert main(["index", "toy://box/in"]) == 0
    assert "toy://box/in/part-000.jsonl.aioidx" in CONTENTS
    assert numbers(load(read("toy://box/in", indexed=True))) == list(range(5))


def test_it_gets_retries_and_the_cache(tmp_path):
    name = "toy://box/in/part-000.jsonl"
    streamed, fetched, first = read(name), source([name]).fetch(cache=tmp_path / "cache"), CONTENTS[name]
    FAILURES.append(Transient("dropped"))
    assert numbers(load(streamed)) == [0, 1, 2] and not FAILURES
    FAILURES.append(Transient("dropped"))
    assert load(fetched) == [first] and not FAILURES
    CONTENTS[name] = bytes(len(first))
    assert load(fetched) == [first]
    with pytest.raises(FetchError, match="no such toy"):
        load(source(["toy://box/none"]).fetch())
