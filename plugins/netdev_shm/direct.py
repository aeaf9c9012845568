"""Accesses between two GPU regions that the initiator copies alone, which spares waking the target.

When a target serves an access to a region, it also *grants* the region: it leaves the descriptor, the rights and the
IPC handles in a note of the ring. The initiator checks its later accesses against that, and copies them itself.

A grant holds for one *epoch*, which stands in a guard (see ``GpuStream.copy_guarded``) that both processes share. The
initiator's GPU reads the epoch as a copy starts, and marks the guard as busy until the copy has ended. So the target
revokes every grant by clearing the epoch and waiting for that mark, which takes no step of the initiator's process. An
access that has no valid grant, or that its grant does not allow, goes to the target like any other.
"""

import logging
import time
from contextlib import suppress
from functools import partial
from struct import Struct
from typing import NamedTuple

from netdev import Access, DeviceError, Unsupported
from netdev.backend import Gpu, GpuEvent, GpuStream, address_of, deferred_signals
from netdev.gpu.contract import GUARD, GuardState
from netdev_shm.chunks import DirectAccess
from netdev_shm.gpu import MAPPING, SEGMENT, Exported
from netdev_shm.mappings import Mappings
from netdev_shm.ring import Ring
from netdev_shm.wire import SLOTS
from netdev_shm.workers import Workers
from netdev_socket.wire import DESCRIPTOR

log = logging.getLogger("netdev.shm")
# A note is this, the region's MAPPING and each SEGMENT. It holds only until the initiator sends another message, as an
# access must not overtake that.
_GRANT = Struct(f"<QQ{DESCRIPTOR.size}s??")  # the epoch, the messages received, the descriptor, may read, may write
_STUCK_S = 2.0  # far more than one guarded copy takes


class _Grant(NamedTuple):
    epoch: int
    messages: int
    rights: tuple[bool, bool]  # to read and to write
    number: int
    segments: bytes


def _revoke(ring: Ring, end: int) -> None:
    ring.write_guard(end, bytes(8))
    deadline = time.monotonic() + _STUCK_S
    while GUARD.unpack(ring.read_guard(end, GUARD.size))[1] == GuardState.BUSY:
        if time.monotonic() > deadline:
            log.warning("a copy between GPUs has not ended after %g s; its process has probably died", _STUCK_S)
            return
        time.sleep(0.0001)


class Grants:
    """The target's side. Its methods are called with the copier's lock held."""

    def __init__(self, ring: Ring, end: int) -> None:
        self._ring, self._end = ring, end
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
        if exported.region is None:  # a signal handler has closed it meanwhile
            self.revoke()

    def revoke(self) -> None:
        """Once this has returned, the peer's GPU touches no memory here."""
        if self._latest is not None:
            _revoke(self._ring, self._end)
            self._latest = None


class Direct:
    """The initiator's side, which copies one access at a time. ``start`` needs the copier's lock."""

    def __init__(self, ring: Ring, end: int, mappings: Mappings, cleaner: Workers) -> None:
        self.copying: GpuEvent | None = None
        self._ring, self._end, self._mappings, self._cleaner = ring, end, mappings, cleaner
        self._grants: dict[bytes, _Grant] = {}  # by descriptor
        self._epoch = 0  # of all of those
        self._streams: dict[Gpu, GpuStream] = {}
        self._guard: memoryview | None = None  # pinned by the first copy
        self._address = 0
        self._possible = True

    def start(self, access: DirectAccess, messages: int) -> bool:
        """Begin the copy, unless the access must go to the target. That must have answered all earlier ones."""
        grant = self._possible and self._grant_for(access.descriptor, messages)
        if not grant or not grant.rights[access.writes]:
            return False
        gpu, where, writes = access.local.gpu, access.blocks, access.writes
        try:
            mapped = self._mappings.get(grant.number, gpu, lambda: grant.segments)
            if isinstance(where, tuple):
                blocks = mapped.block(where, writes=writes)
            else:
                blocks = mapped.blocks(where.array[:, 1], where.array[:, ::2], writes=writes)
            if blocks is None:
                return False
            stream = (self._guard and self._streams.get(gpu)) or self._new_stream(gpu)
            local = access.local.address + access.start
            stream.copy_guarded(0 if writes else local, local if writes else 0, blocks, self._address, grant.epoch)
        except Unsupported as error:
            if self._state()[0] == grant.epoch:  # otherwise the region has just closed
                self._possible = False
                log.info("the peer copies every access to its GPU regions, which adds delay, because %s", error)
            return False
        self.copying = stream.record()
        return True

    def poll(self) -> bool | None:
        """Return None until the copy has ended, and then whether it was made. If not, its grant was revoked."""
        if self.copying and not self.copying.done():
            return None
        self.copying = None
        return self._state()[1] == GuardState.COPIED

    def stop(self) -> None:
        """Let no copy touch memory again. This waits for none that is queued behind the program's kernels."""
        if self._streams:
            _revoke(self._ring, self._end)
        self.copying, self._possible = None, False

    def close(self) -> None:
        if self._guard:
            self._cleaner.submit(partial(_release, self._guard, list(self._streams.values())))
        self._guard, self._streams = None, {}

    def _state(self) -> tuple[int, int]:
        return GUARD.unpack_from(self._guard or self._ring.read_guard(self._end, GUARD.size))

    def _grant_for(self, descriptor: bytes, messages: int) -> _Grant | None:
        if not (epoch := self._state()[0]):
            return None
        if (grant := self._grants.get(descriptor)) is None or grant[:2] != (epoch, messages):
            self._read_grant()
            grant = self._grants.get(descriptor)
        return grant if grant and grant[:2] == (epoch, messages) else None

    def _read_grant(self) -> None:
        """The target writes its note only while it serves an access, so that cannot change now."""
        read = partial(self._ring.read_note, SLOTS + self._end)
        head = read(0, _GRANT.size + MAPPING.size)
        epoch, messages, descriptor, may_read, may_write = _GRANT.unpack_from(head)
        number, count = MAPPING.unpack_from(head, _GRANT.size)
        if epoch != self._epoch:
            self._grants, self._epoch = {}, epoch
        segments = read(len(head), count * SEGMENT.size)
        self._grants[descriptor] = _Grant(epoch, messages, (may_read, may_write), number, segments)

    def _new_stream(self, gpu: Gpu) -> GpuStream:
        try:
            gpu.prepare()
            with deferred_signals():
                stream = self._streams[gpu] = gpu.stream()
                if self._guard is None:
                    guard = self._ring.map_guard(self._end)
                    gpu.pin(address_of(guard), len(guard))
                    self._guard, self._address = guard, address_of(guard)
        except (DeviceError, OSError) as error:
            raise Unsupported(str(error)) from error
        return stream


class GpuPeer:
    """What a connection keeps once it has moved bytes between two GPU regions."""

    def __init__(self, ring: Ring, connector: bool, cleaner: Workers) -> None:
        self.mappings = Mappings(cleaner)
        self.grants = Grants(ring, int(connector))
        self.direct = Direct(ring, int(not connector), self.mappings, cleaner)

    def close(self) -> None:
        for step in (self.grants.revoke, self.direct.stop, self.direct.close, self.mappings.close):
            step()


def _release(guard: memoryview, streams: list[GpuStream]) -> None:
    for stream in streams:
        with suppress(DeviceError):
            stream.close()
    with suppress(DeviceError):
        streams[0].gpu.unpin(address_of(guard))
