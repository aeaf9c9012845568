"""Two-sided messages: the two directions of the message stream."""

import socket
from collections import deque
from collections.abc import Iterator
from time import monotonic

from netdev import MessageTooLong, QueueFull
from netdev.backend import Work
from netdev_socket.initiator import Initiator
from netdev_socket.pump import MAX_IN_FLIGHT, Link, Pump
from netdev_socket.reactor import IN, OUT, Reactor
from netdev_socket.stream import NO_SIGNAL, Reader, Views, Writer
from netdev_socket.wire import MESSAGE, MESSAGE_TAG, Garbage

_COPY_BELOW = 4096  # joining header and payload costs less than gathering them
_ONCE, _SPINS = range(1), range(32)  # a spinner that tries to read, and does not ask first, saves a call


class Outbox(Pump):
    """A send ends when the kernel has taken it. It starts only once the accesses posted before it have ended."""

    def __init__(self, sock: socket.socket, link: Link, reactor: Reactor, driven: bool, accesses: Initiator) -> None:
        super().__init__(sock, link, reactor, driven)
        self._accesses = accesses
        self._order = accesses.order
        self._writer = Writer(sock)
        self._waiting: deque[tuple[Work, Work | None]] = deque()  # each with the access that it follows
        self._leaving: deque[tuple[Work, int]] = deque()  # each with its end in the writer's count
        self._queued_bytes = 0

    def post(self, work: Work) -> None:
        if not self.lock.acquire(False):
            self._enqueue(work)
            return
        try:
            order, size = self._order, work.size
            access = order.last_access
            if self._leaving or self._waiting or self.error or (access and not access.ended):
                self._enqueue(work)
                return
            # The usual case, an idle connection: one system call, and the send has ended.
            header = MESSAGE.pack(MESSAGE_TAG, size)
            try:
                if size < _COPY_BELOW:
                    sent = self.socket.send(header + work.buffer, NO_SIGNAL)
                else:
                    sent = self.socket.sendmsg((header, work.buffer), (), NO_SIGNAL)
            except OSError:  # the step meets it again, and deals with it
                sent = 0
            except BaseException as error:
                self._stumble(error)
                raise
            with order.lock:
                order.messages += 1
            if (payload_sent := sent - MESSAGE.size) == size:
                work.finish(size)
            else:
                work.driver = self
                self._queue(work, header[sent:], work.buffer[max(payload_sent, 0) :])
                self._reactor.offer(self._task)
        finally:
            self.lock.release()
            if self._dirty or (self._leaving and not self._driven):
                self.kick()

    def _enqueue(self, work: Work) -> None:
        if len(self._waiting) + len(self._leaving) >= MAX_IN_FLIGHT:
            raise QueueFull(f"{work.label}: {MAX_IN_FLIGHT} sends are already in flight")
        work.driver = self
        with self._order.lock:
            self._order.messages += 1
            self._waiting.append((work, self._order.last_access))
        self.kick()

    def drive(self, work: Work, deadline: float, spin: bool) -> None:
        while not work.ended and (access := self._blocker()):
            self._accesses.drive(access, deadline, spin)
            if not access.ended:
                return
            self.kick()
        if not work.ended:
            super().drive(work, deadline, spin)

    def _blocker(self) -> Work | None:
        try:
            access = self._waiting[0][1]
        except IndexError:
            return None
        return None if access is None or access.ended or self._leaving else access

    def _queue(self, work: Work, head: bytes, payload: memoryview | bytes) -> None:
        self._writer.views += (head, payload)
        self._queued_bytes += len(head) + len(payload)
        self._leaving.append((work, self._queued_bytes))

    def _step(self) -> int:
        waiting, leaving, writer = self._waiting, self._leaving, self._writer
        while waiting and ((access := waiting[0][1]) is None or access.ended):
            work = waiting[0][0]
            self._queue(work, MESSAGE.pack(MESSAGE_TAG, work.size), work.buffer)
            waiting.popleft()
        flushed = writer.flush()
        while leaving and leaving[0][1] <= writer.written:
            work = leaving.popleft()[0]
            work.finish(work.size)
        return 0 if flushed else OUT

    def resume(self) -> None:
        """Called when an access has ended."""
        if self._waiting:
            self.kick()

    def _unfinished(self) -> Iterator[Work]:
        self._writer.views.clear()
        for queue in (self._leaving, self._waiting):
            while queue:
                yield queue.popleft()[0]


class Inbox(Pump):
    """Reads only while a receive is posted. Until then messages stay in the kernel, which holds the sender back."""

    def __init__(self, sock: socket.socket, link: Link, reactor: Reactor, driven: bool) -> None:
        super().__init__(sock, link, reactor, driven)
        self.posted: deque[Work] = deque()
        self.delivered = 0
        self.held_back: Pump | None = None  # waits for the next delivery
        self._reader = Reader(sock)
        self._size = 0
        self._rest: Views = deque()  # of the message that is arriving

    def post(self, work: Work) -> None:
        if len(self.posted) >= MAX_IN_FLIGHT:
            raise QueueFull(f"{work.label}: {MAX_IN_FLIGHT} receives are already posted")
        work.driver = self
        self.posted.append(work)
        if self._driven and not self.error:
            self._reactor.offer(self._task)
        else:
            self.kick()

    def drive(self, work: Work, deadline: float, spin: bool) -> None:
        """Take a shortcut for one small message on a quiet connection, where every call shows as latency."""
        if not self.lock.acquire(False):
            return
        try:
            reader, posted, offered = self._reader, self.posted, self._reactor.offered
            offered.discard(self._task)
            busy = offered or self._watched or self._rest or self.error or not reader.is_clear()
            if not busy and posted and posted[0] is work and (spin or self._await(IN, deadline - monotonic(), False)):
                try:
                    size = reader.lone_message(MESSAGE, MESSAGE_TAG, work.buffer, _SPINS if spin else _ONCE)
                except BaseException as error:
                    self._stumble(error)
                    return
                if size >= 0:
                    self._deliver(size)
                    return
            super().drive(work, deadline, spin)
        finally:
            self.lock.release()
            if posted or self._dirty:
                self._reactor.offer(self._task)

    def _step(self) -> int:
        posted, reader = self.posted, self._reader
        while posted:
            work = posted[0]
            if not self._rest:
                if (header := reader.header(MESSAGE)) is None:
                    return IN
                tag, size = header
                if tag != MESSAGE_TAG:
                    raise Garbage(f"{self._link.peer} sent garbage in place of a message")
                if size > work.size:
                    raise MessageTooLong(
                        f"{work.label}: a message of {size} bytes does not fit a buffer of {work.size}"
                    )
                self._size = size
                self._rest += reader.take(work.buffer, size)
            if self._rest and not reader.fill(self._rest):
                return IN
            self._deliver(self._size)
        return 0

    def _deliver(self, size: int) -> None:
        self.delivered += 1
        self.posted[0].finish(size)
        self.posted.popleft()
        if held_back := self.held_back:
            held_back.kick()

    def _unfinished(self) -> Iterator[Work]:
        self._rest.clear()
        while self.posted:
            yield self.posted.popleft()
