"""The timer of one call, and the one loop timer that looks at them all."""

import asyncio

from aioloader.engine.watchdog import Watchdog
from aioloader.executors.base import CallTimer
from tests.support import PATIENCE


def test_a_call_is_timed_from_when_it_was_first_seen():
    timer = CallTimer()
    assert [timer.see(call, now) for call, now in [(None, 10), (None, 12)]] == [True, False]
    assert (timer.age, timer.exceeds(2), timer.exceeds(2.1), timer.exceeds(None)) == (2, True, False, False)
    assert timer.see("next", 13) and timer.age == 0


def test_a_stall_is_told_once_for_each_call():
    timer, told = CallTimer(), []
    for now, call in enumerate("aaaabbb"):
        timer.see(call, now)
        told.append(timer.stalls(2))
    assert told == [False, False, True, False, False, False, True]


class Looked:
    def __init__(self, *answers):
        self.answers, self.done = list(answers), asyncio.Event()

    def inspect(self, cpu_is_idle):
        if len(self.answers) == 1:
            self.done.set()
        return self.answers.pop(0)


async def test_it_looks_for_as_long_as_it_is_asked_to_and_then_sets_no_timer():
    failures, quick, slow, forgotten = [], Looked(0.001, 0.001, None), Looked(None), Looked(None)
    watchdog = Watchdog(asyncio.get_running_loop(), None, failures.append)
    watchdog.watch(slow, 3600)
    watchdog.watch(forgotten, 0.001)
    watchdog.watch(quick, 0.001)
    watchdog.forget(forgotten)
    await asyncio.wait_for(quick.done.wait(), PATIENCE)
    assert (quick.answers, slow.answers, forgotten.answers, failures) == ([], [None], [None], [])
    watchdog.close()


async def test_a_fault_in_a_look_ends_the_run():
    failed = asyncio.get_running_loop().create_future()
    Watchdog(asyncio.get_running_loop(), None, failed.set_result).watch(Looked(), 0.001)
    assert type(await asyncio.wait_for(failed, PATIENCE)) is IndexError


async def test_one_warning_speaks_for_calls_that_are_stuck_together(caplog):
    watchdog = Watchdog(asyncio.get_running_loop(), 3600, print)
    for number in range(3):
        watchdog.warn(f"call {number}", lambda: "its stack")
    assert caplog.messages == ["no progress for 3600 s: call 0\nits stack"]
