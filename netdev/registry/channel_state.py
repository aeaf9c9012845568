"""How a connection's requests end early, on any backend: by cancellation, or because the connection breaks."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from netdev._util.signals import deferred_signals
from netdev._util.text import describe
from netdev.backend.completion import Work
from netdev.backend.contract import Channel
from netdev.backend.guard import guarded, release_all
from netdev.backend.hold import hold_of
from netdev.model.errors import Cancelled, Closed, ConnectionBroken, MessageTooLong, NetDevError
from netdev.registry.inner import InnerNetDev

if TYPE_CHECKING:
    from netdev.staging.channel import StagedChannel

log = logging.getLogger(__name__)


class ChannelState:
    """Owns a backend's Channel, and is the ``owner`` of its flows."""

    def __init__(self, channel: Channel, inner: InnerNetDev, what: str) -> None:
        self.last_receive: Work | None = None
        self.returned: deque[bytes] = deque()  # the message of a receive that finished as its task was cancelled
        self.explain: Callable[[NetDevError], NetDevError] | None = None  # a mesh's, which knows why a peer has gone
        self._channel = channel
        self._inner = inner
        self._capabilities = inner.capabilities
        self._staged: StagedChannel | None = None
        self._what = what
        self._first_error: NetDevError | None = None
        self._broken_here: ConnectionBroken | None = None
        self._lock = threading.RLock()  # held while the channel closes
        self._channel_closed = self._fenced = False
        self._has_stopped = False  # whether the closing has got so far that the backend serves the peer no more

    @property
    def error(self) -> NetDevError | None:
        reported = self._channel.error if self._capabilities.reports_breaks else None
        errors = (self._broken_here if self._has_stopped else None, self._first_error, reported)
        error = next((error for error in errors if isinstance(error, ConnectionBroken)), None)
        if error and not self._fenced:
            self._fence()
        return error

    @property
    def exhausted(self) -> bool:
        """Whether the connection has broken, and has nothing left to deliver."""
        reported = self._capabilities.reports_breaks and self._channel.error and not self._channel.has_messages
        return bool((self._broken_here or reported) and self.error) and not self.returned

    def staged(self) -> "StagedChannel":
        """Return the wrapper that every post must go through from now on."""
        from netdev.staging.channel import StagedChannel  # late: it imports numpy

        with deferred_signals(), self._lock:
            if self._staged is None:
                self._staged = StagedChannel(self._channel, self._inner.staging(), self._post_recv, self._break)
                if self._channel_closed:
                    self._staged.stop()
            return self._staged

    def close(self) -> None:
        try:
            with self._lock:
                if not self._channel_closed:
                    self._channel_closed = True
                    stop = [self._staged.stop] if self._staged else []
                    release_all(f"the {self._what}", [*stop, self._channel.close, self._fence])
        finally:
            self._has_stopped = True
            if self._staged:
                self._staged.join()  # without the lock, which a staging thread takes to break the connection

    def failed(self, error: NetDevError) -> NetDevError:
        if isinstance(error, Closed):
            self._has_stopped |= self._channel_closed
            return self._broken_here or error
        if isinstance(error, ConnectionBroken) and not self._fenced:
            self._fence()
        if not (self._first_error or isinstance(error, Cancelled)):  # the later ones fail for the same reason
            self._first_error = error
            verb = "broke" if isinstance(error, ConnectionBroken) else "had a request fail"
            log.info("the %s %s: %s", self._what, verb, describe(error))
        return error

    def explained(self, error: NetDevError) -> NetDevError:
        return self.explain(error) if self.explain else error

    def cancel(self, work: Work) -> bool:
        if self._capabilities.cancellation and not (work.ended or work.flow.queue.closed):
            with deferred_signals():
                if guarded(work.label, (self._staged or self._channel).cancel, work):
                    work.fail(_cancelled(work))
        return isinstance(work.error, Cancelled)

    def abandon(self, work: Work, buffer: memoryview | None = None) -> None:
        """End work whose result nobody will read. ``buffer`` is what it was posted with, if that is known."""
        if self.cancel(work) or work.error:
            return
        if not work.ended:
            self._break(f"a {work.label} was given up, and had gone too far to be cancelled")
        elif buffer is not None and work.flow.receives and not self._take_back(work, buffer):
            self._break(f"a {work.label} was given up as it finished, and its message cannot go to the next receive")

    def redeliver(self, work: Work) -> bool:
        """Finish a receive with the returned message, unless another thread has just taken that."""
        with deferred_signals():
            try:
                message = self.returned.popleft()
            except IndexError:
                return False
            if len(message) > work.size:
                why = f"{work.label}: a {len(message)}-byte message does not fit a {work.size}-byte buffer"
                self._break(why)
                work.fail(MessageTooLong(why))
            elif len(work.buffer) < work.size:
                self._break(f"{work.label}: the message of a cancelled receive cannot go to GPU memory")
                work.fail(Closed())
            else:
                work.buffer[: len(message)] = message
                work.finish(len(message))
            return True

    def wait_async(self, work: Work, timeout: float | None) -> Coroutine[Any, Any, int]:
        from netdev.registry.awaiting import wait_async  # late: most programs do not import asyncio

        return wait_async(work, timeout)

    def step_task(self, work: Work, error: BaseException | None) -> Any:
        from netdev.registry.awaiting import step_task

        return step_task(work, error)

    def _post_recv(self, work: Work) -> None:
        if not (self.returned and self.redeliver(work)):
            self._channel.post_recv(work)

    def _fence(self) -> None:
        """Stop the peer's accesses to staged regions, which the backend does not see."""
        if staging := self._inner.state.staging:
            staging.fence()
        self._fenced = True

    def _take_back(self, work: Work, buffer: memoryview) -> bool:
        """Turn a finished receive into a cancelled one, unless a later receive would then be out of order."""
        # The receive dropped its lock as it finished, so the program may have freed the memory since.
        if len(buffer) < work.size or ((hold := hold_of(buffer)) and hold.moved()):
            return False
        self.returned.append(bytes(buffer[: work.size]))
        if self.last_receive is not work:  # read second, as ``recv`` writes it first
            self.returned.clear()
            return False
        work.flow.tally.bytes -= work.size
        work.error = _cancelled(work)
        return True

    def _break(self, why: str) -> None:
        log.info("breaking the %s: %s", self._what, why)
        with deferred_signals():
            self._broken_here = self._broken_here or ConnectionBroken(f"the connection was broken at this end: {why}")
            guarded(f"closing the {self._what}", self.close)


def _cancelled(work: Work) -> Cancelled:
    return Cancelled(f"{work.label}: cancelled")
