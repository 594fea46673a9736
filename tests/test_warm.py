"""A forked script is as good as one in a new interpreter."""

import os
import signal
import sys

import pytest

from aioloader import source
from tests.support import load, run_python, run_script, start_script

BOTH = pytest.mark.parametrize("fresh", [False, True], ids=["forked", "fresh"])


@BOTH
def test_a_script_is_main_in_its_own_surroundings_and_exits_as_python_does(tmp_path, fresh):
    (tmp_path / "beside.py").write_text("")
    code = """
        import atexit, os, sys, threading
        import beside
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        unflushed = open("unflushed", "w")
        unflushed.write("kept")
        print(__name__, os.path.basename(__file__), sys.argv[1:], os.environ["OWN"])
        print("error", file=sys.stderr)
        sys.exit(3)
    """
    done = run_script(tmp_path, code, 1, env=os.environ | {"OWN": "value"}, fresh=fresh)
    assert done.stdout == "__main__ script.py ['1'] value\nthread\natexit\n"
    assert (done.returncode, done.stderr, (tmp_path / "unflushed").read_text()) == (3, "error\n", "kept")


@pytest.mark.skipif(sys.platform != "linux", reason="nothing is forked")
class TestForks:
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_a_script_is_our_child_and_dies_of_a_signal(self, tmp_path, number):
        code = "import os, time\nprint(os.getppid(), flush=True)\nwhile True: time.sleep(0.01)"
        with start_script(tmp_path, code) as script:
            assert int(script.stdout.readline()) == os.getpid()
            script.send_signal(number)
            assert script.wait() == -number

    def test_each_has_one_thread_and_its_own_seeds(self):
        code = "import os, random, sys; print(len(os.listdir('/proc/self/task')), random.random(), "
        code += "sys.modules['torch'].rand(1).item(), sys.modules['numpy'].random.rand())"
        first, second = (run_python("-c", code).stdout.split() for _ in range(2))
        assert first[0] == second[0] == "1" and not set(first[1:]) & set(second[1:])

    def test_a_script_can_fork_the_interpreters_that_it_starts(self, tmp_path):
        code = """
            import subprocess, sys
            subprocess.run([sys.executable, "-c", "import sys; print('torch' in sys.modules)"])
        """
        assert run_script(tmp_path, code, nested=True).stdout == "True\n"

    def test_workers_can_be_forked(self, warm_workers):
        assert load(source([0]).map(lambda _: "warm" in sys.modules, on="process", concurrency=1)) == [True]
