"""The file that the two ends of a connection share. It has no name, and pages that are not touched cost nothing."""

import ctypes
import errno
import fcntl
import mmap
import os
from functools import cached_property
from typing import Any

from netdev_shm import copies
from netdev_shm.copies import Iovec
from netdev_shm.wire import NOTE_BYTES, SLOT_BYTES, SLOTS

_GUARDS = SLOTS * SLOT_BYTES  # where each end has a page for the guard of its grants
_MAPPED_BYTES = _GUARDS + 2 * mmap.PAGESIZE  # the notes follow these
# conda's builds of Python have neither os.memfd_create nor these numbers.
_libc = ctypes.CDLL(None, use_errno=True)
_CLOEXEC_AND_SEALING, _ADD_SEALS, _GET_SEALS, _SEAL_SHRINK = 3, 1033, 1034, 2
_AnyMemory: Any = ctypes.c_char * (1 << 48)


def new_ring() -> int:
    fd: int = _libc.memfd_create(b"netdev-ring", _CLOEXEC_AND_SEALING)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    try:
        os.ftruncate(fd, _MAPPED_BYTES)
        fcntl.fcntl(fd, _ADD_SEALS, _SEAL_SHRINK)
    except OSError:
        os.close(fd)
        raise
    return fd


class Ring:
    """Copies go through a mapping where they can, which takes a third of the time of a system call on the file."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @cached_property
    def _mapping(self) -> Any:
        return ctypes.c_char.from_buffer(self._map(0, _MAPPED_BYTES))

    def _map(self, offset: int, size: int) -> mmap.mmap:
        if not fcntl.fcntl(self._fd, _GET_SEALS) & _SEAL_SHRINK or os.fstat(self._fd).st_size < _MAPPED_BYTES:
            raise OSError(errno.EPROTO, "the peer's ring is too short, or could be cut short")
        return mmap.mmap(self._fd, size, offset=offset)

    def write(self, slot: int, source: Iovec) -> None:
        mapping = self._mapping
        if not _copy(ctypes.addressof(mapping) + slot * SLOT_BYTES, source, gathers=True):
            copies.write_file(self._fd, slot * SLOT_BYTES, source)

    def read(self, slot: int, target: Iovec) -> None:
        mapping = self._mapping
        if not _copy(ctypes.addressof(mapping) + slot * SLOT_BYTES, target, gathers=False):
            copies.read_file(self._fd, slot * SLOT_BYTES, target)

    def write_note(self, slot: int, note: bytes) -> None:
        copies.write_file(self._fd, _MAPPED_BYTES + slot * NOTE_BYTES, copies.iovec_of(memoryview(note)))

    def read_note(self, slot: int, start: int, size: int) -> bytes:
        offset = _MAPPED_BYTES + slot * NOTE_BYTES + start
        if not 0 < size <= NOTE_BYTES or len(data := os.pread(self._fd, size, offset)) != size:
            raise OSError(errno.EPROTO, "the peer's description of its GPU memory is malformed")
        return data

    def write_guard(self, end: int, data: bytes) -> None:
        """Python has no memory fence. The locks that the kernel takes here order this before a ``read_guard``."""
        os.pwrite(self._fd, data, _GUARDS + end * mmap.PAGESIZE)

    def read_guard(self, end: int, size: int) -> bytes:
        return os.pread(self._fd, size, _GUARDS + end * mmap.PAGESIZE).ljust(size, b"\0")

    def map_guard(self, end: int) -> memoryview:
        return memoryview(self._map(_GUARDS + end * mmap.PAGESIZE, mmap.PAGESIZE))

    def close(self) -> None:
        vars(self).pop("_mapping", None)
        fd, self._fd = self._fd, -1  # a signal handler may be closing what it interrupted
        os.close(fd)


def _copy(packed: int, ranges: Iovec, *, gathers: bool) -> bool:
    """Copy between the ranges and their bytes in a row. Return False, having done nothing, if numpy cannot."""
    array = ranges.owners[0]
    if isinstance(array, ctypes.Array):
        ends = [(packed, array[0], array[1])]
    else:
        middle, (first, size), (last, last_size) = array[1:-1], array[0].tolist(), array[-1].tolist()
        if len(middle):
            addresses, page = middle[:, 0], int(middle[0, 1])
            if (middle[:, 1] != page).any() or int(addresses.max() - addresses.min()) * page >= 1 << 62:
                return False
            _copy_pages(packed + size, addresses, page, gathers)
        ends = [(packed, first, size), (packed + ranges.size - last_size, last, last_size)][: len(array)]
    for here, there, size in ends:
        ctypes.memmove(here if gathers else there, there if gathers else here, size)
    return True


def _copy_pages(packed: int, addresses: Any, size: int, gathers: bool) -> None:
    import numpy as np

    base = int(addresses.min())
    offsets = (addresses - np.uintp(base)).astype(np.intp)
    # Element N of this array is the page that starts N bytes after the lowest.
    pages = np.ndarray((int(offsets.max()) + 1,), f"V{size}", _AnyMemory.from_address(base), strides=(1,))
    row = np.ndarray((len(offsets),), f"V{size}", _AnyMemory.from_address(packed))
    if gathers:
        row[:] = pages[offsets]
    else:
        pages[offsets] = row
