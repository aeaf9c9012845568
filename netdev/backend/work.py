"""A transfer in flight: Request to the program that posted it, Work to the backend that carries it out."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from netdev.model.errors import InvalidArgument, NetDevError

if TYPE_CHECKING:
    from netdev.backend.queue import CompletionQueue

log = logging.getLogger("netdev")
NO_BUFFER = memoryview(b"")


class Request(ABC):
    """A posted send, receive, write or read. Until it ends, it owns its buffer."""

    __slots__ = ()

    @abstractmethod
    def wait(self, timeout: float | None = None) -> int:
        """Block until the request has ended; return the bytes moved, or raise what it failed with.

        After DeadlineExceeded it is still live. None is the configured request timeout.
        """

    @abstractmethod
    def done(self) -> bool:
        """Say, without blocking, whether the request has ended, well or badly."""

    @abstractmethod
    def add_done_callback(self, callback: Callable[[Request], object]) -> None:
        """Have whoever consumes the completion, as the JFC mode says, call ``callback(request)`` once."""


class Driver(ABC):
    """Lets a waiter move its own bytes, which spares it a hand-over from the backend's thread."""

    @abstractmethod
    def drive(self, work: Work, deadline: float, spin: bool) -> None:
        """Carry the work on in this thread until it ends or ``time.monotonic()`` passes the deadline.

        Sleep when there is nothing to do, unless ``spin``. Returning early is allowed, if another thread ends the work.
        """


@dataclass(slots=True)
class Tally:
    """What has ended, of one kind of request on one device. The GIL makes each ``+=`` whole."""

    requests: int = 0
    bytes: int = 0
    errors: int = 0


@dataclass(frozen=True, slots=True)
class Flow:
    """What all requests of one kind on one connection have in common."""

    queue: CompletionQueue
    label: str
    tally: Tally

    def started(self, buffer: memoryview) -> Work:
        """Make the Work of a request that is under way."""
        return Work(self, buffer, len(buffer))

    def finished(self, size: int) -> Work:
        """Make the Work of a request that has already moved its bytes."""
        work = Work(self, NO_BUFFER, size)
        if self.queue.waiter_consumes:  # nobody has seen it yet, so there is nobody to tell
            self.tally.requests += 1
            self.tally.bytes += size
            work.ended = work._consumed = True
        else:
            work.finish(size)
        return work


class Work(Request):
    """A request, as its backend sees it.

    ``buffer`` is the local memory as bytes, and ``size`` its length. For a slice of a region, ``registration`` is the
    backend's own object, ``region_offset`` says where the slice starts, and if that is GPU memory ``buffer`` is empty.
    """

    __slots__ = (
        "_callbacks",
        "_consumed",
        "_error",
        "_flow",
        "buffer",
        "driver",
        "ended",
        "region_offset",
        "registration",
        "size",
    )

    def __init__(self, flow: Flow, buffer: memoryview, size: int) -> None:
        self._flow = flow
        self.buffer = buffer
        self.size = size
        self.registration: Any = None
        self.region_offset = 0
        self.driver: Driver | None = None
        self.ended = False
        self._consumed = False
        self._error: NetDevError | None = None
        self._callbacks: list[Callable[[Request], object]] = []

    def __repr__(self) -> str:
        state = f"failed: {self._error}" if self._error else f"{self.size} bytes{'' if self.ended else ', pending'}"
        return f"<{self.label}, {state}>"

    @property
    def label(self) -> str:
        """Such as "send from eth0 to 10.0.0.2:4000", for messages."""
        return self._flow.label

    def finish(self, size: int) -> None:
        """End the work, from any thread, having let go of its buffer. This never runs the program's code."""
        if self.ended:
            return
        self.size = size
        self.buffer = NO_BUFFER
        self.registration = None
        tally, queue = self._flow.tally, self._flow.queue
        tally.requests += 1
        tally.bytes += size
        self.ended = True
        # No lock here: the other side of each race sets its flag first, then reads ``ended``.
        if self._callbacks or not queue.waiter_consumes:
            queue._deliver(self)
        else:
            self._consumed = True
            if queue._sleepers:
                queue._wake()

    def fail(self, error: NetDevError) -> None:
        """End the work with an error. As with ``finish``, only the first call counts."""
        if not self.ended:
            self._error = error
            self._flow.tally.errors += 1
            self.finish(0)

    def wait(self, timeout: float | None = None) -> int:
        queue = self._flow.queue
        if not self._consumed or queue._ready:
            queue._wait(self, timeout)
        if self._error is not None:
            # One error often ends many requests; raising a copy keeps their tracebacks apart.
            raise type(self._error)(*self._error.args) from self._error.__cause__
        return self.size

    def done(self) -> bool:
        return self._consumed or self._flow.queue._check(self)

    def add_done_callback(self, callback: Callable[[Request], object]) -> None:
        if not callable(callback):
            raise InvalidArgument(f"a callback is a function of the request, not {callback!r:.60}")
        self._callbacks.append(callback)
        if self.ended:
            self._flow.queue._deliver_late(self)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # another thread took the last one
                break
            try:
                callback(self)
            except Exception:
                log.exception("a done callback of a %s raised", self.label)
