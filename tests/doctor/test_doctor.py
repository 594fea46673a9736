import json

import pytest

from aioloader.cli.doctor import _tried, cuda_verdict
from tests.support import run_python

SUBJECTS = """
import ctypes, re, threading
import torch, aioloader

class Data(torch.utils.data.Dataset):
    def __init__(self, read=lambda index: torch.ones(2)):
        self.read = read
    def __len__(self):
        return 8
    def __getitem__(self, index):
        print("chatter")
        return self.read(index)

class Unmovable:
    def to(self, device):
        raise MemoryError("no room")

def crash(index):
    ctypes.string_at(0)  # the faulty line

def hang(index):
    re.match("(a+)+b", "a" * 99)  # the faulty line

healthy = torch.utils.data.DataLoader(Data(), batch_size=4, shuffle=True)
pipeline = aioloader.source(Data(), on="process").batch(2)
crashes, hangs = Data(crash), aioloader.source(range(3)).map(hang)
locked = Data()
locked.guard = threading.Lock()
ragged = Data(torch.ones)
alone = Data(lambda index: crash(index) if torch.utils.data.get_worker_info() else 1)
prepared = torch.utils.data.DataLoader(
    Data(None), num_workers=1, worker_init_fn=lambda _: setattr(prepared.dataset, "read", float)
)
prepared.dataset.count = torch.multiprocessing.Value("i")
unmovable = Data(lambda index: Unmovable())
"""


@pytest.fixture
def subjects(tmp_path):
    (tmp_path / "subjects.py").write_text(SUBJECTS)
    return tmp_path


def doctor(folder, *arguments, fresh=False):
    return run_python("-m", "aioloader", "doctor", *arguments, cwd=folder, nested=True, fresh=fresh)


@pytest.mark.parametrize("fresh", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["forked", "fresh"])
def test_a_healthy_installation_and_loader_as_json(subjects, fresh):
    done = doctor(subjects, "subjects:healthy", "--json", fresh=fresh)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["first_fault"]) == (0, True, None)
    assert ", ".join(check["name"] for check in report["checks"]) == (
        "python, torch, cuda, event loop, start method, cpu, shared memory, descriptor limit, "
        "load with 0 workers, load with 2 workers, device copy, "
        "import, one sample, send to a worker, collate, workers, device"
    )


def test_a_segfault_is_a_finding_with_a_remedy_and_a_failing_exit(subjects):
    done = doctor(subjects, "subjects:crashes")
    assert done.returncode == 1 and done.stdout.endswith("The first step that fails: one sample\n")
    assert all(part in done.stdout for part in ("SIGSEGV", "the faulty line", "remedy: "))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step", "status", "says"),
    [
        ("pipeline", "device", "ok", "moved"),
        ("prepared", "device", "ok", "moved"),
        ("missing", "import", "FAULT", "no attribute 'missing'"),
        ("hangs", "one sample", "FAULT", "the faulty line"),
        ("locked", "send to a worker", "FAULT", "Data.guard"),
        ("ragged", "collate", "FAULT", "shape (0,) in sample 0"),
        ("alone", "workers", "FAULT", "SIGSEGV"),
        ("unmovable", "device", "FAULT", "no room"),
    ],
)
def test_it_names_the_first_step_that_fails(subjects, warm_workers, name, step, status, says):
    *before, last = _tried(f"{subjects}/subjects.py:{name}", 3 if name == "hangs" else 60)
    assert (last.name, last.status) == (step, status) and says in last.detail
    assert all(check.status == "ok" for check in before)


@pytest.mark.parametrize(
    ("built_for", "driver", "available", "status"),
    [
        (None, None, False, "ok"),
        ("12.8", "12.4", True, "ok"),
        (None, "12.4", False, "warning"),
        ("13.0", "12.4", False, "FAULT"),
    ],
)
def test_whether_torch_and_the_driver_agree(built_for, driver, available, status):
    assert cuda_verdict(built_for, driver, available).status == status
