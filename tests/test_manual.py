"""Everything that the README, the docs and examples/ show is run, and every link leads somewhere."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import need_model, run_script

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    pytest.param(page, marks=[pytest.mark.slow] * (page.name == "training.md"))
    for page in MANUAL
    if BLOCK.search(page.read_text("utf-8"))
]
QUICK = {"batch_inference.py", "database_rows.py"}
EXAMPLES = [
    pytest.param(path, marks=[pytest.mark.slow] * (path.name not in QUICK))
    for path in sorted(ROOT.glob("examples/*.py"))
]
PRINTS = {
    "async_training.py": r"57 of 57 batches; the loss fell from 2\.\d+ to 0\.\d+",
    "preemptible_training.py": r"rank 0 finished at step 87 with weights \w+",
    "fine_tuning.py": r"(?s)code 137.*reached step 8 with 4 more batches; loss [3-9]\.\d -> [01]\.\d",
    "pretraining.py": r"(?s)'tests' is new.*code \d+%, prose \d+%, tests \d+%\n"
    r"40 steps; the loss fell from 1\d\.\d to [4-7]\.\d",
    "recommender.py": r"the error on later ratings fell from 1\.\d+ to 0\.[0-4]",
    "forecaster.py": r"the error is 0\.[01]\d, against 0\.[3-9]\d for repeating",
    "rollouts.py": "the best arm is 2",
    "batch_inference.py": "1000 results for 1000 samples",
    "speech.py": r"(?s)a sound of 1,000 bytes.*(features \(\d, 80, 3000\), labels \(\d, \d+\), loss \d\.\d\n){2}",
    "video_clips.py": r"(clips \(2, 8, 3, 64, 64\), 2 of 2 match their labels\n){2}\d+ requests fetched [12]?\d% of",
    "database_rows.py": "the values add up to 249750",
    "serving_app.py": r"64 requests in [1-3]?\d batches; nearest to .A cat naps on the sofa.: .A kitten sleeps",
}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_link_on_a_page_leads_to_a_file_and_a_heading(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?://)(.*?)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


def test_every_file_that_the_architecture_names_is_there():
    paths = re.findall(r"`([\w/]+\.py)`", prose(ROOT / "docs/architecture.md"))
    assert (
        paths and [path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "aioloader"))] == []
    )


def test_the_readme_links_to_every_page():
    assert [page.name for page in MANUAL[1:] if f"](docs/{page.name})" not in prose(MANUAL[0])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    done = run_script(tmp_path, "\n".join(BLOCK.findall(page.read_text("utf-8"))), nested=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_prints_what_it_should(example, tmp_path):
    if model := re.search(r'(?:from_pretrained\(|MODEL = )"(.*?)"', example.read_text()):
        need_model(model[1])
    done = run_script(tmp_path, example.read_text(), nested=True)
    assert re.search(PRINTS[example.name], done.stdout) and not done.stderr, done.stdout + done.stderr


@pytest.mark.slow
def test_the_demo_trains_from_a_built_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "aioloader/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path)
    demo = [sys.executable, "-m", "aioloader", "demo", "--epochs", "3"]
    environment = {**os.environ, "http_proxy": "http://127.0.0.1:1"}
    done = subprocess.run(demo, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) > 90
    assert "bottleneck: " in done.stdout and "45/45" in done.stderr
