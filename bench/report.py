"""The figures for the docs and the README, which go between two marks, and how they stand against the targets."""

import math
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from bench.qualities import Quality
from bench.race import Race, Result
from bench.workloads import WORKLOADS

_MARKS = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)
_HEADLINES = {
    "tiny": "Tiny samples",
    "tiny-map": "Shuffled and mapped",
    "large": "Large arrays",
    "remote": "Small objects over HTTP",
    "tail": "With a slow tail",
    "jpeg": "JPEGs over HTTP",
    "tar": "tar shards",
    "shards": "tar shards, with `workers=2`",
}


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    names = ("torch", "torchvision", "torchdata", "spdl", "webdataset", "datasets", "tfrecord", "aiohttp", "obstore")
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    cores = f"{os.cpu_count()} cores ({model[1] if model else platform.machine()})"
    return f"{cores}, Python {platform.python_version()}, {packages}."


def _rate(result: Result) -> str:
    spread = f"{min(result.rates):,.0f} to {max(result.rates):,.0f}" if result.rates else "trial only"
    return f"{result.rate:,.0f} ({spread})"


def _setting(result: Result) -> str:
    return ", ".join(f"{key}={value}" for key, value in result.setting.items())


def _verdict(target: bool, stretch: bool) -> str:
    return "stretch met" if stretch else "met" if target else "missed"


def _table(head: list[str], rows: list[list[str]]) -> list[str]:
    return ["", *(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])] if rows else []


def figures(races: dict[str, Race], qualities: list[Quality]) -> str:
    rates, tuned = [], []
    for name, race in races.items():
        best = race.peers[0]
        peer = f"{best.contender} {_setting(best)}".strip()
        rates.append([name, _rate(race.ours), f"{peer}: {_rate(best)}", f"**{race.ratio:.2f}x**"])
        if race.tuned:
            tuned.append([name, _setting(race.tuned), _rate(race.tuned), f"**{race.ours.rate / race.tuned.rate:.0%}**"])
    measures = [[each.name, each.measure, f"**{each.value:.2f}**"] for each in qualities]
    lines = [
        _machine(),
        *_table(["Workload", "aioloader, samples/s", "Best peer", "Ratio"], rates),
        *_table(["Workload", "Measure", "Result"], measures),
        *_table(["Workload", "Our best setting by hand", "Samples/s", "The defaults reach"], tuned),
    ]
    return "\n".join(lines) + "\n"


def all_peers(races: dict[str, Race]) -> str:
    rows = [[name, peer.contender, _setting(peer), _rate(peer)] for name, race in races.items() for peer in race.peers]
    return "\n".join(_table(["Workload", "Peer", "Its best setting", "Samples/s"], rows)) + "\n"


def targets(races: dict[str, Race], qualities: list[Quality]) -> str:
    rows = []
    for name, race in races.items():
        work = WORKLOADS[name]
        if work.target is not None:
            verdict = _verdict(race.ratio >= work.target, race.ratio >= (work.stretch or math.inf))
            rows.append([name, f"{race.ratio:.2f}x", f"{work.target:g}x", verdict])
        if race.tuned:
            share = race.ours.rate / race.tuned.rate
            rows.append([f"{name}: defaults over hand-tuned", f"{share:.0%}", "85%", _verdict(share >= 0.85, False)])
    for each in qualities:
        if each.target is not None:
            bound = f"{'at least' if each.at_least else 'under'} {each.target:g}"
            verdict = _verdict(each.meets(each.target), each.meets(each.stretch))
            rows.append([f"{each.name}: {each.measure}", f"{each.value:.2f}", bound, verdict])
    return "\n".join(_table(["Measure", "Result", "Target", ""], rows)) + "\n"


def headlines(races: dict[str, Race], qualities: list[Quality]) -> str:
    def ratios(*names: str) -> list[str]:
        found = [races[name].ratio for name in names]
        return [f"{ratio:.{1 if ratio >= 2 else 2}f}\N{MULTIPLICATION SIGN}" for ratio in found]

    def times(quality: Quality) -> str:
        return f"{quality.value:.2f}\N{MULTIPLICATION SIGN}"

    def workers(quality: Quality) -> str:
        return re.findall(r"\bworkers=\d+", quality.measure)[0]  # Ours is the first contender.

    drop_ins = sorted((name for name in races if name.startswith("drop-in")), key=lambda name: races[name].ratio)
    low, high = ratios(drop_ins[0], drop_ins[-1])
    parquet, csv, jsonl = ratios("parquet-datasets", "csv-datasets", "jsonl-datasets")
    ours, threads, torchs = (each.value for each in qualities if each.name == "step")
    tar, images = (each.value for each in qualities if each.name == "trainer CPU")
    imagenet, photos, clips = (
        min((each for each in qualities if each.name == name), key=lambda each: each.value)
        for name in ("imagenet", "photos", "clips")
    )
    peers = [each for each in qualities if each.name in ("imagenet peers", "photos peers")]
    (text,) = (each for each in qualities if each.name == "text" and "`datasets`" in each.measure)
    lines = [
        f"`load_image` makes random crops at {times(imagenet)} the rate of torchvision from small JPEGs",
        f"(with `{workers(imagenet)}`), and at {times(photos)} from photos (with `{workers(photos)}`).",
        f"Against the best of torchvision, TurboLoader, DALI and SPDL, that is {' and '.join(map(times, peers))}.",
        f"`load_video` makes clips at {times(clips)} the better of PyAV and torchcodec.",
        f"With lanes and workers, text is tokenized and packed at {times(text)} the rate of `datasets`.",
        "",
        f"While JPEGs load, a launch-bound training step loses {ours:.1f}% of its time with `workers=1`,",
        f"{torchs:.1f}% with torch's `DataLoader` and one worker, and {threads:.0f}% with `workers=0`.",
        f"With workers, the trainer's process spends {tar:.2f} of the CPU time on a sample that it does with",
        f"WebDataset on tar shards, and {images:.2f} of what it does with torch's on images.",
        "",
        "In an empty loop, on the defaults, which use no workers, except in the last column:",
        "",
        *_table(list(_HEADLINES.values()), [ratios(*_HEADLINES)])[1:],
        "",
        f"As a drop-in with the same arguments, `DataLoader` is {low} to {high} torch's on tiny and large samples.",
        f"Against Hugging Face `datasets`, Parquet is read at {parquet} its rate, CSV at {csv} and JSONL at {jsonl}.",
    ]
    return "\n".join(lines) + "\n"


def write_docs(root: Path, races: dict[str, Race], qualities: list[Quality]) -> None:
    from matplotlib.figure import Figure

    for page, text in (("docs/benchmarks.md", figures(races, qualities)), ("README.md", headlines(races, qualities))):
        (root / page).write_text(_MARKS.sub(lambda _, text=text: text, (root / page).read_text()))
    figure = Figure(figsize=(7, 0.3 * len(races) + 1.2), layout="constrained")
    axes = figure.subplots()
    ratios = {f"{name}  {race.ratio:.2f}x": race.ratio for name, race in reversed(races.items())}
    axes.barh(list(ratios), list(ratios.values()), color="#3b75af")
    axes.axvline(1, color="black", linewidth=1, label="best peer")
    axes.set_xlabel("aioloader's samples a second, over the best peer's")
    axes.legend(loc="upper right")
    figure.savefig(root / "docs/benchmarks.png", dpi=110)
