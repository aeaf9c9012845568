"""The host memory that GPU bytes pass through: a bounded pool of pinned buffers, and pageable memory beyond it."""

import itertools
import logging
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import KeyedRef

import numpy as np

from netdev.backend import Gpu, address_of
from netdev.model.errors import DeviceError

log = logging.getLogger(__name__)

CHUNK_BYTES = 16 << 20  # each piece of an access holds the GIL for about 0.5 ms, which limits smaller ones
MAX_CHUNKS = 32
LARGE_BYTES, MAX_LARGE = 1 << 30, 2  # for whole messages and collectives; pinned only as far as they have been used
_pools: dict[str, "Pool"] = {}
_buffers: list["_Buffer"] = []  # kept for good: unpinning would wait for the program's kernels
os.register_at_fork(after_in_child=_pools.clear)


def pool_of(gpu: Gpu) -> "Pool":
    return _pools.get(gpu.kind) or _pools.setdefault(gpu.kind, Pool(gpu))


def pageable(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


@dataclass(eq=False)
class _Buffer:
    view: memoryview
    pinned_bytes: int = 0  # from its start, in whole chunks
    lent_as: Any = None  # a weak reference to the array, which must live for its callback to run


@dataclass
class _Buffers:
    """The buffers of one size, which are made on demand."""

    size: int
    most: int
    made: Iterator[int] = field(default_factory=itertools.count)
    free: list[Any] = field(default_factory=list)  # the references whose array has gone

    def take(self) -> _Buffer | None:
        with suppress(IndexError):
            buffer: _Buffer = self.free.pop().key
            return buffer
        if next(self.made) >= self.most:
            return None
        # A shared mapping: after a fork, a write could move a private page away from where the GPU copies.
        _buffers.append(buffer := _Buffer(memoryview(mmap.mmap(-1, self.size, mmap.MAP_SHARED))))
        return buffer


class Pool:
    """The pinned memory of a process. Nobody waits for it, so a peer that holds some cannot stall another."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._chunks, self._large = _Buffers(CHUNK_BYTES, MAX_CHUNKS), _Buffers(LARGE_BYTES, MAX_LARGE)
        self._may_pin = True

    def take(self, size: int) -> memoryview:
        """Return memory, which is pinned if it fits a free buffer. It comes back when its last view has gone."""
        buffers = self._chunks if size <= CHUNK_BYTES else self._large
        if size > buffers.size or (buffer := buffers.take()) is None:
            return pageable(size)
        array = np.frombuffer(buffer.view, np.uint8, size)
        buffer.lent_as = KeyedRef(array, buffers.free.append, buffer)
        self._pin(buffer, size)
        return array.data

    def _pin(self, buffer: _Buffer, size: int) -> None:
        try:
            while self._may_pin and buffer.pinned_bytes < size:
                self._gpu.pin(address_of(buffer.view) + buffer.pinned_bytes, CHUNK_BYTES)
                buffer.pinned_bytes += CHUNK_BYTES
        except DeviceError as error:
            self._may_pin = False
            log.warning("cannot pin more host memory, so transfers of GPU memory may be slower: %s", error)
