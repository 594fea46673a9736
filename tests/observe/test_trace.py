"""`loader.trace` and the profile command."""

import itertools
import json
import sys
import time
from html.parser import HTMLParser

import pytest
import torch

from aioloader import DataLoader, Loader, source
from aioloader.cli.main import main
from aioloader.observe.trace import Trace
from tests.support import Numbers

MARKUP = '<script>alert("x")</script> & [/red]'


def work(n):
    time.sleep(0.002)
    return n


def spans(path):
    return [event for event in json.loads(path.read_bytes())["traceEvents"] if event["ph"] == "X"]


def items(path, name):
    return sum(span["args"]["items"] for span in spans(path) if span["name"] == name)


@pytest.mark.parametrize("on", ["thread", "process"])
def test_a_trace_has_the_stages_workers_copies_and_waits(tmp_path, warm_workers, on):
    path = tmp_path / "trace.json"
    with Loader(source(range(64)).map(work, on=on, concurrency=2).batch(8), device="cpu") as loader:
        with loader.trace(path):
            list(loader)
        list(loader)
        names = {stage.name for stage in loader.stats().stages if stage.busy}
    assert {span["name"] for span in spans(path)} == names | {"wait"}
    assert items(path, "work") >= 64 and items(path, "batch") == 8
    for before, after in itertools.pairwise(spans(path)):
        assert before["tid"] != after["tid"] or 0 <= before["ts"] + before["dur"] <= after["ts"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_traces_each_batch_once(tmp_path, workers):
    loader = DataLoader(Numbers(32), batch_size=4, num_workers=workers)
    with loader.trace(path := tmp_path / "trace.json"):
        list(loader)
    assert (items(path, "dataset"), items(path, "collate")) == (32, 8)


def test_a_trace_is_written_after_an_exception(tmp_path):
    path = tmp_path / "trace.json"
    pipeline = source(range(9)).map(lambda n: 1 / (5 - n), name="divide")
    with Loader(pipeline) as loader, pytest.raises(ZeroDivisionError), loader.trace(path):
        list(loader)
    assert items(path, "divide") >= 5


def test_a_trace_has_no_escaped_surrogate_since_perfetto_refuses_those(tmp_path):
    path = tmp_path / "trace.json"
    with Loader(source([1]).map(work, name="\N{HUGGING FACE} \udc80")) as loader, loader.trace(path):
        list(loader)
    assert rb"\ud" not in path.read_bytes() and items(path, "\N{HUGGING FACE} ?") == 1


def test_a_second_trace_is_refused_before_it_touches_its_file(tmp_path):
    with Loader(source([1])) as loader, loader.trace(tmp_path / "a"):
        with pytest.raises(RuntimeError, match="already"), loader.trace(tmp_path / "b"):
            pass
        assert not (tmp_path / "b").exists()


def test_a_trace_keeps_only_the_latest_spans():
    trace, now = Trace(most=3), time.perf_counter()
    for number in range(10):
        trace.add((0, "stage"), now + 1 + number, 1.5, number)
    assert trace.full and [[span.items for span in row] for row in trace.rows()[0, "stage"]] == [[7, 9], [8]]


pipeline = source(range(50)).map(work, name=MARKUP).batch(4)
empty = source([])
TARGETS = {
    "loader": lambda: Loader(pipeline),
    "ours": lambda: DataLoader(Numbers(8), batch_size=2),
    "torchs": lambda: torch.utils.data.DataLoader(Numbers(8), batch_size=2, shuffle=True),
    "once": lambda: source(iter(range(8))),
}


@pytest.fixture
def profile(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, make in TARGETS.items():
        monkeypatch.setitem(globals(), name, make)
    return lambda name, *more: main(["profile", f"{__name__}:{name}", "--seconds", "0.2", *map(str, more)])


@pytest.mark.parametrize("style", [(), ("--sync",)])
@pytest.mark.parametrize("name", TARGETS)
def test_profile_runs_each_kind_of_target(profile, capsys, name, style):
    assert profile(name, *style) == 0
    assert "bottleneck: " in capsys.readouterr().out


def test_profile_simulates_the_training_step(profile, capsys):
    def keeps_up(step):
        assert profile("pipeline", "--step", step, "--seconds", 1.5 * step) == 0
        return "not the bottleneck" in capsys.readouterr().out

    assert any(map(keeps_up, [0.3, 2, 10]))  # The busier the machine, the longer the step that hides its waits.


def test_the_page_keeps_names_as_text(profile, tmp_path):
    assert profile("pipeline", "--html", tmp_path / "a.html", "--trace", tmp_path / "a.json") == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "a.html").read_text())
    assert "svg" in tags and not {"script", "link", "img"} & set(tags)
    assert sum(text.startswith(MARKUP) for text in texts) == 2 and items(tmp_path / "a.json", MARKUP)


def test_an_empty_pipeline_ends_the_profile(profile, capsys, tmp_path):
    assert profile("empty", "--html", tmp_path / "a.html") == 0
    assert "Nothing has been loaded" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["MARKUP"], "is a str"),
        (["missing"], "cannot profile"),
        (["pipeline", "--step", -1], "--step"),
        (["pipeline", "--html", "no/such/folder.html"], "cannot write"),
    ],
)
def test_profile_explains_a_bad_argument(profile, capsys, arguments, words):
    assert profile(*arguments) == 1
    assert words in capsys.readouterr().err
