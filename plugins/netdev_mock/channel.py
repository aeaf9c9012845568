"""Connections in memory, as strict as verbs: a send waits for its receive, and holds back what was posted after it."""

import os
import threading
from collections import deque
from dataclasses import dataclass, field

from netdev import (
    Access,
    AccessDenied,
    Closed,
    ConnectionBroken,
    InvalidArgument,
    MessageTooLong,
    NetDevError,
    QueueFull,
)
from netdev.backend import Channel, Device, Work

DESCRIPTOR_PREFIX = b"mockmem1"
DESCRIPTOR_BYTES = len(DESCRIPTOR_PREFIX) + 16

# One lock for all mock devices of the process, so that those of different managers can meet.
FABRIC = threading.Condition()
os.register_at_fork(after_in_child=FABRIC.__init__)  # type: ignore[misc]

Regions = dict[bytes, tuple[memoryview, Access]]  # by descriptor


@dataclass
class Health:
    """The faults that are set for one key, and what they would hit."""

    link_up: bool = True
    has_address: bool = True
    silent: bool = False
    failing_opens: int = 0
    refused_posts: int = 0
    device: Device | None = None
    channels: set["MockChannel"] = field(default_factory=set)


@dataclass(frozen=True)
class _Outgoing:
    work: Work
    right: Access | None = None  # None for a send
    descriptor: bytes = b""
    offset: int = 0


class MockChannel(Channel):
    other: "MockChannel"

    def __init__(self, peer: str, health: Health, regions: Regions, depth: int) -> None:
        self.peer = peer
        self._health = health
        self._regions = regions
        self._depth = depth
        self._outgoing: deque[_Outgoing] = deque()
        self._receives: deque[Work] = deque()
        self._error: NetDevError | None = None
        self._closed = False
        health.channels.add(self)

    def post_send(self, work: Work) -> None:
        self._post_outgoing(_Outgoing(work))

    def post_write(self, work: Work, descriptor: bytes, offset: int) -> None:
        self._post_outgoing(_Outgoing(work, Access.REMOTE_WRITE, descriptor, offset))

    def post_read(self, work: Work, descriptor: bytes, offset: int) -> None:
        self._post_outgoing(_Outgoing(work, Access.REMOTE_READ, descriptor, offset))

    def post_recv(self, work: Work) -> None:
        with FABRIC:
            if self._admit(work, len(self._receives)):
                self._receives.append(work)
                self.other._advance()

    def close(self) -> None:
        with FABRIC:
            self._break(Closed(f"the connection to {self.peer} was closed"))
            self._closed = True
            self.resume()

    def resume(self) -> None:
        """Do what a black hole holds back: move the bytes, and tell each end that the other has closed."""
        if self._is_silent():
            return
        for end in (self, self.other):
            if end._closed:
                end.other._break(ConnectionBroken(f"{end.other.peer} closed the connection"))
                end._health.channels.discard(end)
        self._advance()
        self.other._advance()

    def _is_silent(self) -> bool:
        return self._health.silent or self.other._health.silent

    def break_both(self, error: NetDevError) -> None:
        self._break(error)
        self.other._break(error)

    def _post_outgoing(self, item: _Outgoing) -> None:
        descriptor = item.descriptor
        if item.right and not (descriptor.startswith(DESCRIPTOR_PREFIX) and len(descriptor) == DESCRIPTOR_BYTES):
            raise InvalidArgument("this is not the descriptor of a mock region")
        with FABRIC:
            if self._admit(item.work, len(self._outgoing)):
                self._outgoing.append(item)
                self._advance()

    def _admit(self, work: Work, in_flight: int) -> bool:
        if self._error:
            work.fail(self._error)
            return False
        if self._health.refused_posts > 0:
            self._health.refused_posts -= 1
            raise QueueFull(f"{work.label}: the queue is full (an injected fault)")
        if in_flight >= self._depth:
            raise QueueFull(f"{work.label}: {self._depth} requests are already in flight")
        return True

    def _advance(self) -> None:
        if self._is_silent():
            return
        while self._outgoing and (self._outgoing[0].right or self.other._receives):
            item = self._outgoing.popleft()
            if item.right:
                self._access(item)
            else:
                self._deliver(item.work, self.other._receives.popleft())

    def _deliver(self, send: Work, receive: Work) -> None:
        if send.size > receive.size:
            why = f"a message of {send.size} bytes does not fit the receive buffer of {receive.size}"
            receive.fail(MessageTooLong(f"{receive.label}: {why}"))
            send.fail(ConnectionBroken(f"{send.label}: {why}"))
            self.break_both(ConnectionBroken(f"the connection broke earlier: {why}"))
            return
        receive.buffer[: send.size] = send.buffer
        receive.finish(send.size)
        send.finish(send.size)

    def _access(self, item: _Outgoing) -> None:
        work, part = item.work, slice(item.offset, item.offset + item.work.size)
        if why := self._refusal(item):
            work.fail(AccessDenied(f"{work.label}: refused, as {why}"))
            self.break_both(ConnectionBroken(f"the connection broke earlier: an access was refused, as {why}"))
            return
        if item.right is Access.REMOTE_WRITE:
            self.other._regions[item.descriptor][0][part] = work.buffer
        else:
            work.buffer[:] = self.other._regions[item.descriptor][0][part]
        work.finish(work.size)

    def _refusal(self, item: _Outgoing) -> str | None:
        if item.descriptor not in self.other._regions:
            return "the token matches no open region"
        view, access = self.other._regions[item.descriptor]
        if item.right and item.right not in access:
            return f"the region lacks {item.right.name}"
        if item.offset + item.work.size > len(view):
            return f"{item.work.size} bytes at offset {item.offset} are out of the region's bounds"
        return None

    def _break(self, error: NetDevError) -> None:
        self._error = self._error or error
        while self._outgoing:
            self._outgoing.popleft().work.fail(error)
        while self._receives:
            self._receives.popleft().fail(error)
