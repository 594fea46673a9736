"""What each file costs when a dataset is thousands of tiny JSONL files."""

import json
import statistics
import time
from pathlib import Path

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_FILES, _PER_FILE, _ROUNDS = 5000, 4, 3


def _milliseconds(folder: Path) -> float:
    """From the listing to the end of the first epoch, since a later one could have kept something."""
    started = time.perf_counter()
    with aioloader.Loader(aioloader.read(folder).batch(256)) as loader:
        numbers = [number for batch in loader for number in batch["id"].tolist()]
    seconds = time.perf_counter() - started
    if numbers != list(range(_FILES * _PER_FILE)):
        raise AssertionError("the small files did not give each record once")
    return 1e3 * seconds / _FILES


def small_files(site: Site) -> list[Quality]:
    (folder := site.folder / "small-files").mkdir()
    for file in range(_FILES):
        records = ({"id": file * _PER_FILE + at, "text": f"record {at} of file {file}"} for at in range(_PER_FILE))
        (folder / f"{file:04}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    cost = statistics.median(isolated(_milliseconds, folder) for _ in range(_ROUNDS))
    measure = f"ms for each of {_FILES:,} JSONL files of {_PER_FILE} records, with the listing"
    return [Quality("small files", measure, cost, 0.3, None)]
