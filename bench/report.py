"""Writing the figures into the docs: a table between two marks, and a chart."""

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


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ", ".join(
        f"{name} {version(name)}"
        for name in ("torch", "torchdata", "spdl", "webdataset", "datasets", "aiohttp", "obstore")
    )
    cores = f"{os.cpu_count()} cores ({model[1] if model else platform.machine()})"
    return f"{cores}, Python {platform.python_version()}, {packages}."


def _rate(result: Result) -> str:
    spread = f"{min(result.rates):,.0f} to {max(result.rates):,.0f}" if result.rates else "trial only"
    return f"{result.rate:,.0f} ({spread})"


def _setting(result: Result) -> str:
    return ", ".join(f"{key}={value}" for key, value in result.setting.items())


def _verdict(target: bool, stretch: bool) -> str:
    return "stretch met" if stretch else "met" if target else "**missed**"


def tables(races: dict[str, Race], qualities: list[Quality]) -> str:
    lines = [_machine()]
    if races:
        lines += [
            "",
            "| Workload | aioloader, samples/s | Best peer | Ratio | Target (stretch) | |",
            "|---" * 6 + "|",
        ]
    for name, (ours, _, (best, *_)) in races.items():
        work, ratio = WORKLOADS[name], races[name].ratio
        goal = "none |"
        if work.target is not None:
            stretch = "" if work.stretch is None else f" ({work.stretch:g}x)"
            goal = f"{work.target:g}x{stretch} | {_verdict(ratio >= work.target, ratio >= (work.stretch or math.inf))}"
        lines.append(f"| {name} | {_rate(ours)} | {best.contender}: {_rate(best)} | **{ratio:.2f}x** | {goal} |")
    if qualities:
        lines += ["", "| Workload | Measure | Result | Under (stretch) | |", "|---" * 5 + "|"]
    for each in qualities:
        stretch = "" if each.stretch is None else f" ({each.stretch:g})"
        verdict = _verdict(each.value < each.target, each.stretch is not None and each.value < each.stretch)
        lines.append(f"| {each.name} | {each.measure} | **{each.value:.2f}** | {each.target:g}{stretch} | {verdict} |")
    if any(race.tuned for race in races.values()):
        lines += ["", "| Workload | Our best setting by hand | Samples/s | Defaults reach (target 85%) | |"]
        lines.append("|---" * 5 + "|")
    for name, (ours, tuned, _) in races.items():
        if tuned is not None:
            share = ours.rate / tuned.rate
            verdict = _verdict(share >= 0.85, False)
            lines.append(f"| {name} | {_setting(tuned)} | {_rate(tuned)} | **{share:.0%}** | {verdict} |")
    if races:
        lines += ["", "| Workload | Peer | Its best setting | Samples/s |", "|---" * 4 + "|"]
    for name, race in races.items():
        lines += [f"| {name} | {peer.contender} | {_setting(peer)} | {_rate(peer)} |" for peer in race.peers]
    return "\n".join(lines) + "\n"


def write_docs(docs: Path, races: dict[str, Race], qualities: list[Quality]) -> None:
    from matplotlib.figure import Figure

    page = docs / "benchmarks.md"
    page.write_text(_MARKS.sub(lambda _: tables(races, qualities), page.read_text()))
    figure = Figure(figsize=(7, 0.3 * len(races) + 1.2), layout="constrained")
    axes = figure.subplots()
    names = list(reversed(races))
    ratios = [races[name].ratio for name in names]
    labels = [f"{name}  {ratio:.2f}x" for name, ratio in zip(names, ratios, strict=True)]
    axes.barh(labels, ratios, color="#3b75af")
    axes.scatter(
        [WORKLOADS[name].target or math.nan for name in names],
        labels,
        marker="|",
        s=250,
        color="#d95f02",
        label="target",
    )
    axes.axvline(1, color="black", linewidth=1, label="best peer")
    axes.set_xlabel("aioloader's samples a second, over the best peer's")
    axes.legend(loc="upper right", markerscale=0.5)
    figure.savefig(docs / "benchmarks.png", dpi=110)
