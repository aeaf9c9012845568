"""The threads that copy a device's large payloads, or clean up after them. They start on demand, and end when idle."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from netdev_socket.reactor import Reactor

_IDLE_S = 2.0
_JOIN_S = 10


class Workers:
    def __init__(self, reactor: Reactor, most: int) -> None:
        self.most = most
        self._reactor = reactor
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        if self._closed:  # as when a traceback has kept something that must be cleaned up
            job()
            return
        self._jobs.put(job)
        if len(self._idle) < self._jobs.qsize() and len(self._threads) < self.most:
            self._reactor.call_soon(self._grow)  # not here, where a Ctrl-C could interrupt a thread's start

    def close(self) -> None:
        """The reactor has stopped."""
        self._closed = True
        self._grow()
        threads = self._threads.copy()
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join(_JOIN_S)

    def _grow(self) -> None:
        while len(self._idle) < self._jobs.qsize() and len(self._threads) < self.most:
            thread = threading.Thread(target=self._run, name="netdev-shm-copy", daemon=True)
            self._threads.add(thread)
            self._idle.add(thread)
            try:
                thread.start()
            except RuntimeError:  # at the limit on threads
                self._threads.discard(thread)
                self._idle.discard(thread)
                with suppress(Empty):
                    while not self._threads and (job := self._jobs.get_nowait()):
                        job()
                return

    def _run(self) -> None:
        thread = threading.current_thread()
        with suppress(Empty):
            while job := self._jobs.get(timeout=_IDLE_S):
                self._idle.discard(thread)
                job()
                del job
                self._idle.add(thread)
        self._idle.discard(thread)
        self._threads.discard(thread)
        if not self._jobs.empty():  # a job came as this thread gave up
            self._reactor.call_soon(self._grow)
