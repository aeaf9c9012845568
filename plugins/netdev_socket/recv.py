"""Receiving two-sided messages."""

import socket
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from time import monotonic

from netdev import MessageTooLong, ProtocolError, QueueFull
from netdev.backend import Work
from netdev_socket.progress import ELSEWHERE, MAX_IN_FLIGHT, ParentChannel, StreamDriver
from netdev_socket.reactor import IN
from netdev_socket.stream import READ_AHEAD, Reader, Views
from netdev_socket.stripes import Mover, Transfer, split
from netdev_socket.wire import MESSAGE, MESSAGE_TAG, STRIPED

_SMALL = READ_AHEAD - MESSAGE.size
_SPINS = range(32)
_CANCEL_S = 1.0


def _as_one_message(ahead: bytearray, count: int) -> tuple[int, int, bytes, memoryview, slice]:
    """Return the count, payload size, header, payload and target slice of ``count`` bytes that are one message."""
    size = count - MESSAGE.size if count >= MESSAGE.size else 1 << 63  # less than a header fits no buffer
    return count, size, MESSAGE.pack(MESSAGE_TAG, size), memoryview(ahead)[MESSAGE.size : count], slice(size)


class Receiver(StreamDriver):
    """Reads only while a receive is posted. Until then messages stay in the kernel, which applies backpressure."""

    def __init__(self, sock: socket.socket, channel: ParentChannel, striping: Mover) -> None:
        super().__init__(sock, channel)
        self._striping = striping
        self.posted: deque[Work] = deque()
        self.delivered = 0
        self.blocked_target: StreamDriver | None = None  # an RMA target that waits for the next delivery
        self._reader = Reader(sock)
        self._file = FileIO(self._fd, closefd=False)  # returns None for EAGAIN, which is cheaper than an exception
        self._read = self._file.readinto
        self._last_shape = _as_one_message(self._reader.ahead, 0)  # messages tend to repeat their size
        self._tag, self._size = MESSAGE_TAG, 0  # of the last message that came through ``_step``
        self._remaining: Views = deque()  # of the message that is arriving
        self._transfer: Transfer | None = None  # in its place, if that is striped
        self._partial: list[bytes] | None = None  # the start of each part of a message whose receive was cancelled
        self._ending = False  # the peer has gone, so look for the end of the stream even with no receive posted
        self._shortcut = True  # whether ``drive`` may skip the general loop, which alone handles those three

    def post(self, work: Work) -> None:
        if len(self.posted) >= MAX_IN_FLIGHT:
            raise QueueFull(f"{work.label}: {MAX_IN_FLIGHT} receives are already posted")
        work.driver = self
        self.posted.append(work)
        if self._waiter_drives and not self.error:
            self._reactor.defer(self._task)
        else:
            self.progress()

    def drive(self, work: Work, deadline: float, spin: bool) -> None:
        """Try two common cases before the general loop: data that is already read ahead, and one small message."""
        if not self._try_lock():
            return
        posted, deferred = self.posted, self._reactor.deferred
        try:
            deferred.discard(self._task)
            if posted and posted[0] is work and self._shortcut and not (self._watched or self._remaining or self.error):
                if self._size > _SMALL or not self._reader.is_empty():
                    self._try_step()
                elif not deferred and self._receive_single(work, deadline, spin):
                    return
            if not work.ended:
                super().drive(work, deadline, spin)
        finally:
            self.lock.release()
            if posted or self._dirty:
                self._reactor.defer(self._task)

    def cancel(self, work: Work) -> bool:
        """Withdraw a receive. If its message has begun to arrive, keep a copy of that much for the next one."""
        if self.lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
            return False  # a signal handler has interrupted a step, which may go on writing to the buffer
        self._lock_wanted = True
        locked = self.lock.acquire(timeout=_CANCEL_S)
        self._lock_wanted = False
        if not locked:
            return False
        try:
            return self._withdraw(work)
        finally:
            self.lock.release()
            self.progress()
            if blocked_target := self.blocked_target:
                blocked_target.progress()

    def expect_end(self) -> None:
        if not self._ending:
            self._ending, self._shortcut = True, False
            self._reactor.call_soon(self._task)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._file.close()  # a signal handler may be closing what it interrupted, and the descriptor may be reused

    def _withdraw(self, work: Work) -> bool:
        posted = self.posted
        if (self._remaining or self._transfer) and posted[0] is work:
            moved = (
                self._striping.stop(MESSAGE_TAG, False) if self._transfer else [self._size - len(self._remaining[0])]
            )
            parts = split(work.buffer[: self._size], len(moved))
            self._partial = [bytes(part[:count]) for part, count in zip(parts, moved, strict=True)]
            self._shortcut, self._transfer = False, None
            self._remaining.clear()
        with suppress(ValueError, IndexError):  # it has ended
            if posted[-1] is work:
                posted.pop()
            else:
                posted.remove(work)
            return True
        return False

    def _receive_single(self, work: Work, deadline: float, spin: bool) -> bool:
        """Await the next bytes, and deliver them if they are one whole message. Otherwise leave them to ``_step``.

        Code that runs after they arrive adds latency and has cold caches, so this prepares first and makes few calls.
        """
        read, ahead, view = self._read, self._reader.ahead, work.buffer
        expected, size, header, payload, span = self._last_shape
        if not spin:
            self._await(IN, deadline - monotonic(), False)
        try:
            if (count := read(ahead)) is None and spin:
                for _ in _SPINS:  # reading without polling first saves a system call
                    if (count := read(ahead)) is not None:
                        break
            if count != expected:
                if count is None:
                    return False
                _, size, header, payload, span = self._last_shape = _as_one_message(ahead, count)
            if size > work.size or not ahead.startswith(header):
                self._reader.hold(count)
                return False
            view[span] = payload
            work.finish(size)
            self.delivered += 1
            self.posted.popleft()
        except BaseException as error:
            if not (self._file.closed and isinstance(error, ValueError)):
                self._handle_step_error(error)
        if blocked_target := self.blocked_target:
            blocked_target.progress()
        return True

    def _step(self) -> int:
        posted, reader = self.posted, self._reader
        while posted:
            work = posted[0]
            if not (self._remaining or self._transfer):
                if self._partial is None:
                    if (header := reader.header(MESSAGE)) is None:
                        return IN
                    self._tag, self._size = header
                if self._tag == MESSAGE_TAG and self._size <= work.size and self._partial is None:
                    self._remaining += reader.take(work.buffer, self._size)
                else:
                    self._begin(work)
            if self._remaining and not reader.fill(self._remaining):
                return IN
            if self._transfer:
                if not self._transfer.finished():
                    return ELSEWHERE
                self._shortcut, self._transfer = not self._ending, None
            self._deliver(self._size)
        return self._look_for_end() if self._ending else 0

    def _begin(self, work: Work) -> None:
        """Start a receive that is striped, that takes over from a cancelled one, or that must fail."""
        (kind, count), size = STRIPED.get(self._tag, (self._tag, 0)), self._size
        if kind != MESSAGE_TAG:
            raise ProtocolError(f"{self._channel.peer} sent an invalid message header")
        if size > work.size:
            raise MessageTooLong(f"{work.label}: a {size}-byte message does not fit a {work.size}-byte buffer")
        starts, self._partial, self._shortcut = self._partial or [b""] * count, None, not (self._ending or count)
        for part, start in zip(split(work.buffer[:size], len(starts)), starts, strict=True):
            part[: len(start)] = start
        if count:
            self._transfer = self._striping.start(kind, False, work.buffer[:size], [*map(len, starts)], self)
        else:
            self._remaining.append(work.buffer[len(starts[0]) : size])

    def _look_for_end(self) -> int:
        try:
            if self._reader.is_empty() and not self.socket.recv(1, socket.MSG_PEEK):
                raise EOFError
        except BlockingIOError:
            return IN
        return 0

    def _deliver(self, size: int) -> None:
        self.posted[0].finish(size)  # this copies a message to a GPU, which no access may overtake
        self.delivered += 1
        self.posted.popleft()
        if blocked_target := self.blocked_target:
            blocked_target.progress()

    def _unfinished(self) -> Iterator[Work]:
        self._remaining.clear()
        self._striping.stop(MESSAGE_TAG, False)
        self._partial = self._transfer = None
        while self.posted:
            yield self.posted.popleft()
