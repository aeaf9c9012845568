"""GPU memory as a payload: mapped from the other process where the driver allows, and otherwise staged in chunks.

This module loads numpy, so it is imported by the first region on a GPU.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from struct import Struct
from typing import Any
from weakref import finalize, ref

import numpy as np

from netdev import Access, ProtocolError
from netdev.backend import Memory, gpu_at
from netdev.staging.ranges import GpuRange
from netdev_shm import copies
from netdev_shm.copies import Iovec
from netdev_shm.ring import Ring
from netdev_shm.wire import GPU_PREFIX
from netdev_socket import scatter
from netdev_socket.rma_target import Regions, SocketRegistration

# What a source puts in the ring for a mapped payload is MAPPING, the offset of each span, and each SEGMENT.
MAPPING = Struct("<QQ")  # the region's number, and how many segments it has
SEGMENT = Struct("<64sqqq")  # its allocation's handle, its offset in that, and its start and end in the region
_NUMBERS = itertools.count()


class Exported:
    """A region's memory. It lives until the region has closed and its requests have ended."""

    def __init__(self, memory: Memory) -> None:
        self.gpu, self.address, self.size = gpu_at(memory.address, memory.gpu), memory.address, memory.size
        parts = memory.segments
        bounds = zip(parts.starts.tolist(), parts.ends.tolist(), strict=True) if parts else [(0, memory.size)]
        exports = [(self.gpu.export(memory.address + start), start, end) for start, end in bounds]
        self.number = next(_NUMBERS)
        self.mapping = MAPPING.pack(self.number, len(exports))
        self.segments = b"".join(
            SEGMENT.pack(each.handle, memory.address + start - each.base, start, end) for each, start, end in exports
        )
        # The Copier of each peer that may have mapped it. Unlike a WeakSet, this can be copied while it grows.
        self.mapped_by: set[ref[Any]] = set()
        self.region: tuple[bytes, Access] | None = None  # its descriptor and rights, while it is open
        self._memory = memory
        finalize(self, _forget, self.mapped_by, self.number).atexit = False

    def add_peer(self, copier: object) -> None:
        self.mapped_by.add(ref(copier, self.mapped_by.discard))

    def spans(self, spans: Any, offset: int = 0) -> "GpuPayload":
        """The spans are inside the region once ``offset`` is added to their own."""
        spans = scatter.shifted(spans, offset, np.int64) if offset else spans.view(np.int64)
        sizes = spans[:, 1]
        return GpuPayload(self, spans if sizes.all() else spans[sizes > 0], range(sizes.sum()))

    def span(self, offset: int, size: int) -> "GpuPayload":
        """Do ``spans`` for one, without numpy's arithmetic, which would delay the start of the copy."""
        return GpuPayload(self, np.array([[offset, size]], np.int64), range(size))


def _copiers(mapped_by: "set[ref[Any]]") -> list[Any]:
    return [copier for reference in mapped_by.copy() if (copier := reference())]


def _forget(mapped_by: "set[ref[Any]]", number: int) -> None:
    for copier in _copiers(mapped_by):
        copier.forget_soon(number)


@dataclass(slots=True)
class GpuPayload:
    """Spans of a region, one after another. Like a memoryview, it has a length and can be sliced."""

    exported: Exported
    spans: Any  # N x 2: an offset and a size, none of them empty
    window: range  # the part of the spans' bytes that this slice is
    _scatter: list[scatter.Scatter] = field(default_factory=list)  # made by the first slice that is staged

    def __len__(self) -> int:
        return len(self.window)

    def __getitem__(self, part: slice) -> "GpuPayload":
        return GpuPayload(self.exported, self.spans, self.window[part], self._scatter)

    def first_chunk(self) -> Iovec:
        """Describe as much of the start as one copy takes. Only ``from_host`` and ``to_host`` can use the result."""
        if not self._scatter:
            self._scatter.append(scatter.Scatter.at(0, self.spans, memoryview(b"")))
        spans = self._scatter[0][self.window.start : self.window.stop].iovec().astype(np.int64)
        return Iovec(0, len(spans), int(spans[:, 1].sum()), (self.exported, spans))

    def to_host(self, copy: Callable[[Iovec], None]) -> Callable[[Iovec], None]:
        return lambda chunk: _gather(copy, *chunk.owners)

    def from_host(self, copy: Callable[[Iovec], None]) -> Callable[[Iovec], None]:
        return lambda chunk: _scatter(copy, *chunk.owners)

    def describe(self, ring: Ring, slot: int) -> None:
        """Put in the ring what the peer needs to copy the whole payload itself."""
        data = b"".join((self.exported.mapping, self.spans[:, 0].tobytes(), self.exported.segments))
        ring.write_note(slot, data)


def _gather(copy: Callable[[Iovec], None], exported: Exported, spans: Any) -> None:
    copy(copies.iovec_of(GpuRange(exported.gpu, exported.address).gather(spans)))


def _scatter(copy: Callable[[Iovec], None], exported: Exported, spans: Any) -> None:
    memory = GpuRange(exported.gpu, exported.address)
    copy(copies.iovec_of(buffer := memory.buffer_for(spans)))
    memory.scatter(buffer, spans)


class GpuRegistration(SocketRegistration):
    one_sided_only = True

    def __init__(self, regions: Regions, memory: Memory, access: Access, token_id: int) -> None:
        self.exported = Exported(memory)
        whole: Any = self.exported.span(0, memory.size)
        super().__init__(regions, whole, memory.segments, access, token_id, GPU_PREFIX)
        self.exported.region = self.descriptor, access

    def close(self) -> None:
        self.exported.region = None  # first, so that a peer that is not in the list below gets no grant
        for copier in _copiers(self.exported.mapped_by):
            copier.revoke()
        super().close()

    def payloads(self, view: Any, offset: int, size: int, table: bytearray | None, striped: bool) -> Any:
        if not (table or self._segments) and offset + size <= len(view):
            payload = view.exported.span(offset, size)
        elif (spans := self._ranges(len(view), offset, size, table)) is not None:
            payload = view.exported.spans(spans)
        else:
            return None
        if payload and not striped:
            raise ProtocolError("the peer sent an access to GPU memory through the socket")
        return [payload]
