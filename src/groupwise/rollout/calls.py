"""Deciding on which thread a call into users' code runs."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any

from groupwise.rollout.threads import UserThread, settle

log = logging.getLogger(__name__)

Inbox = SimpleQueue[Callable[[], None]]


def _needs_main_thread(error: BaseException | None) -> bool:
    """Whether it is Python's refusal to set a signal handler, which graders do for their own time limits."""
    while error is not None:
        if isinstance(error, ValueError) and "only works in main thread" in str(error):
            return True
        error = error.__context__
    return False


class Caller:
    """Calls users' functions for any of our threads, each of which gets a thread of its own to wait on."""

    def __init__(self, seconds: float | None, inbox: Inbox) -> None:
        """`inbox` takes jobs for the thread that creates this object."""
        self._seconds, self._inbox = seconds, inbox
        self._owner_is_main = threading.current_thread() is threading.main_thread()
        self._threads: dict[int, UserThread] = {}
        self._on_main: set[str] = set()
        self._closed = False

    def call(self, name: str, call: Callable[[], Any]) -> Any:
        if self._closed:
            raise CancelledError
        if name not in self._on_main:
            thread = self._threads.get(threading.get_ident())
            if thread is None or thread.closed:
                thread = self._threads[threading.get_ident()] = UserThread()
            try:
                return thread.call(call, self._seconds)
            except ValueError as error:
                if not (self._owner_is_main and _needs_main_thread(error)):
                    raise
            self._on_main.add(name)
            log.info(
                '"%s" uses signals, so it runs on the main thread, where rollout.timeout cannot stop it.',
                name,
            )
        future: Future[Any] = Future()
        self._inbox.put(lambda: settle(future, call))
        return future.result()

    def close(self) -> None:
        self._closed = True
        for thread in list(self._threads.values()):
            thread.close()
