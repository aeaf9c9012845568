"""Regions, and the target of the peer's one-sided accesses (RMA), which serves them with no call by the program."""

import secrets
import socket
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from netdev import Access, ConnectionBroken, NetDevError
from netdev.backend import Refusal, Registration, Work, access_refusal, release_if_held
from netdev_socket import wire
from netdev_socket.progress import ParentChannel, StreamDriver
from netdev_socket.reactor import IN, OUT
from netdev_socket.recv import Receiver
from netdev_socket.stream import FEW_BLOCKS, Payload, Reader, Views, Writer
from netdev_socket.stripes import Mover, Transfer

_MAX_QUEUED = 64  # reply buffers; with more than this, no request is read until the peer has read its replies

Steps = Generator[int, None, Any]  # yields the events to await


class Regions(dict[bytes, "SocketRegistration"]):
    """A device's regions by descriptor. Bytes hash with a secret key, so lookup timing leaks nothing to a peer."""

    def __init__(self) -> None:
        self.users: set[RmaTarget] = set()  # the RMA targets that now hold a view of any region


class SocketRegistration(Registration):
    """Registered memory, which can be closed safely while peers are accessing it."""

    def __init__(
        self,
        regions: Regions,
        view: memoryview,
        segments: Any,
        access: Access,
        token_id: int,
        prefix: bytes = wire.VERSION,
    ) -> None:
        self._segments = segments
        self.token_id = token_id
        self.descriptor = wire.DESCRIPTOR.pack(prefix, token_id, secrets.token_bytes(wire.SECRET_BYTES))
        self.read_refusal = access_refusal(access, len(view), Access.REMOTE_READ, 0)
        self.write_refusal = access_refusal(access, len(view), Access.REMOTE_WRITE, 0)
        self._view: memoryview | None = view
        self._regions = regions
        regions[self.descriptor] = self

    def acquire_view(self, user: "RmaTarget") -> memoryview | None:
        # No lock: this adds the user first and ``close`` clears the view first, so one always sees the other.
        self._regions.users.add(user)
        return self._view

    def close(self) -> None:
        self._view = None
        del self._regions[self.descriptor]
        for user in list(self._regions.users):
            user.revoke(self)

    def payloads(
        self, view: memoryview, offset: int, size: int, table: bytearray | None, striped: bool
    ) -> list[Payload] | None:
        """Return one range of the view or the blocks of a batch, or None if any is out of bounds."""
        if not (table or self._segments):
            return [view[offset : offset + size]] if offset + size <= len(view) else None
        if table and len(table) <= FEW_BLOCKS * wire.BLOCK.size and not (striped or self._segments):
            blocks = list(wire.BLOCK.iter_unpack(table))
            return [view[at : at + size] for at, size in blocks] if max(map(sum, blocks)) <= len(view) else None
        from netdev_socket import scatter

        if (ranges := self._ranges(len(view), offset, size, table)) is None:
            return None
        return [scatter.Scatter.of(view, ranges) if table else view[offset : offset + size]]

    def _ranges(self, length: int, offset: int, size: int, table: bytearray | None) -> Any:
        """Return an access's ranges as an array, or None if any is out of bounds."""
        from netdev_socket import scatter

        ranges = scatter.unpack_ranges(table or bytearray(wire.BLOCK.pack(offset, size)))
        if scatter.end_of(ranges) > length or (self._segments and not self._segments.contain(ranges)):
            return None
        return ranges


class RmaTarget(StreamDriver):
    def __init__(
        self, sock: socket.socket, channel: ParentChannel, receiver: Receiver, regions: Regions, striping: Mover
    ) -> None:
        super().__init__(sock, channel)
        self._waiter_drives = False  # it has no requests to wait for
        self._receiver = receiver
        self._regions = regions
        self._striping = striping
        self._reader = Reader(sock)
        self._writer = Writer(sock)
        self._remaining: Views = deque()  # of the write that is arriving
        self._being_read: set[SocketRegistration] = set()  # regions with bytes in the writer's queue
        self._transfer: Transfer | None = None  # in its place if that is striped, or of a striped read
        self._in_use: SocketRegistration | None = None  # the region of either
        self._reply = b""  # the reply to the access under way
        self._steps = self._serve()

    @property
    def messages_delivered(self) -> int:
        return self._receiver.delivered

    def revoke(self, region: SocketRegistration) -> None:
        """Stop using a region that is closing. If an access to it is under way, break the connection."""
        with self.lock:  # held only briefly, as no waiter drives a target
            busy = (region is self._in_use and not self._stopped_in_time()) or region in self._being_read
            if busy:
                self._channel.abort(ConnectionBroken("a region was closed while the peer was accessing it"))
        if busy:
            self._channel.fail_pending()
        elif self._dirty or self._transfer:
            self.progress()

    def stop(self, error: NetDevError) -> None:
        """Serve no more. Once this has returned, the peer touches no memory."""
        try:
            with self.lock:
                self.error = self.error or error
                self._stop_stripes()
        except BaseException:
            release_if_held(self.lock)
            raise

    def _step(self) -> int:
        events = next(self._steps)
        if not self._flush():
            return events | OUT
        if self._in_use is None:
            self._regions.users.discard(self)
        return events

    def _serve(self) -> Steps:
        reader, replies = self._reader, self._writer.views
        while True:
            if len(replies) > _MAX_QUEUED:
                yield from self._drain()
            while (request := reader.header(wire.REQUEST)) is None:
                yield IN
            kind, extra_blocks, after_messages, descriptor, offset, size = request
            if kind == wire.NOTE:
                self._striping.hear(wire.Note.unpack(descriptor))
                continue
            kind, stripes = wire.STRIPED.get(kind) or (kind, 0)
            wire.check_request(kind, extra_blocks)
            table = (yield from self._read_blocks(offset, size, extra_blocks)) if extra_blocks else None
            if self._receiver.delivered < after_messages:
                yield from self._await_messages(after_messages)
            if kind == wire.WRITE and self._being_read:  # earlier reads must return the bytes from before this write
                yield from self._drain()
            if refusal := self._begin(self._regions.get(descriptor), kind, stripes, offset, size, table):
                yield from self._refuse(refusal)
            table = None
            while self._remaining and not reader.fill(self._remaining):
                yield IN
            while self._transfer and not self._transfer.finished():  # the next access must not overtake this one
                yield 0
            self._in_use = self._transfer = None
            if kind == wire.WRITE:
                replies.append(self._reply)

    def _refuse(self, refusal: Refusal) -> Steps:
        self._reactor.warn("refused a one-sided access by %s because %s", self._channel.peer, refusal)
        self._writer.views.append(wire.REPLY.pack(refusal, 0))
        yield from self._drain()
        raise ConnectionBroken(f"an access by {self._channel.peer} was refused because {refusal}")

    def _read_blocks(self, offset: int, size: int, extra_blocks: int) -> Steps:
        table = bytearray((1 + extra_blocks) * wire.BLOCK.size)
        wire.BLOCK.pack_into(table, 0, offset, size)
        views: Views = deque([memoryview(table)[wire.BLOCK.size :]])
        while not self._reader.fill(views):
            yield IN
        return table

    def _await_messages(self, count: int) -> Steps:
        """Wait for earlier messages to land. One with no posted receive cannot touch memory, so it is not awaited."""
        receiver = self._receiver
        receiver.blocked_target = self
        while receiver.delivered < count and receiver.posted:
            yield 0
        receiver.blocked_target = None

    def _begin(
        self,
        region: SocketRegistration | None,
        kind: int,
        stripes: int,
        offset: int,
        size: int,
        table: bytearray | None,
    ) -> Refusal | None:
        """Check every block of an access, then give its memory to the stripes, the reader or the writer."""
        if region is None or (view := region.acquire_view(self)) is None:
            return Refusal.TOKEN
        if (writes := kind == wire.WRITE) or stripes:
            self._in_use = region
        else:
            self._being_read.add(region)
        if refusal := region.write_refusal if writes else region.read_refusal:
            return refusal
        if (payloads := region.payloads(view, offset, size, table, bool(stripes))) is None:
            return Refusal.BOUNDS
        self._reply = wire.REPLY.pack(wire.DONE, sum(map(len, payloads)))
        if not writes:
            self._writer.views.append(self._reply)
        if stripes:
            self._transfer = self._striping.start(kind, False, payloads[0], [0] * stripes, self)
        elif writes:
            self._remaining += self._reader.begin([*filter(None, payloads)])
        else:
            self._writer.add([*filter(None, payloads)])
        return None

    def _stopped_in_time(self) -> bool:
        """Say whether the transfer has moved every byte, which the peer may see before a step does. If not, stop it."""
        if self._transfer and not self._transfer.complete():
            self._stop_stripes()  # this waits for a system call that may be moving the last bytes
        return self._transfer is not None and self._transfer.complete()

    def _stop_stripes(self) -> None:
        for kind in (wire.WRITE, wire.READ):
            self._striping.stop(kind, False)

    def _drain(self) -> Steps:
        while not self._flush():
            yield OUT

    def _flush(self) -> bool:
        if not self._writer.flush():
            return False
        self._being_read.clear()
        return True

    def _unfinished(self) -> Iterator[Work]:
        self._stop_stripes()
        self._writer.views.clear()
        self._remaining.clear()
        self._being_read.clear()
        self._in_use = None
        self._regions.users.discard(self)
        return iter(())
