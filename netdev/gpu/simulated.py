"""Two simulated GPUs, for tests on machines that have none. Only memory that a test allocates here ever uses them.

They punish what real ones forgive by luck. A stream runs nothing until someone waits for it, so a missing wait always
gives wrong bytes. The host crashes if it touches an address of theirs. A copy fails if it leaves its allocation, and a
kernel if it touches host memory that is not pinned or memory of the other GPU.
"""

import ctypes
import itertools
import mmap
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from sortedcontainers import SortedDict

from netdev._util.blocks import Table
from netdev.gpu.contract import GUARD, IPC_HANDLE_BYTES, Gpu, GpuEvent, GpuExport, GpuStream, GuardState
from netdev.model.errors import DeviceError, Unsupported

_HANDLE = struct.Struct(f"<QQQ{IPC_HANDLE_BYTES - 24}x")  # the process, its descriptor, and that file's inode
_PROT_NONE, _CLOSE_ON_EXEC = 0, 1
_FRESH = 0xA5  # what new memory holds
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p


@dataclass
class _Allocation:
    gpu: "SimulatedGpu"
    size: int
    contents: int  # the address at which the bytes really are
    fd: int
    exportable: bool = False
    opens: int = 0


_lock = threading.RLock()  # guards everything in this module
_allocations: "SortedDict[int, _Allocation]" = SortedDict()
_pinned: dict[int, int] = {}
_streams: "WeakValueDictionary[int, SimulatedStream]" = WeakValueDictionary()
_handles = itertools.count(1)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _map(size: int, protection: int, flags: int, fd: int) -> int:
    return int(_libc.mmap(None, ctypes.c_size_t(size), protection, flags, fd, ctypes.c_long(0)))


def _find(address: int) -> tuple[int, _Allocation | None]:
    with _lock:
        base = next(_allocations.irange(maximum=address, reverse=True), 0)
        found = _allocations.get(base)
    return base, found if found and address < base + found.size else None


def _reach(address: int, size: int, kernel_on: Gpu | None) -> int:
    """Return where a range's bytes really are, if a copy or a kernel may touch them."""
    base, allocation = _find(address)
    if allocation is None:
        end = next((start + length for start, length in _pinned.items() if start <= address < start + length), None)
        if kernel_on and end is None:
            raise DeviceError(f"a kernel touched {size} bytes at {address:#x}, which are not pinned")
        if end is not None and address + size > end:
            raise DeviceError(f"a copy of {size} bytes at {address:#x} leaves its pinned range")
        return address
    if address + size > base + allocation.size:
        raise DeviceError(f"a copy of {size} bytes at {address:#x} leaves its allocation")
    if kernel_on not in (None, allocation.gpu):
        raise DeviceError(f"a kernel on {kernel_on} touched memory of {allocation.gpu}")
    return allocation.contents + address - base


def _copy(target: int, source: int, size: int, kernel_on: Gpu | None = None) -> None:
    if size:
        ctypes.memmove(_reach(target, size, kernel_on), _reach(source, size, kernel_on), size)


def ordinal_of(address: int) -> int | None:
    _, allocation = _find(address)
    return allocation.gpu.ordinal if allocation else None


def gpu(ordinal: int) -> "SimulatedGpu":
    return _GPUS[ordinal]


def pinned_bytes() -> int:
    return sum(_pinned.copy().values())


def allocated_bytes() -> int:
    with _lock:
        return sum(allocation.size for allocation in _allocations.values())


class SimulatedStream(GpuStream):
    gpu: "SimulatedGpu"

    def __init__(self, gpu: "SimulatedGpu") -> None:
        self.gpu = gpu
        self.handle = next(_handles)
        self._queue: deque[Callable[[], object] | float] = deque()  # a number is a time before which nothing more runs
        self._ran = 0
        _streams[self.handle] = self

    def launch(self, step: Callable[[], object] | float) -> None:
        with _lock:
            self._queue.append(step)

    def stall(self, seconds: float) -> None:
        """Queue a kernel that lasts until that long from now."""
        self.launch(time.monotonic() + seconds)

    def copy(self, target: int, source: int, size: int) -> None:
        self.launch(partial(_copy, target, source, size))

    def copy_blocks(self, target: int, source: int, blocks: Table) -> None:
        self.launch(partial(self._copy_rows, target, source, blocks.tolist()))

    def copy_guarded(self, target: int, source: int, blocks: Table, guard: int, epoch: int) -> None:
        rows = blocks.tolist()

        def kernel() -> None:
            words = (ctypes.c_uint64 * 2).from_address(_reach(guard, GUARD.size, self.gpu))
            words[1] = GuardState.BUSY
            os.sched_yield()  # a system call orders the store before the load
            if allowed := words[0] == epoch:
                self._copy_rows(target, source, rows)
            words[1] = GuardState.COPIED if allowed else GuardState.SKIPPED

        self.launch(kernel)

    def _copy_rows(self, target: int, source: int, rows: list[list[int]]) -> None:
        for start, offset, size in reversed(rows):  # nothing may depend on their order
            _copy(target + offset, source + start, size, self.gpu)

    def record(self) -> GpuEvent:
        with _lock:
            return _Event(self, self._ran + len(self._queue))

    def synchronize(self) -> None:
        event = self.record()
        event.done()
        while not event.done():
            time.sleep(0.001)

    def close(self) -> None:
        self.synchronize()

    def has_run(self, count: int, *, run: bool) -> bool:
        with _lock:
            while run and self._ran < count:
                if isinstance(step := self._queue[0], float) and time.monotonic() < step:
                    break
                self._queue.popleft()
                self._ran += 1
                if callable(step):
                    step()
            return self._ran >= count


class _Event(GpuEvent):
    def __init__(self, stream: SimulatedStream, count: int) -> None:
        self._stream, self._count, self._asked = stream, count, False

    def done(self) -> bool:
        asked, self._asked = self._asked, True  # asking once is not waiting
        return self._stream.has_run(self._count, run=asked)


class SimulatedGpu(Gpu):
    kind = "simulated"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.uuid = f"simulated{ordinal:7}".encode()
        self._default_stream = SimulatedStream(self)
        self._thread = threading.local()

    def allocate(self, size: int, *, exportable: bool = True) -> int:
        fd = _libc.memfd_create(b"netdev-simulated-gpu", _CLOSE_ON_EXEC)  # conda's Python has no os.memfd_create
        os.ftruncate(fd, max(size, 1))
        address = self._add(fd, exportable=exportable)
        ctypes.memset(_reach(address, size, None), _FRESH, size)
        return address

    def free(self, address: int) -> None:
        with _lock:
            allocation = _allocations.pop(address)
        for start in (address, allocation.contents):
            _libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(allocation.size))
        os.close(allocation.fd)

    def pin(self, address: int, size: int) -> None:
        with _lock:
            if any(start < address + size and address < start + length for start, length in _pinned.items()):
                raise DeviceError(f"the memory at {address:#x} is already pinned")
            _pinned[address] = size

    def unpin(self, address: int) -> None:
        with _lock:
            if _pinned.pop(address, None) is None:
                raise DeviceError(f"the memory at {address:#x} is not pinned")

    def stream(self) -> SimulatedStream:
        return SimulatedStream(self)

    @property
    def current_stream(self) -> SimulatedStream:
        return getattr(self._thread, "stream", self._default_stream)

    @contextmanager
    def using(self, stream: SimulatedStream) -> Iterator[None]:
        """Make a stream the calling thread's current one, for a block."""
        before, self._thread.stream = self.current_stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def current_streams(self) -> set[int]:
        return {self.current_stream.handle}

    def record(self, stream: int) -> GpuEvent:
        found = _streams.get(stream) if stream else self._default_stream
        if found is None or found.gpu is not self:
            raise DeviceError(f"{stream:#x} is not a stream of {self}")
        return found.record()

    def export(self, address: int) -> GpuExport:
        base, allocation = _find(address)
        if allocation is None or not allocation.exportable:
            raise Unsupported(f"the memory at {address:#x} cannot be exported")
        return GpuExport(
            _HANDLE.pack(os.getpid(), allocation.fd, os.fstat(allocation.fd).st_ino), base, allocation.size
        )

    def open(self, handle: bytes) -> int:
        try:
            pid, their_fd, inode = _HANDLE.unpack(handle)
            if pid == os.getpid():
                raise Unsupported("a process cannot open its own IPC handle")
            path = f"/proc/{pid}/fd/{their_fd}"
            if os.stat(path).st_ino != inode:  # noqa: PTH116
                raise Unsupported("the allocation of this IPC handle was freed")
            with _lock:
                opened = (at for at, each in _allocations.items() if each.opens and os.fstat(each.fd).st_ino == inode)
                address = next(opened, None) or self._add(os.open(path, os.O_RDWR), exportable=False)
                _allocations[address].opens += 1
                return address
        except (OSError, struct.error) as error:
            raise Unsupported(f"cannot open the IPC handle: {error}") from error

    def close(self, address: int) -> None:
        with _lock:
            if address not in _allocations or not _allocations[address].opens:
                raise DeviceError(f"the memory at {address:#x} was not opened")
            _allocations[address].opens -= 1
            if not _allocations[address].opens:
                self.free(address)

    def _add(self, fd: int, *, exportable: bool) -> int:
        size = os.fstat(fd).st_size
        contents = _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd)
        address = _map(size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        with _lock:
            _allocations[address] = _Allocation(self, size, contents, fd, exportable)
        return address


_GPUS = SimulatedGpu(0), SimulatedGpu(1)
