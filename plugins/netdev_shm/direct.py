"""Accesses between two GPU regions that the initiator copies alone, which spares waking the target.

When a target serves an access to a region, it also *grants* the region: it leaves the descriptor, the rights and the
IPC handles in a note of the ring. The initiator checks its later accesses against that, and copies them itself.

A grant holds for one *epoch*, which stands in a guard (see ``GpuStream.copy_guarded``) that both processes share. The
initiator's GPU reads the epoch as a copy starts, and marks the guard as busy until the copy has ended. So either end
stops every copy by clearing the epoch and waiting for that mark, which takes no step of the other process. An access
that has no valid grant, or that its grant does not allow, goes to the target like any other.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from struct import Struct
from typing import NamedTuple
from weakref import finalize

from netdev import Access, DeviceError, Unsupported
from netdev.backend import Gpu, GpuEvent, GpuStream, address_of, deferred_signals
from netdev.gpu.contract import GUARD, GuardState
from netdev_shm.chunks import DirectAccess
from netdev_shm.gpu import MAPPING, SEGMENT, Exported
from netdev_shm.mappings import Mappings
from netdev_shm.ring import Ring
from netdev_shm.wire import SLOTS
from netdev_shm.workers import Workers
from netdev_socket.rma_initiator import Outcome
from netdev_socket.wire import DESCRIPTOR

log = logging.getLogger("netdev.shm")
# A note is this, the region's MAPPING and each SEGMENT. It holds only until the initiator sends another message, as an
# access must not overtake that.
_GRANT = Struct(f"<QQ{DESCRIPTOR.size}s??")  # the epoch, the messages received, the descriptor, may read, may write
_STUCK_S = 30
_ORPHANED_S = 1  # how long a copy is awaited once its process has gone, since the driver may let it run to its end
_SPIN_S, _PAUSE_S = 0.002, 0.000_05


class _Grant(NamedTuple):
    messages: int
    may_read: bool
    may_write: bool
    number: int
    segments: bytes


def _revoke(ring: Ring, end: int, peer_is_there: Callable[[], bool]) -> None:
    ring.write_guard(end, bytes(8))
    start = seen = time.monotonic()
    while GUARD.unpack(ring.read_guard(end, GUARD.size))[1] == GuardState.BUSY:
        now = time.monotonic()
        if peer_is_there():
            seen = now
        if now > seen + _ORPHANED_S:
            return
        if now > start + _STUCK_S:
            log.warning("a copy between GPUs has not ended after %d s, and may still land", _STUCK_S)
            return
        time.sleep(_PAUSE_S)


class Grants:
    """The target's side. Its methods are called with the copier's lock held."""

    def __init__(self, ring: Ring, end: int, peer_is_there: Callable[[], bool]) -> None:
        self._ring, self._end, self._peer_is_there = ring, end, peer_is_there
        self._epoch = 0
        self._latest: bytes | None = None  # the start of the note, unless nothing is granted

    def grant(self, exported: Exported, messages: int) -> None:
        if (region := exported.region) is None:
            return
        descriptor, access = region
        if self._latest is None:
            self._epoch += 1
        rights = Access.REMOTE_READ in access, Access.REMOTE_WRITE in access
        if (grant := _GRANT.pack(self._epoch, messages, descriptor, *rights)) != self._latest:
            self._latest = grant
            self._ring.write_note(SLOTS + self._end, grant + exported.mapping + exported.segments)
            self._ring.write_guard(self._end, self._epoch.to_bytes(8, "little"))
            self._latest = grant  # a signal handler may have revoked it before the epoch was written
            if exported.region is None:
                self.revoke()

    def revoke(self) -> None:
        """Once this has returned, the peer's GPU touches no memory here."""
        if self._latest is not None:
            _revoke(self._ring, self._end, self._peer_is_there)
            self._latest = None


class _PinnedGuard:
    """A guard, and the streams whose copies use it. It is released when the last reference to it has gone."""

    def __init__(self, page: memoryview, gpu: Gpu, cleaner: Workers) -> None:
        self.page, self.address = page, address_of(page)
        self.streams: dict[Gpu, GpuStream] = {}
        gpu.pin(self.address, len(page))
        finalize(self, cleaner.submit, partial(_release, page, gpu, self.streams)).atexit = False


def _release(page: memoryview, gpu: Gpu, streams: dict[Gpu, GpuStream]) -> None:
    with suppress(DeviceError):  # nothing can be done about it
        try:
            for stream in streams.values():
                stream.close()
        finally:
            gpu.unpin(address_of(page))


class Direct:
    """The initiator's side, which copies one access at a time. ``start`` needs the copier's lock."""

    def __init__(self, ring: Ring, end: int, mappings: Mappings, cleaner: Workers) -> None:
        self.copying: GpuEvent | None = None
        self._ring, self._end, self._mappings, self._cleaner = ring, end, mappings, cleaner
        self._grants: dict[bytes, _Grant] = {}  # by descriptor
        self._epoch = 0  # of all of those
        self._guard: _PinnedGuard | None = None  # from the first copy
        self._spin_until = 0.0
        self._possible = True

    def start(self, access: DirectAccess, messages: int) -> bool:
        """Begin the copy, unless the access must go to the target. That must have answered all earlier ones."""
        gpu, where, writes = access.local.gpu, access.blocks, access.writes
        grant = self._possible and self._grant_for(access.descriptor, messages)
        if not grant or not (grant.may_write if writes else grant.may_read):
            return False
        try:
            mapped = self._mappings.get(grant.number, gpu, lambda: grant.segments)
            if isinstance(where, tuple):
                blocks = mapped.block(where, writes=writes)
            else:
                blocks = mapped.blocks(where.array[:, 1], where.array[:, ::2], writes=writes)
            if blocks is None:
                return False
            guard = self._guard  # this reference keeps it pinned, should a signal handler close the connection
            if guard is None or gpu not in guard.streams:
                guard = self._prepare(gpu)
            stream, local = guard.streams[gpu], access.local.address + access.start
            stream.copy_guarded(0 if writes else local, local if writes else 0, blocks, guard.address, self._epoch)
        except Unsupported as error:
            if self._read_guard()[0] == self._epoch:  # otherwise the region has just closed
                self._possible = False
                log.info("the peer copies every access to its GPU regions, which adds delay, because %s", str(error))
            return False
        self.copying, self._spin_until = stream.record(), time.monotonic() + _SPIN_S
        return True

    def poll(self) -> Outcome:
        if (copying := self.copying) and not copying.done():
            if time.monotonic() > self._spin_until:
                time.sleep(_PAUSE_S)
            return Outcome.UNDER_WAY
        self.copying = None
        return Outcome.DONE if self._read_guard()[1] == GuardState.COPIED else Outcome.FOR_THE_TARGET

    def close(self) -> None:
        """Let no copy touch memory again. This waits for none that is queued behind the program's kernels."""
        if self._guard:
            _revoke(self._ring, self._end, lambda: True)
        self._guard, self.copying, self._possible = None, None, False

    def _read_guard(self) -> tuple[int, int]:
        guard = self._guard
        return GUARD.unpack_from(guard.page if guard else self._ring.read_guard(self._end, GUARD.size))

    def _grant_for(self, descriptor: bytes, messages: int) -> _Grant | None:
        if (epoch := self._read_guard()[0]) != self._epoch:
            self._grants, self._epoch = {}, epoch
        grant = self._grants.get(descriptor)
        if epoch and (grant is None or grant.messages != messages):
            self._read_grant()
            grant = self._grants.get(descriptor)
        return grant if grant and grant.messages == messages else None

    def _read_grant(self) -> None:
        """The target writes its note only while it serves an access, so that cannot change now."""
        read = partial(self._ring.read_note, SLOTS + self._end)
        head = read(0, _GRANT.size + MAPPING.size)
        epoch, messages, descriptor, may_read, may_write = _GRANT.unpack_from(head)
        number, count = MAPPING.unpack_from(head, _GRANT.size)
        if epoch == self._epoch:
            segments = read(len(head), count * SEGMENT.size)
            self._grants[descriptor] = _Grant(messages, may_read, may_write, number, segments)

    def _prepare(self, gpu: Gpu) -> _PinnedGuard:
        try:
            gpu.prepare()
            with deferred_signals():
                if not self._possible:
                    raise Unsupported("a signal handler has closed the connection")
                guard = self._guard = self._guard or _PinnedGuard(self._ring.map_guard(self._end), gpu, self._cleaner)
                guard.streams[gpu] = gpu.stream()
        except (DeviceError, OSError) as error:
            raise Unsupported(str(error)) from error
        return guard


class GpuPeer:
    """What a connection keeps once it has moved bytes between two GPU regions."""

    def __init__(self, ring: Ring, connector: bool, cleaner: Workers, peer_is_there: Callable[[], bool]) -> None:
        self.mappings = Mappings(cleaner)
        self.grants = Grants(ring, int(connector), peer_is_there)
        self.direct = Direct(ring, int(not connector), self.mappings, cleaner)

    def close(self) -> None:
        self.grants.revoke()
        self.direct.close()
        self.mappings.close()
