"""GPU memory as a payload: mapped from the other process where the driver allows, and otherwise staged in chunks.

This module loads numpy, so it is imported by the first region on a GPU.
"""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from struct import Struct
from typing import Any, NamedTuple
from weakref import WeakSet, finalize

import numpy as np

from netdev import Access, DeviceError, ProtocolError
from netdev.backend import Gpu, Memory, gpu_at
from netdev.staging.ranges import GpuRange
from netdev_shm import copies
from netdev_shm.copies import Iovec
from netdev_shm.ring import Ring
from netdev_shm.wire import GPU_PREFIX
from netdev_socket import scatter
from netdev_socket.rma_target import Regions, SocketRegistration

# What a source puts in the ring for a mapped payload is _MAPPING, the offset of each span, and each _SEGMENT.
_MAPPING = Struct("<QQ")  # the region's number, and how many segments it has
_SEGMENT = Struct("<64sqqq")  # its allocation's handle, its offset in that, and its start and end in the region
_NUMBERS = itertools.count()


class Exported:
    """A region's memory. It lives until the region has closed and its requests have ended."""

    def __init__(self, memory: Memory) -> None:
        self.gpu, self.address, self.size = gpu_at(memory.address, memory.gpu), memory.address, memory.size
        parts = memory.segments
        bounds = zip(parts.starts.tolist(), parts.ends.tolist(), strict=True) if parts else [(0, memory.size)]
        exports = [(self.gpu.export(memory.address + start), start, end) for start, end in bounds]
        self.number = next(_NUMBERS)
        self.mapping = _MAPPING.pack(self.number, len(exports))
        self.segments = b"".join(
            _SEGMENT.pack(each.handle, memory.address + start - each.base, start, end) for each, start, end in exports
        )
        self.mapped_by: WeakSet[Any] = WeakSet()  # the Copier of each peer that may have mapped it
        self._memory = memory
        finalize(self, _forget, self.mapped_by, self.number).atexit = False

    def spans(self, spans: Any, offset: int = 0) -> "GpuPayload":
        """The spans are inside the region once ``offset`` is added to their own."""
        spans = scatter.shifted(spans, offset, np.int64) if offset else spans.view(np.int64)
        sizes = spans[:, 1]
        return GpuPayload(self, spans if sizes.all() else spans[sizes > 0], range(sizes.sum()))

    def span(self, offset: int, size: int) -> "GpuPayload":
        """One span does without numpy's arithmetic throughout, which takes as long as a GPU needs for 200 MB."""
        return GpuPayload(self, np.array([[offset, size]], np.int64), range(size))


def _forget(mapped_by: WeakSet[Any], number: int) -> None:
    for copier in list(mapped_by):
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


class _Mapped(NamedTuple):
    opened: list[int]
    starts: Any  # of the region's segments
    ends: Any
    shifts: Any  # what turns an offset in each into an address here

    def blocks(self, sources: Any, spans: Any) -> Any:
        """Return the table that fills the spans from these offsets in the region."""
        starts, ends, shifts = self.starts, self.ends, self.shifts
        if len(spans) == len(starts) == 1:
            source, (offset, size) = sources.item(), spans[0].tolist()
            if starts.item() <= source <= ends.item() - size:
                return np.array([[source + shifts.item(), offset, size]])
        within = starts.searchsorted(sources, "right") - 1 if len(starts) > 1 else 0
        if sources.min() < starts[0] or (sources > ends[within] - spans[:, 1]).any():
            raise ProtocolError("the peer named GPU memory outside its region")
        table = np.empty((len(spans), 3), np.int64)
        table[:, 0], table[:, 1], table[:, 2] = sources + shifts[within], spans[:, 0], spans[:, 1]
        return table


class Mappings:
    """The peer's regions that this process has mapped, each for one GPU."""

    def __init__(self) -> None:
        self._opened: dict[int, dict[Gpu, _Mapped]] = {}

    def copy(self, ring: Ring, slot: int, target: GpuPayload) -> None:
        """Fill a whole payload from what ``describe`` has put in the ring. Raise Unsupported if it cannot be mapped."""
        spans, gpu = target.spans, target.exported.gpu
        data = ring.read_note(slot, 0, size := _MAPPING.size + 8 * len(spans))
        (number, count), sources = _MAPPING.unpack_from(data), np.frombuffer(data, np.int64, offset=_MAPPING.size)
        opened = self._opened.setdefault(number, {})
        if gpu not in opened:
            opened[gpu] = _open(gpu, ring.read_note(slot, size, count * _SEGMENT.size))
        with closing(gpu.stream()) as stream:
            stream.copy_blocks(target.exported.address, 0, opened[gpu].blocks(sources, spans))

    def forget(self, number: int) -> None:
        for gpu, mapped in self._opened.pop(number, {}).items():
            _close(gpu, mapped.opened)

    def close(self) -> None:
        for number in list(self._opened):
            self.forget(number)


def _open(gpu: Gpu, segments: bytes) -> _Mapped:
    addresses: dict[bytes, int] = {}
    rows = []
    try:
        for handle, within, start, end in _SEGMENT.iter_unpack(segments):
            if handle not in addresses:
                addresses[handle] = gpu.open(handle)
            rows.append((start, end, addresses[handle] + within - start))
        return _Mapped(list(addresses.values()), *np.array(rows, np.int64).T.copy())
    except BaseException:
        _close(gpu, addresses.values())
        raise


def _close(gpu: Gpu, addresses: Iterable[int]) -> None:
    for address in addresses:
        with suppress(DeviceError):  # nothing can be done about it, and the driver frees it at exit
            gpu.close(address)
