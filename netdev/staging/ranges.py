"""Gathers spans of host or GPU memory into one host buffer, and scatters them back. A copy has ended on return."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import numpy as np

from netdev._util.blocks import Table, no_larger_than, overlap
from netdev.backend import Gpu, GpuStream, address_of
from netdev.staging.pieces import packed, size_of
from netdev.staging.pool import CHUNK_BYTES, pageable, pool_of
from netdev.staging.scratch import scratch

_SMALL_BYTES = 64 << 10  # the driver copies this much from pageable memory as quickly


class Range(ABC):
    """The memory of one request or region. The caller keeps it valid, and has checked that the spans are inside."""

    @abstractmethod
    def buffer_for(self, spans: Table) -> memoryview:
        """Return a buffer to fill, and then to pass to ``scatter``."""

    @abstractmethod
    def gather(self, spans: Table) -> memoryview: ...

    @abstractmethod
    def scatter(self, buffer: memoryview, spans: Table) -> None: ...


class GpuRange(Range):
    def __init__(self, gpu: Gpu, address: int) -> None:
        self._gpu, self._address = gpu, address

    def buffer_for(self, spans: Table) -> memoryview:
        size = size_of(spans)
        return pageable(size) if size <= _SMALL_BYTES else pool_of(self._gpu).take(size)

    def gather(self, spans: Table) -> memoryview:
        buffer = self.buffer_for(spans)
        host, table = address_of(buffer), packed(spans, as_source=False)
        with self._scratch(len(table) > 1) as chunk, closing(self._gpu.stream()) as stream:
            if chunk is None:
                _copy_each(stream, host, self._address, table)
            else:
                stream.copy_blocks(chunk, self._address, table)
                stream.copy(host, chunk, len(buffer))
        return buffer

    def scatter(self, buffer: memoryview, spans: Table) -> None:
        host, table = address_of(buffer), packed(spans)
        with self._scratch(len(table) > 1 and not overlap(spans)) as chunk, closing(self._gpu.stream()) as stream:
            if chunk is None:
                _copy_each(stream, self._address, host, table)
            else:
                stream.copy(chunk, host, len(buffer))
                stream.copy_blocks(self._address, chunk, table)

    def _scratch(self, for_kernel: bool) -> AbstractContextManager[int | None]:
        return scratch(self._gpu) if for_kernel else nullcontext()


class HostRange(Range):
    """One span is used in place."""

    def __init__(self, view: memoryview) -> None:
        self._view = view

    def buffer_for(self, spans: Table) -> memoryview:
        if len(spans) != 1:
            return pageable(size_of(spans))
        offset, size = spans[0].tolist()
        return self._view[offset : offset + size]

    def gather(self, spans: Table) -> memoryview:
        buffer = self.buffer_for(spans)
        if len(spans) > 1:
            _copy_by_size(buffer, self._view, packed(spans, as_source=False))
        return buffer

    def scatter(self, buffer: memoryview, spans: Table) -> None:
        if overlap(spans):
            for start, offset, size in packed(spans).tolist():
                self._view[offset : offset + size] = buffer[start : start + size]
        elif len(spans) > 1:
            _copy_by_size(self._view, buffer, packed(spans))


def _copy_each(stream: GpuStream, target: int, source: int, table: Table) -> None:
    for start, offset, size in no_larger_than(table, CHUNK_BYTES).tolist():  # no copy may cross two pinned chunks
        stream.copy(target + offset, source + start, size)


def _copy_by_size(target: memoryview, source: memoryview, table: Table) -> None:
    table = table[table[:, 2].argsort(kind="stable")]
    for rows in np.split(table, np.flatnonzero(np.diff(table[:, 2])) + 1):
        size = int(rows[0, 2])
        if max(len(target), len(source)) * size < 1 << 62:
            _windows(target, size)[rows[:, 1]] = _windows(source, size)[rows[:, 0]]
        else:  # too large for numpy, in a region of buffers that lie far apart
            for start, offset, _ in rows.tolist():
                target[offset : offset + size] = source[start : start + size]


def _windows(view: memoryview, size: int) -> Any:
    """Return an array whose element N is the ``size`` bytes at offset N."""
    return np.ndarray((len(view) - size + 1,), f"V{size}", view, strides=(1,))
