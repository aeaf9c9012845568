"""The target of accesses to staged regions, which checks each piece and copies it with no call by the program."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from netdev._util.blocks import Table
from netdev._util.text import describe
from netdev.backend import (
    CHECKPOINT_S,
    CompletionQueue,
    Gpu,
    Memory,
    Refusal,
    Registration,
    WarningLimit,
    access_refusal,
)
from netdev.backend.device_state import DeviceState
from netdev.backend.guard import release_all
from netdev.backend.memory import locate
from netdev.model.enums import Access
from netdev.model.errors import Closed, ConnectionBroken, DeadlineExceeded, ProtocolError
from netdev.staging import wire
from netdev.staging.lane import Lane
from netdev.staging.pieces import MAX_SPANS, end_of, size_of
from netdev.staging.pool import CHUNK_BYTES, pageable
from netdev.staging.ranges import GpuRange

log = logging.getLogger(__name__)
_MAX_LANES = 4096
_STUCK_S = 30


class Copies:
    """The copies to or from a GPU that are under way. None of them waits for the network."""

    def __init__(self) -> None:
        self._locks: set[threading.Lock] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        with (lock := threading.Lock()):
            try:
                self._locks.add(lock)
                yield
            finally:
                self._locks.discard(lock)

    def wait(self) -> None:
        """Wait for those that have begun."""
        for lock in self._locks.copy():
            if lock.acquire(timeout=_STUCK_S):
                lock.release()
            else:
                log.warning("a copy to or from a GPU has not ended after %d s, and may still land", _STUCK_S)


class StagedRegion(Registration):
    """GPU memory that peers reach through lanes. The backend knows only the ticket, which it registers for each."""

    def __init__(self, target: "Target", gpu: Gpu, memory: Memory, access: Access) -> None:
        self.range, self.size, self.access = GpuRange(gpu, memory.address), memory.size, access
        self.segments = memory.segments
        self._target = target
        self._key = secrets.token_bytes(wire.SECRET_BYTES)
        self._ticket = target.state.register(target.ticket, Access.REMOTE_READ)
        self.token_id = self._ticket.token_id
        self.descriptor = wire.Descriptor(self._key, target.address, self._ticket.descriptor).pack()
        target.regions[self._key] = self

    def close(self) -> None:
        target = self._target
        del target.regions[self._key]
        target.copies.wait()
        target.state.unregister(self._ticket, target.ticket)


class Target:
    """A device's listener for lanes, with a thread for each lane."""

    def __init__(self, state: DeviceState, queue: CompletionQueue, receives: Copies) -> None:
        self.state = state
        self.regions: dict[bytes, StagedRegion] = {}
        self.copies = Copies()
        self._ticket = bytearray(secrets.token_bytes(wire.SECRET_BYTES))
        self.ticket = locate(self._ticket)
        self._name = state.device.name
        self._queue = queue
        self._receives = receives
        self._warnings = WarningLimit()
        self._lanes: dict[threading.Thread, Lane] = {}
        self._closed = False
        self._acceptor = state.device.listen(queue)
        self.address = self._acceptor.address
        self._thread = threading.Thread(target=self._accept, name=f"netdev-gpu-accept-{self._name}", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._acceptor.close()
            raise

    def fence(self) -> None:
        """Let no access go on until its peer has shown that it still has a connection."""
        self._ticket[:] = secrets.token_bytes(wire.SECRET_BYTES)
        self.copies.wait()

    def close(self) -> None:
        self._closed = True
        release_all(self._name, [self._acceptor.close, self._close_lanes])

    def _close_lanes(self) -> None:
        self._thread.join(_STUCK_S)
        release_all(self._name, [lane.close for lane in self._lanes.values()])
        for thread in self._lanes:
            thread.join(_STUCK_S)

    def _accept(self) -> None:
        while not self._closed:
            try:
                self._start(Lane(self._acceptor.accept(10 * CHECKPOINT_S), self._queue))
            except (Closed, DeadlineExceeded):
                pass
            except Exception as error:
                self._warn("cannot accept a peer's access to GPU memory: %s", describe(error))
                time.sleep(CHECKPOINT_S)

    def _start(self, lane: Lane) -> None:
        self._lanes = {thread: each for thread, each in self._lanes.items() if thread.is_alive()}
        thread = threading.Thread(target=self._serve, args=[lane], name=f"netdev-gpu-serve-{self._name}", daemon=True)
        try:
            if len(self._lanes) >= _MAX_LANES:
                raise ProtocolError(f"peers already have {_MAX_LANES} connections for that")
            thread.start()
        except BaseException:
            lane.close()
            raise
        self._lanes[thread] = lane

    def _serve(self, lane: Lane) -> None:
        inbox = pageable(wire.REQUEST.size + MAX_SPANS * wire.SPAN_BYTES)
        try:
            while True:
                self._serve_piece(lane, inbox[: lane.recv(inbox)])
        except Exception as error:
            if isinstance(error, ProtocolError) or not isinstance(error, Closed | ConnectionBroken):
                self._warn("an access to GPU memory by %s failed: %s", lane.peer, describe(error))
        finally:
            with suppress(Exception):  # no call of the program could raise it
                lane.close()

    def _serve_piece(self, lane: Lane, request: memoryview) -> None:
        writes, key, ticket, end, spans = _parse(request)
        region = self.regions.get(key)
        needed = Access.REMOTE_WRITE if writes else Access.REMOTE_READ
        refusal = access_refusal(region.access, region.size, needed, end) if region else Refusal.TOKEN
        if region and region.segments and not (refusal or region.segments.contain(spans)):
            refusal = Refusal.BOUNDS
        payload = None
        if writes:
            payload = lane.fill(region.range.buffer_for(spans) if region else pageable(size_of(spans)))
        self.state.poll_sources()  # an earlier message must land first
        self._receives.wait()
        while region and not refusal:
            with self.copies.running():  # before the checks, so that either they see a close or it waits for this
                if key not in self.regions:
                    refusal = Refusal.TOKEN
                    break
                if secrets.compare_digest(ticket, self._ticket):
                    if payload is None:
                        payload = region.range.gather(spans)
                    else:
                        region.range.scatter(payload, spans)
                    break
            lane.send(bytes([wire.STALE]))
            ticket = bytes(lane.fill(pageable(wire.SECRET_BYTES)))
        if refusal:
            self._warn("refused an access to GPU memory by %s because %s", lane.peer, refusal)
        lane.send(bytes([refusal or wire.DONE]))
        if payload is not None and not writes:
            lane.send(payload)

    def _warn(self, message: str, *arguments: object) -> None:
        log.log(self._warnings.level(), f"%s: {message}", self._name, *arguments)


def _parse(request: memoryview) -> tuple[bool, bytes, bytes, int, Table]:
    if len(request) >= wire.REQUEST.size and not (len(request) - wire.REQUEST.size) % wire.SPAN_BYTES:
        writes, key, ticket, end = wire.REQUEST.unpack_from(request)
        spans = np.frombuffer(request[wire.REQUEST.size :], "<i8").reshape(-1, 2)
        sizes = spans[:, 1]
        if spans.min(initial=0) >= 0 and max(sizes.max(initial=0), sizes.sum()) <= CHUNK_BYTES:
            return writes, key, ticket, max(end, end_of(spans)), spans
    raise ProtocolError("its request is malformed")
