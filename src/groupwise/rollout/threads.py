"""Daemon threads for users' code, which may hang for ever and must not keep the process alive."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class DeadlineError(Exception):
    pass


def settle(future: Future[Result], job: Callable[[], Result]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:  # even SystemExit belongs to whoever waits
        future.set_exception(error)


class DaemonPool:
    """Like `ThreadPoolExecutor`, whose threads the interpreter waits for at exit."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name, self._started = size, name, 0
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((future, job))
        if self._started < self._size:
            self._started += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while entry := self._jobs.get():
            if entry[0].set_running_or_notify_cancel():
                settle(*entry)

    def close(self) -> None:
        """Each thread ends when the jobs so far are done."""
        for _ in range(self._started):
            self._jobs.put(None)


class UserThread:
    """Runs one call at a time, under a deadline. Its event loop lasts, as async clients expect."""

    def __init__(self) -> None:
        self._pool = DaemonPool(1, "groupwise-user-code")
        self._loop = asyncio.new_event_loop()
        self._task: asyncio.Future[Any] | None = None
        self.closed = False

    def _run(self, call: Callable[[], Any]) -> Any:
        result = call()
        if not inspect.isawaitable(result):
            return result
        self._task = asyncio.ensure_future(result, loop=self._loop)
        return self._loop.run_until_complete(self._task)

    def call(self, call: Callable[[], Any], seconds: float | None) -> Any:
        """After a `DeadlineError` the thread is abandoned, and this object closed."""
        future = self._pool.submit(lambda: self._run(call))
        if not wait([future], seconds).done:
            self.close()
            raise DeadlineError(f"no result after {seconds:g} s")
        return future.result()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._task is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._task.cancel)
        self._pool.submit(self._loop.close)
        self._pool.close()
