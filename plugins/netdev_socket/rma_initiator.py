"""The initiator of one-sided accesses (RMA), which sends requests and receives the replies."""

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from netdev import AccessDenied, InvalidArgument, QueueFull
from netdev.backend import Block, Blocks, Work, release_if_held
from netdev_socket import wire
from netdev_socket.progress import ELSEWHERE, MAX_IN_FLIGHT, ParentChannel, StreamDriver
from netdev_socket.reactor import IN, OUT
from netdev_socket.stream import FEW_BLOCKS, Payload, Reader, Views, Writer
from netdev_socket.stripes import Mover, Transfer


class Outcome(Enum):
    DONE = auto()
    UNDER_WAY = auto()
    FOR_THE_TARGET = auto()


Direct = Callable[[int], Outcome]
"""Does an access without the target, if it can, given the number of messages before it. It is called again while the
access is under way, and never while an earlier one is unanswered."""


@dataclass(slots=True)
class Order:
    """Keeps posting order across streams: a send waits for the last access, and an access counts earlier sends."""

    lock: "threading.RLock" = field(default_factory=threading.RLock)
    messages: int = 0
    last_access: Work | None = None


@dataclass(slots=True)
class _Access:
    work: Work
    kind: int
    payloads: list[Payload]  # none is empty, and a striped access has one; cleared when they are handed on
    size: int
    where: tuple[bytes, int, int]  # the descriptor, and the first block's offset and size
    table: bytes = b""  # the other blocks
    may_stripe: bool = True
    after_messages: int = 0
    stripes: int = 0
    transfer: Transfer | None = None
    answered: bool = False
    direct: Direct | None = None


class RmaInitiator(StreamDriver):
    def __init__(self, sock: socket.socket, channel: ParentChannel, striping: Mover) -> None:
        super().__init__(sock, channel)
        self.order = Order()
        self.on_ended: Callable[[], None] = lambda: None
        self._striping = striping
        self._reader = Reader(sock)
        self._writer = Writer(sock)
        self._notes: deque[bytes] = deque()
        self._posted: deque[_Access] = deque()
        self.unanswered: deque[_Access] = deque()
        self._remaining: Views = deque()  # of the read that is arriving

    def post(self, work: Work, kind: int, descriptor: bytes, offset: int) -> None:
        wire.check_descriptor(descriptor)
        self._post(_Access(work, kind, [work.buffer] if work.size else [], work.size, (descriptor, offset, work.size)))

    def post_batch(self, work: Work, kind: int, descriptor: bytes, blocks: Sequence[Block]) -> None:
        wire.check_descriptor(descriptor)
        blocks = Blocks.of(blocks)
        if len(blocks) > (most := wire.FIRST_RELEASE_MAX_BLOCKS) and not self._striping.ends.stripes:
            raise InvalidArgument(
                f"{work.label}: the peer runs an older release of netdev, which takes at most {most:,} blocks in a "
                f"batch, not {len(blocks):,}; upgrade it, or split the batch"
            )
        _, offset, size = blocks[0] if blocks else (0, 0, 0)
        access = _Access(work, kind, [], blocks.total, (descriptor, offset, size))
        if len(blocks) <= FEW_BLOCKS and blocks.total < self._striping.least:
            rows, access.may_stripe = blocks.array.tolist(), False
            access.payloads += [work.buffer[start : start + size] for start, _, size in rows if size]
            access.table = b"".join([wire.BLOCK.pack(offset, size) for _, offset, size in rows[1:]])
        else:
            self._scatter(access, blocks)
        self._post(access)

    def _scatter(self, access: _Access, blocks: Blocks) -> None:
        from netdev_socket import scatter

        local, remote = blocks.array[:, ::2], blocks.array[:, 1:]
        access.table = scatter.pack_ranges(remote[1:])
        if blocks.total:
            access.payloads.append(scatter.Scatter.of(access.work.buffer, local))
        # Where blocks overlap, the later one must win, and stripes keep no order.
        large = blocks.total >= self._striping.least
        access.may_stripe = large and not blocks.overlap(remote=access.kind == wire.WRITE)

    def post_striped(
        self,
        work: Work,
        kind: int,
        payload: Payload,
        where: tuple[bytes, int, int],
        table: bytes,
        stripes: int,
        direct: Direct | None,
    ) -> None:
        """Post an access whose payload only the mover can carry, whatever its size."""
        access = _Access(work, kind, [], len(payload), where, table, False)
        if access.size:
            access.payloads, access.stripes, access.direct = [payload], stripes, direct
        self._post(access)

    def post_note(self, note: bytes) -> None:
        """Send a note ahead of the accesses that have not started, one of which may be waiting for its effect."""
        self._notes.append(note)
        self.progress_and_watch()

    def _post(self, access: _Access) -> None:
        work, order = access.work, self.order
        if len(self._posted) + len(self.unanswered) >= MAX_IN_FLIGHT:
            raise QueueFull(f"{work.label}: {MAX_IN_FLIGHT} accesses are already in flight")
        work.driver = self
        try:
            with order.lock:
                access.after_messages = order.messages
                self._posted.append(access)
                order.last_access = work
        except BaseException:
            release_if_held(order.lock)
            raise
        if self.unanswered and self._waiter_drives and not self.error and access.size < self._striping.least:
            self._reactor.defer(self._task)  # the peer is still busy, so batch this with later posts in one call
        else:
            self.progress()

    def _step(self) -> int:
        # No reply can be there unless an earlier step sent a request, so skip that system call.
        expected = bool(self.unanswered)
        events = self._send()
        if not expected:
            return events | IN if self.unanswered else events
        before = len(self.unanswered)
        events |= self._receive()
        if len(self.unanswered) < before:
            self.on_ended()
        return events

    def _send(self) -> int:
        writer, events = self._writer, 0
        while self._notes:
            writer.views.append(self._notes.popleft())
        while self._posted:
            if self._striping.holds_send:  # an access would wait for that send at the peer, and block its notes
                events = ELSEWHERE
                break
            access = self._posted[0]
            if access.direct:
                if self._try_direct(access, access.direct):
                    events = 0 if self.error else OUT  # OUT is always ready, so the next step follows at once
                    break
                continue
            if access.size >= self._striping.least and access.may_stripe:
                if (count := self._striping.count(access.kind, access.size, self)) is None:
                    events = ELSEWHERE
                    break
                access.stripes = count
            tag = wire.striped(access.kind, access.stripes) if access.stripes else access.kind
            extra = len(access.table) // wire.BLOCK.size
            writer.views.append(wire.REQUEST.pack(tag, extra, access.after_messages, *access.where))
            if extra:
                writer.views.append(memoryview(access.table))
                access.table = b""
            if access.kind == wire.WRITE:
                self._hand_on(access)
            self.unanswered.append(self._posted.popleft())
        try:
            return events if writer.flush() else events | OUT
        except (BrokenPipeError, ConnectionResetError):  # _receive will read the peer's refusal or the end of stream
            writer.views.clear()
            return events

    def _try_direct(self, access: _Access, direct: Direct) -> bool:
        """Return whether the access is under way. Otherwise it has ended, or is left for the target."""
        outcome = Outcome.FOR_THE_TARGET if self.unanswered else direct(access.after_messages)
        if outcome is Outcome.UNDER_WAY:
            return True
        access.direct = None
        if outcome is Outcome.DONE:
            access.payloads.clear()
            access.work.finish(access.size)
            with suppress(IndexError):  # a signal handler has closed the connection
                self._posted.popleft()
            self.on_ended()
        return False

    def _receive(self) -> int:
        """A write's failed stripe counts only after its reply, which may be the refusal that explains it."""
        unanswered, reader, remaining = self.unanswered, self._reader, self._remaining
        while unanswered:
            access = unanswered[0]
            if not access.answered:
                if (reply := reader.header(wire.REPLY)) is None:
                    return IN
                if refusal := wire.parse_reply(reply[0], reply[1], access.size):
                    raise AccessDenied(f"{access.work.label}: the peer refused it because {refusal}")
                access.answered = True
                if access.kind == wire.READ:
                    self._hand_on(access)
            if remaining and not reader.fill(remaining):
                return IN
            if access.transfer and not access.transfer.finished():
                return ELSEWHERE
            access.work.finish(access.size)
            unanswered.popleft()
        return 0

    def _hand_on(self, access: _Access) -> None:
        """Give the payload to the stripes, the writer or the reader."""
        payloads = access.payloads
        if access.stripes:
            access.transfer = self._striping.start(access.kind, True, payloads[0], [0] * access.stripes, self)
        elif access.kind == wire.WRITE:
            self._writer.add(payloads)
        else:
            self._remaining += self._reader.begin(payloads)
        payloads.clear()

    def _unfinished(self) -> Iterator[Work]:
        for kind in (wire.WRITE, wire.READ):
            self._striping.stop(kind, True)
        self._writer.views.clear()
        self._remaining.clear()
        for queue in (self.unanswered, self._posted):
            while queue:
                access = queue.popleft()
                access.payloads, access.direct = [], None
                yield access.work
