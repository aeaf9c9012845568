"""The peer's GPU regions, as this process has mapped them through the driver's IPC."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from netdev import DeviceError, ProtocolError
from netdev.backend import Block, Gpu
from netdev_shm.gpu import MAPPING, SEGMENT, GpuPayload
from netdev_shm.ring import Ring
from netdev_shm.workers import Workers


class Mapped(NamedTuple):
    opened: list[int]
    starts: Any  # of the region's segments
    ends: Any
    shifts: Any  # what turns an offset in each into an address here

    def block(self, block: Block, *, writes: bool) -> Any:
        """Do ``blocks`` for one, without numpy's arithmetic if the region is in one piece."""
        local, offset, size = block
        if len(self.starts) != 1:
            return self.blocks(np.array([offset]), np.array([[local, size]]), writes=writes)
        if not self.starts.item() <= offset <= self.ends.item() - size:
            return None
        address = offset + self.shifts.item()
        return np.array([[local, address, size] if writes else [address, local, size]])

    def blocks(self, offsets: Any, spans: Any, *, writes: bool) -> Any:
        """Return the table of a copy between local spans and offsets in the region, or None if one is outside it."""
        _, starts, ends, shifts = self
        within = starts.searchsorted(offsets, "right") - 1 if len(starts) > 1 else 0
        if offsets.min() < starts[0] or (offsets > ends[within] - spans[:, 1]).any():
            return None
        table = np.empty((len(spans), 3), np.int64)
        table[:, int(writes)], table[:, int(not writes)] = offsets + shifts[within], spans[:, 0]
        table[:, 2] = spans[:, 1]
        return table


class Mappings:
    """Each region is mapped once for each GPU. Unmapping waits for the program's kernels, so ``cleaner`` does it."""

    def __init__(self, cleaner: Workers) -> None:
        self._cleaner = cleaner
        self._opened: dict[int, dict[Gpu, Mapped]] = {}

    def __len__(self) -> int:
        return len(self._opened)

    def get(self, number: int, gpu: Gpu, segments: Callable[[], bytes]) -> Mapped:
        """Raise Unsupported if the region cannot be mapped."""
        opened = self._opened.setdefault(number, {})
        if gpu not in opened:
            opened[gpu] = self._open(gpu, segments())
        return opened[gpu]

    def copy(self, ring: Ring, slot: int, target: GpuPayload) -> None:
        """Fill a whole payload from what ``describe`` has put in the ring. Raise Unsupported if it cannot be mapped."""
        spans, gpu = target.spans, target.exported.gpu
        data = ring.read_note(slot, 0, size := MAPPING.size + 8 * len(spans))
        (number, count), offsets = MAPPING.unpack_from(data), np.frombuffer(data, np.int64, offset=MAPPING.size)
        mapped = self.get(number, gpu, partial(ring.read_note, slot, size, count * SEGMENT.size))
        if (blocks := mapped.blocks(offsets, spans, writes=False)) is None:
            raise ProtocolError("the peer named GPU memory outside its region")
        with closing(gpu.stream()) as stream:
            stream.copy_blocks(target.exported.address, 0, blocks)

    def forget(self, number: int) -> None:
        for gpu, mapped in self._opened.pop(number, {}).items():
            self._cleaner.submit(partial(_close, gpu, mapped.opened))

    def close(self) -> None:
        for number in list(self._opened):
            self.forget(number)

    def _open(self, gpu: Gpu, segments: bytes) -> Mapped:
        addresses: dict[bytes, int] = {}
        rows = []
        try:
            for handle, within, start, end in SEGMENT.iter_unpack(segments):
                if handle not in addresses:
                    addresses[handle] = gpu.open(handle)
                rows.append((start, end, addresses[handle] + within - start))
            return Mapped(list(addresses.values()), *np.array(rows, np.int64).T.copy())
        except BaseException:
            if addresses:
                self._cleaner.submit(partial(_close, gpu, addresses.values()))
            raise


def _close(gpu: Gpu, addresses: Iterable[int]) -> None:
    for address in addresses:
        with suppress(DeviceError):  # nothing can be done about it, and the driver frees it at exit
            gpu.close(address)
