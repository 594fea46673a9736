"""Programs whose defaults for data have changed since release 559f3ad, each with its upgrade step.

Only the released code may write golden/upgrades/data. After adding a case, run this from the project's root:

    mkdir ../released && git archive 559f3ad aioloader | tar -x -C ../released
    PYTHONPATH=../released python tests/upgrades_data.py
"""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import aioloader
from aioloader import Loader, Writer, files, read, source, tokens

GOLDEN = Path(__file__).resolve().parent / "golden/upgrades/data"
LONG = 30_000  # rows, so that a state lies beyond the first piece of the file that is parsed
INDEXED = ["short/western.csv", "short/western.jsonl", "short/headerless.csv", "short/wide.csv"]


def lines(first, count=6):
    return "".join(f'{{"n": {n}}}\n' for n in range(first, first + count)).encode()


def ids(first):
    return np.arange(first, first + 24, dtype="<u2").tobytes()


def card(*configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()


def texts(count):
    table = "".join(f"{n},Köln\n" for n in range(count))
    return {
        "western.csv": f"n,café\n{table}".encode("cp1252"),
        "western.jsonl": "".join(f'{{"n": {n}, "city": "Köln"}}\n' for n in range(count)).encode("cp1252"),
        "western.json": json.dumps([{"n": n, "city": "Köln"} for n in range(count)], ensure_ascii=False).encode(
            "cp1252"
        ),
        "wide.csv": f"n,city\n{table}".encode("utf-16-be"),
        "headerless.csv": table.encode(),
    }


def write_files():
    """In the current folder."""
    contents = {
        "splits/train.jsonl": lines(0),
        "splits/val.jsonl": lines(10),
        "splits/test.jsonl": lines(20),
        "hive/split=train/a.jsonl": lines(0),
        "hive/split=test/a.jsonl": lines(10),
        "configs/README.md": card({"config_name": "en", "data_dir": "en"}, {"config_name": "fr", "data_dir": "fr"}),
        "configs/en/train.jsonl": lines(0),
        "configs/en/test.jsonl": lines(10),
        "configs/fr/train.jsonl": lines(20),
        "named/README.md": card({"config_name": "default", "data_files": "a.csv", "column_names": ["q", "a"]}),
        "named/a.csv": b"why,because\nwho,me\nwhen,now\nwhere,here\nhow,so\nwhat,this\n",
        "mixed/a.jsonl": lines(0),
        "mixed/deep/b.jsonl": lines(10),
        "mixed/c.json": lines(20),
        "cached/a.jsonl": lines(0),
        "cached/b.jsonl": lines(10),
        "cached/a.arrow": b"",
        "cached/a.npy": b"",
        **{f"lists/{n}.json": json.dumps([n, n + 1]).encode() for n in range(6)},
        "ids/train.bin": ids(0),
        "ids/val.bin": ids(100),
        "ids/meta.pkl": b"",
        "more ids/a.bin": ids(0),
        "more ids/b.bin": ids(100),
        "more ids/c.dat": ids(200),
        **{f"pets/{name}/{n}.jpg": b"" for name in ("train/ant", "train/bee", "Val/bee", "Val/cow") for n in range(3)},
        **{f"nested/{name}/{time}/1.jpg": b"" for name in ("ant", "bee", "cow", "doe") for time in ("day", "night")},
        **{f"short/{name}": data for name, data in texts(9).items()},
        **{f"long/{name}": data for name, data in texts(LONG).items()},
    }
    for name, data in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)
    with zipfile.ZipFile("splits.zip", "w") as archive:
        for name in ("train", "test"):
            archive.writestr(zipfile.ZipInfo(f"{name}.jsonl"), contents[f"splits/{name}.jsonl"])


def chat(n):
    return {"input_ids": [n] * (n % 4 + 1), "labels": [n] * (n % 4 + 1)}


def with_image(n):
    return chat(n) | {"pixel_values": np.ones((7, 2))}


def partly_labelled(n):
    return chat(n) if n % 2 else {"input_ids": chat(n)["input_ids"]}


def chats(make=chat):
    return source(range(1, 30)).shuffle().map(make)


def length(sample):
    return len(sample["input_ids"])


class Case(NamedTuple):
    """`make` takes the options of the released program, and then with those of its upgrade `step`."""

    make: Callable
    step: dict
    taken: int = 3  # before the state is saved


def reading(pattern, step, taken=3, **options):
    return Case(lambda pattern=pattern, **added: read(pattern, **options, **added).shuffle(window=4), step, taken)


ALL, WESTERN = {"split": "all"}, {"encoding": "cp1252"}
TEXTS = {
    **dict.fromkeys(("western.csv", "western.jsonl", "western.json"), WESTERN),
    "wide.csv": {"encoding": "utf-16-be"},
    "headerless.csv": {"header": True},
}
CASES = {
    "splits": reading("splits", ALL, 8),
    "splits in a zip": reading("splits.zip", ALL),
    "a Hive column named split": reading("hive", ALL),
    "configs": reading("configs", ALL),
    "the splits of a config": reading("configs", ALL, config="en"),
    "one split": reading("splits", {}, split="validation"),
    "a card's column names": reading("named", {"header": True}, 2, split="train"),
    "json beside jsonl": reading("mixed", {"pattern": "mixed/**/*.jsonl"}),
    "other formats": reading("cached", {"format": "jsonl"}),
    "a list on one line": reading("lists", {"skip_rows": 0}),
    **{f"short {name}": reading(f"short/{name}", step) for name, step in TEXTS.items()},
    **{f"long {name}": reading(f"long/{name}", step, LONG - 50) for name, step in TEXTS.items()},
    **{f"indexed {path}": reading(path, TEXTS[Path(path).name], indexed=True) for path in INDEXED},
    "token splits": Case(lambda **step: tokens("ids", 4, "uint16", **step).shuffle(), ALL),
    "other files beside tokens": Case(
        lambda pattern="more ids": tokens(pattern, 4, "uint16").shuffle(), {"pattern": "more ids/**/*.bin"}
    ),
    "files in splits": Case(lambda **step: files("pets", **step).shuffle(), ALL),
    "classes in splits": Case(
        lambda **step: files("pets", labels="folder", classes=["ant", "bee", "cow"], **step).shuffle(), ALL
    ),
    "a class that a split lacks": Case(
        lambda **step: files("pets/Val", labels="folder", **step).shuffle(), {"classes": ["bee", "cow"]}
    ),
    "nested classes": Case(
        lambda **step: files("nested/*/*/*.jpg", labels="folder", **step).shuffle(), {"classes": ["day", "night"]}
    ),
    "pack": Case(lambda: chats().pack(6, eos=0), {}),
    "pack with an image": Case(lambda make=with_image: chats(make).pack(6), {"make": chat}),
    "pack with some labels": Case(lambda make=partly_labelled: chats(make).pack(40, whole=True), {"make": chat}, 1),
    "bucket": Case(lambda **step: chats().bucket(length, 9, window=8, **step), {"pad": {"labels": 0}}),
}


def shown(samples):
    text = json.dumps(samples, default=lambda array: array.tolist(), sort_keys=True).replace("\\\\", "/")
    return f"{len(samples)}: {text if len(text) < 400 else hashlib.sha256(text.encode()).hexdigest()}"


def recorded(case):
    with Loader(case.make(), seed=7) as loader:
        samples = iter(loader)
        for _ in range(case.taken):
            next(samples)
        state, rest = loader.state_dict(), list(samples)
    assert rest, "the state must be from the middle of an epoch"
    return {"state": state, "rest": shown(rest)}


def job(folder, stop, **options):
    """It commits after every fourth record, and closes with the others."""
    with Writer(Path(folder, "{}.jsonl"), **options) as writer:
        for n in range(writer.state or 0, stop):
            writer.write({"n": n})
            if n % 4 == 3:
                writer.commit(n + 1)


if __name__ == "__main__":
    if Path(aioloader.__file__).resolve().is_relative_to(Path(__file__).resolve().parent.parent):
        sys.exit("this is the working tree's aioloader: put the released one on PYTHONPATH")
    shutil.rmtree(GOLDEN, ignore_errors=True)
    (GOLDEN / "sidecars").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_files()
        subprocess.run([sys.executable, "-P", "-m", "aioloader", "index", *INDEXED], check=True)
        for path in INDEXED:
            shutil.copy(f"{path}.aioidx", GOLDEN / "sidecars")
        entries = (f"{json.dumps(name)}: {json.dumps(recorded(case))}" for name, case in CASES.items())
        (GOLDEN / "states.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    job(GOLDEN / "committed", 6)
    job(GOLDEN / "uncommitted", 3)
    for lock in GOLDEN.glob("*/.*.lock"):
        lock.unlink()
