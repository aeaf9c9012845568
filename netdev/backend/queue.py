"""The completion queue (JFC) of a device, in its four modes. The core runs them, the same on every backend."""

import os
import select
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic

from netdev.backend.work import Work, log
from netdev.model.enums import JfcMode
from netdev.model.errors import Closed, DeadlineExceeded, InvalidArgument

MAX_TIMEOUT_S = 2_000_000  # poll(2) counts milliseconds in 31 bits
_JOIN_S = 10


def checked_timeout(timeout: float | None, default_s: float) -> float:
    try:
        if timeout is None or timeout >= 0:
            return min(default_s if timeout is None else timeout, MAX_TIMEOUT_S)
    except TypeError:
        pass
    raise InvalidArgument(f"a timeout is a number of seconds from 0, not {timeout!r}")


class CompletionSource(ABC):
    """A hardware completion queue. The core decides which thread polls it, and when that thread sleeps."""

    @abstractmethod
    def poll(self) -> None:
        """End all the work that has completed, without blocking. Threads may call this together, and after close."""

    @abstractmethod
    def arm(self) -> None:
        """Clear ``fileno()``, and have the next completion make it readable. The core polls after this."""

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def close(self) -> None:
        """Release the queue. Its channels are already closed."""


class CompletionQueue:
    """Carries ended work to whoever the mode says consumes it. A backend needs only its attributes."""

    def __init__(self, mode: JfcMode, source: CompletionSource | None, timeout_s: float) -> None:
        self.mode = mode
        self.source = source
        self.waiter_consumes = mode in (JfcMode.NORMAL, JfcMode.CCU_POLL)  # else Work.driver is never used
        self._spins = mode is JfcMode.CCU_POLL
        self._timeout_s = min(timeout_s, MAX_TIMEOUT_S)
        self._ready: deque[Work] = deque()  # ended, not yet consumed
        self._running: dict[Work, int] = {}  # work whose callbacks are running, and on which thread
        self._closed = False
        # No Condition here: it is written in Python, so a Ctrl-C can strike inside it and leave its lock held.
        self._sleepers: set[threading.Lock] = set()  # each sleeps on a lock of its own, its alarm
        self._watcher: threading.Lock | None = None  # the one that sleeps on the descriptors instead
        self._lock = threading.RLock()  # for the watcher and the bell. A leaf: nothing else is locked under it
        self._thread: threading.Thread | None = None
        with ExitStack() as stack:
            if source:
                stack.callback(source.close)
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self._bell)
            self._events = stack.enter_context(select.epoll())
            self._events.register(self._bell, select.EPOLLIN)
            if source:
                self._events.register(source.fileno(), select.EPOLLIN)
                source.arm()
            if mode is JfcMode.STARS_POLL:
                self._thread = threading.Thread(target=self._progress, name="netdev-progress", daemon=True)
                self._thread.start()
            self._resources = stack.pop_all()

    def _fileno(self) -> int:
        return self._events.fileno()

    def _poll(self) -> int:
        """Consume what has ended, and leave ``_fileno`` readable exactly when there is more."""
        with self._lock:
            if not self._watcher:  # else the bell is the watcher's to clear
                self._clear_bell()
        if self.source and not self._closed:
            self.source.arm()
            self.source.poll()
        return self._consume()

    def _close(self) -> None:
        with self._lock:
            self._ring()
            self._closed = True
        self._wake()
        self._sleep(lambda: not self._watcher, monotonic() + _JOIN_S, watch=False)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_S)
        self._consume()
        self._resources.close()

    def _abandon(self) -> None:
        """In a forked child: the lock may have been held, and the descriptors are the parent's."""
        self._lock = threading.RLock()
        self._ready = deque()  # and so are these completions
        self._closed = True

    def _deliver(self, work: Work) -> None:
        self._ready.append(work)
        if self._sleepers or self.mode is JfcMode.USER_CTL:
            self._wake()

    def _deliver_late(self, work: Work) -> None:
        """See to a callback that was added after its work had ended."""
        if self.waiter_consumes or self._closed:
            work._run_callbacks()
        else:
            self._deliver(work)

    def _wake(self) -> None:
        self._sound_alarms()
        if self._watcher or self.mode is JfcMode.USER_CTL:
            self._ring()

    def _sound_alarms(self) -> None:
        for alarm in self._sleepers.copy():
            with suppress(RuntimeError):  # it has been sounded already
                alarm.release()

    def _ring(self) -> None:
        with self._lock:
            if not self._closed:
                os.eventfd_write(self._bell, 1)

    def _clear_bell(self) -> None:
        if not self._closed:
            with suppress(BlockingIOError):
                os.eventfd_read(self._bell)

    def _consume(self) -> int:
        count = 0
        while self._ready:
            try:
                work = self._ready.popleft()
            except IndexError:  # another consumer took the last one
                break
            self._running[work] = threading.get_ident()
            try:
                work._run_callbacks()
            finally:
                count += not work._consumed
                work._consumed = True
                self._running.pop(work, None)
            if work._callbacks:  # added by another thread just now
                self._ready.append(work)
        if count and self._sleepers:
            self._wake()
        return count

    def _check(self, work: Work) -> bool:
        if self.waiter_consumes:
            if work.driver and not (work.ended or self._closed):
                work.driver.drive(work, 0.0, self._spins)
            if self.source and not self._closed:
                self.source.poll()
            self._consume()
        return work._consumed or work in self._running

    def _wait(self, work: Work, timeout: float | None) -> None:
        timeout = self._timeout_s if timeout is None else checked_timeout(timeout, 0)
        deadline = monotonic() + timeout
        if work.driver and self.waiter_consumes and not (work.ended or self._closed):
            work.driver.drive(work, deadline, self._spins)
            if work._consumed and not self._ready:
                return
        if self._running.get(work) == threading.get_ident():  # its own callback asks for the result
            return
        if self._thread and self._thread is not threading.current_thread():
            self._sleep(lambda: work._consumed or self._closed, deadline, watch=False)
        else:
            self._consume_until(work, deadline)
        if work.ended:
            return
        if self._closed:
            raise Closed(f"{work.label}: the device is closed")
        raise DeadlineExceeded(f"{work.label}, {work.size} bytes: not finished after {timeout:g} s")

    def _consume_until(self, work: Work, deadline: float) -> None:
        while True:
            if self.source and not self._closed:
                self.source.poll()
            self._consume()
            if work._consumed or self._closed or monotonic() >= deadline:
                break
            if self._spins:
                os.sched_yield()  # drops the GIL, which the thread that will end the work may need
            else:
                self._sleep(lambda: work._consumed or self._is_stirred(), deadline, watch=True)
        if self.mode is JfcMode.USER_CTL:
            self._poll()

    def _is_stirred(self) -> bool:
        return bool(self._ready) or self._closed

    def _sleep(self, awake: Callable[[], bool], deadline: float, *, watch: bool) -> None:
        """Sleep until ``awake()`` or the deadline. With ``watch``, also until the source may have completions."""
        alarm = threading.Lock()
        alarm.acquire()
        try:
            self._sleepers.add(alarm)  # first: whoever changes anything after the next line sounds it
            while not awake() and (remaining := deadline - monotonic()) > 0:
                if watch and self.source and self._watch(self.source, alarm, awake, deadline):
                    return
                alarm.acquire(timeout=remaining)
        finally:
            self._sleepers.discard(alarm)

    def _watch(
        self, source: CompletionSource, alarm: threading.Lock, awake: Callable[[], bool], deadline: float
    ) -> bool:
        """Sleep on the descriptors, or return False if another thread does."""
        try:
            with self._lock:
                if self._watcher or self._closed:
                    return False
                self._watcher = alarm
                self._clear_bell()
            source.arm()
            source.poll()  # what completed before the arming raises no event
            if not awake():
                self._events.poll(max(deadline - monotonic(), 0))
            return True
        finally:
            if self._watcher is alarm:
                self._watcher = None
                self._sound_alarms()

    def _progress(self) -> None:
        while not self._closed:
            try:
                if self.source:
                    self.source.poll()
                self._consume()
                self._sleep(self._is_stirred, monotonic() + MAX_TIMEOUT_S, watch=True)
            except SystemExit:
                log.exception("a done callback tried to end the progress thread")
