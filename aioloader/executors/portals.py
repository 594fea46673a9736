"""Reaching an event loop, asyncio's or trio's, from any thread.

anyio's portal cannot do this: its calls wait for the loop, which the caller may block, and its tasks live in a task
group that one of the caller's tasks would have to hold open.
"""

import asyncio
import contextvars
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, cast

import anyio

from aioloader.executors.stacks import coroutine_stack
from aioloader.executors.thread_group import OwnThread, ThreadGroup

AsyncCall = Callable[[], Coroutine[Any, Any, None]]
OnExit = Callable[[BaseException | None], None]


class Task(Protocol):
    def cancel(self) -> object: ...

    def get_coro(self) -> Any: ...


def task_stack(task: Task | None, generator: object = None) -> str:
    """Where a task waits. The frames of an async generator that it reads are not reachable from it."""
    return coroutine_stack(generator) or (coroutine_stack(task.get_coro()) if task else "")


class Portal(ABC):
    def __init__(self, loop: Any, thread: int | None) -> None:
        self.loop = loop  # asyncio's, or trio's token
        self.thread = thread
        self.tasks: set[Any] = set()  # those of ours that have not ended
        self._context = contextvars.copy_context()

    @abstractmethod
    def call(self, callback: Callable[[], object]) -> bool:
        """From any thread, without waiting: runs `callback` on the loop. False if the loop is closed."""

    @abstractmethod
    def spawn(self, work: AsyncCall, on_exit: OnExit) -> Task:
        """On the loop: starts a task. `on_exit` gets whatever ended it, cancellation included."""


class AsyncioPortal(Portal):
    def call(self, callback: Callable[[], object]) -> bool:
        try:
            if threading.get_ident() == self.thread:
                self.loop.call_soon(callback)
            else:
                self.loop.call_soon_threadsafe(callback)
        except RuntimeError:
            return False
        return True

    def spawn(self, work: AsyncCall, on_exit: OnExit) -> Task:
        def exited(task: "asyncio.Task[BaseException | None]") -> None:
            self.tasks.discard(task)
            on_exit(asyncio.CancelledError() if task.cancelled() else task.result())

        task: asyncio.Task[Any] = self.loop.create_task(_outcome(work), context=self._context.copy())
        self.tasks.add(task)
        task.add_done_callback(exited)
        return task


async def _outcome(work: AsyncCall) -> BaseException | None:
    try:
        await work()
    except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return error
    return None


class _TrioTask:
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.coroutine: Any = None

    def cancel(self) -> None:
        self.scope.cancel()

    def get_coro(self) -> Any:
        return self.coroutine


class TrioPortal(Portal):
    def call(self, callback: Callable[[], object]) -> bool:
        try:
            self.loop.run_sync_soon(callback)
        except RuntimeError:  # trio.run has ended
            return False
        return True

    def spawn(self, work: AsyncCall, on_exit: OnExit) -> Task:
        trio, task = sys.modules["trio"], _TrioTask()

        async def guarded() -> None:
            # Anything but its own cancellation that leaves a system task ends the whole of trio.run.
            ended_by: BaseException | None = asyncio.CancelledError()
            try:
                with task.scope:
                    task.coroutine = work()
                    await task.coroutine
                    ended_by = None
            except trio.Cancelled:
                raise
            except BaseException as error:
                ended_by = error
            finally:
                self.tasks.discard(task)
                on_exit(ended_by)

        try:
            trio.lowlevel.spawn_system_task(guarded, context=self._context.copy())
            self.tasks.add(task)
        except RuntimeError:  # trio.run is ending
            on_exit(asyncio.CancelledError())
        return task


def running_loop() -> object | None:
    """The asyncio loop or the trio token of the calling task, if there is one."""
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError):
            trio.lowlevel.current_task()
            return cast(object, trio.lowlevel.current_trio_token())
    return asyncio._get_running_loop()


def portal_to(loop: object) -> Portal:
    """Call it on that loop."""
    return (AsyncioPortal if isinstance(loop, asyncio.AbstractEventLoop) else TrioPortal)(loop, threading.get_ident())


async def until_done(future: "Future[Any]") -> None:
    """Waits on the calling loop. Cancelling the wait leaves `future` alone."""
    portal, done = portal_to(running_loop()), anyio.Event()
    future.add_done_callback(lambda _: portal.call(done.set))
    await done.wait()


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def wind_up(loop: asyncio.AbstractEventLoop, grace: float) -> None:
    """Closes a stopped loop. Its tasks get `grace` seconds to end by themselves, and again once cancelled."""
    for cancel in (False, True):
        if tasks := asyncio.all_tasks(loop):
            for task in tasks if cancel else ():
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=grace))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


class BackgroundLoop(AsyncioPortal):
    """A loop for the user's async code. It is not the engine's, so code that blocks it can be reported."""

    def __init__(self, thread_group: ThreadGroup) -> None:
        made: Future[asyncio.AbstractEventLoop] = Future()
        thread = OwnThread("background", partial(self._run, made))
        try:
            thread_group.start(thread)
            super().__init__(made.result(), thread.ident)
            if sniffio := sys.modules.get("sniffio"):  # The context may be a trio task's, which would mislead anyio.
                self._context.run(sniffio.current_async_library_cvar.set, None)
        except BaseException:
            made.add_done_callback(lambda _: made.exception() or made.result().call_soon_threadsafe(made.result().stop))
            raise

    @staticmethod
    def _run(made: "Future[asyncio.AbstractEventLoop]") -> None:
        try:
            made.set_result(loop := new_loop())  # Made on the main thread, a Proactor loop takes over its signals.
        except OSError as error:
            return made.set_exception(error)
        try:
            loop.run_forever()
        finally:
            wind_up(loop, grace=3.0)

    async def close(self) -> None:
        self.call(self.loop.stop)
