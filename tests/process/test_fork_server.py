"""One fork server serves every loader of a process, and no worker may notice that it is older than its loader."""

import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import psutil
import pytest

from aioloader import Loader, source
from aioloader.process import libraries
from tests.support import PATIENCE, Stream, children, eventually, load, run_script, start_script
from tests.systems import needs_linux

pytestmark = [needs_linux, pytest.mark.usefixtures("warm_workers")]


def in_worker(function):
    return load(source([0]).map(lambda _: function()), workers=1)[0]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_starts_with_the_loader_and_serves_later_ones_and_their_helpers():
    before = children()
    with Loader(source([0]).map(abs, on="process")):
        (server,) = children() - before
    assert in_worker(os.getppid) == server.pid
    assert load(source([0]).map(lambda _: os.getppid(), on="process")) == [server.pid]
    with Loader(source(Stream(2)).map(lambda _: os.getppid()), workers=2) as loader:
        assert list(loader) == [server.pid] * 2 and len(server.children()) == 3  # One only coordinates.
    assert children() - before == {server} and not server.children()
    server.kill()
    assert in_worker(os.getppid) != server.pid


def test_a_later_worker_has_the_folder_path_and_code_of_its_own_time(tmp_path, monkeypatch):
    server, draws = in_worker(os.getppid), set()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    for text in ("old", "newer"):
        Path("edited.py").write_text(
            "import os, numpy, torch\nDRAWS = numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()\n"
            f"def look(): return {text!r}, os.getcwd(), os.getppid(), DRAWS"
        )
        *seen, drawn = in_worker(importlib.import_module("edited").look)
        del sys.modules["edited"]
        assert seen == [text, str(tmp_path), server]
        draws.update(drawn)
        cell = {"__name__": "__main__"}
        exec(f"class Cell:\n    def __call__(self): return {text!r}", cell)
        assert in_worker(cell["Cell"]()) == text
    assert len(draws) == 4


def test_a_changed_environment_gets_a_new_server_and_the_old_one_ends_with_its_last_loader(monkeypatch):
    with Loader(source([0]).map(lambda _: os.getppid()), workers=1) as older:
        (old,) = older
        monkeypatch.setenv("READ_ON_IMPORT", "1")
        assert in_worker(lambda: os.getppid() != old and os.environ["READ_ON_IMPORT"]) == "1"
        assert list(older) == [old]
    assert not psutil.pid_exists(old)


@pytest.mark.slow
def test_a_fork_of_the_program_has_a_server_of_its_own_and_leaves_ours():
    server = in_worker(os.getppid)
    child = multiprocessing.get_context("fork").Process(target=check_other_server, args=[server])
    child.start()
    child.join(6 * PATIENCE)
    assert child.exitcode == 0 and in_worker(os.getppid) == server
    child.close()


def check_other_server(server):
    assert psutil.Process(in_worker(os.getppid)).ppid() == os.getpid() != psutil.Process(server).ppid()


def test_a_killed_worker_takes_along_a_helper_that_is_stuck_with_the_gil(tmp_path):
    def stick_once(number):
        import re

        if not (tmp_path / "stuck").exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            (tmp_path / "stuck").touch()
            re.match("(a+)+b", "a" * 99)
        return number

    with Loader(source(Stream(2)).map(stick_once), workers=2) as loader:
        batches = iter(loader)
        assert eventually((tmp_path / "stuck").exists)
        helper = psutil.Process(int((tmp_path / "pid").read_text()))
        forked = Path(f"/proc/{helper.ppid()}/task/{helper.ppid()}/children").read_text().split()
        psutil.Process(int(forked[0])).kill()  # The worker is older than its helpers.
        assert list(batches) == [0, 1] and eventually(lambda: has_ended(helper))


def test_libraries_are_found_behind_the_users_modules(tmp_path, monkeypatch):
    (tmp_path / "users_data.py").write_text("from users_images import read")
    (tmp_path / "users_images.py").write_text("import psutil\nfrom PIL import Image\ndef read(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("users_data")
    assert libraries.libraries_behind(["users_data"]) == {"PIL.Image"}
    read = sys.modules["users_data"].read
    assert in_worker(lambda: read() or "users_images" in sys.modules)
    del sys.modules["users_data"], sys.modules["users_images"]
    assert in_worker(lambda: ("PIL.Image" in sys.modules, "users_images" in sys.modules)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "fit"),
    [
        ("import colorsys", True),
        ("raise ImportError", True),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", False),
        ("device = open('/dev/zero')", False),
        ("import users_settings", False),
    ],
)
def test_an_import_that_leaves_a_thread_a_descriptor_or_the_users_code_is_unfit(code, fit, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "library.py").write_text(code)
    (tmp_path / "users_settings.py").touch()
    script = """
        import sys
        from aioloader.process import libraries
        sys.path.append("site-packages")
        print(libraries.import_forkably("library"))
    """
    assert run_script(tmp_path, script).stdout == f"{fit}\n"


def imported_by_the_server(folder, code):
    """A script whose loader needs a library with this code, which passes for one that is known to be forkable."""
    (folder / "site-packages").mkdir()
    (folder / "site-packages" / "library.py").write_text(
        f"import os, sys, threading, time\nIMPORTER = os.getpid()\n{code}"
    )
    return """
        import os, sys, aioloader
        from aioloader.process import fork_server
        sys.path.append("site-packages")

        def ids(_):
            import library
            return library.IMPORTER == os.getpid(), os.getppid()

        with aioloader.Loader(aioloader.source([0]).map(lambda _: (os.getpid(), os.getppid())), workers=1) as older:
            (before,) = older
            fork_server.libraries_behind = lambda modules: {"library"}
            (own, parent), = aioloader.Loader(aioloader.source([0]).map(ids), workers=1)
            print(own, [parent, *older] == [before[1], before])
    """


@pytest.mark.slow
@pytest.mark.parametrize("unfit", [False, True])
def test_an_import_that_makes_the_server_unfit_is_left_to_the_workers_and_older_ones_go_on(unfit, tmp_path):
    code = "threading.Thread(target=time.sleep, args=[99], daemon=True).start()" * unfit
    done = run_script(tmp_path, imported_by_the_server(tmp_path, code), nested=True)
    assert (done.stdout, done.stderr) == (f"{unfit} True\n", "")


@pytest.mark.slow
def test_it_ends_with_a_killed_program_even_in_the_middle_of_an_import(tmp_path):
    code = "print(IMPORTER, flush=True); time.sleep(99)"
    with start_script(tmp_path, imported_by_the_server(tmp_path, code), nested=True) as script:
        server = psutil.Process(int(script.stdout.readline()))
        family = [server, *server.children()]
        script.kill()
        assert len(family) == 2 and eventually(lambda: all(map(has_ended, family)))
