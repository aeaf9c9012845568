"""Registered memory, and slices of it."""

import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from netdev.backend.completion import NO_BUFFER, Flow, Work
from netdev.backend.contract import Registration
from netdev.backend.guard import guarded
from netdev.backend.held_work import HeldWork
from netdev.backend.hold import Hold
from netdev.backend.memory import Memory, MemoryOrderWarning, array_lock, locate
from netdev.gpu.contract import Gpu
from netdev.gpu.lookup import gpu_at
from netdev.gpu.order import await_events, pending_events
from netdev.model.enums import Access
from netdev.model.errors import DeviceError, InvalidArgument, Unsupported
from netdev.registry.inner import InnerNetDev
from netdev.registry.resource import Owner, Resource
from netdev.staging.work import GpuWork

log = logging.getLogger(__name__)
_RELEASED = Memory(0, 0, True, None)


class Region(Resource):
    """Registered memory, which peers reach through ``descriptor``. ``Lease.register`` returns one.

    The region keeps the memory alive until ``close``. Whoever holds the descriptor and a connection to this device has
    the region's rights.
    """

    descriptor: bytes
    size: int
    access: Access
    token_id: int

    def __init__(self, owner: Owner, inner: InnerNetDev, buffer: object, access: Access) -> None:
        if not isinstance(access, Access):
            raise InvalidArgument(f"access must be a netdev.Access, not {access!r}")
        if not inner.capabilities.one_sided:
            raise Unsupported(f"the {inner.backend} backend cannot register memory")
        memory = _locate(buffer)
        super().__init__(owner, f"region of {memory.size} bytes on {inner.name}")
        self._inner = inner
        self._memory = memory
        self._registration: Registration | None = None  # the backend's, unless the memory is staged
        self._unregister: Callable[[], None] | None = None
        self._hold = _own_hold(buffer, memory)
        self._lock = self._hold.take_lock() if self._hold else None
        try:
            if memory.readonly and Access.REMOTE_WRITE in access:
                raise InvalidArgument(
                    f"REMOTE_WRITE needs writable memory, and this {type(buffer).__name__} is read-only"
                )
            if memory.permuted:
                _warn_of_order(buffer)
            self._gpu = self._idle_gpu(memory) if memory.gpu else None
            registration = guarded(self._what, self._register, memory, access)
        except BaseException:
            self._lock = None  # the traceback would keep it
            raise
        self.size = memory.size
        self.access = access
        self.token_id = registration.token_id
        self.descriptor = registration.descriptor

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "RegionSlice":
        """Return a range of bytes to pass as a buffer, which a backend such as verbs need not register again.

        Raises:
            InvalidArgument: The index is not a slice with a step of 1.
            Closed: The region is closed.
        """
        self._check_open()
        return _slice(self, range(self.size), part)

    def make_work(self, flow: Flow, inner: InnerNetDev, start: int, stop: int, writable: bool) -> Work:
        """Internal: return the Work for a range of this region, to be posted on ``inner``."""
        memory, hold, lock = self._memory, self._hold, self._lock
        registration = self._registration if self._inner is inner else None  # to another device it is plain memory
        if not self._open:
            self._check_open()
        if writable and memory.readonly:
            raise _read_only(flow)
        if hold and hold.moved():
            raise InvalidArgument(f"{flow.label}: the region's tensor was resized, freed or shared; register it again")
        view = NO_BUFFER if memory.view is None else memory.view[start:stop]
        work: Work
        if memory.gpu and (self._gpu or registration is None):
            gpu = self._gpu or gpu_at(memory.address, memory.gpu)
            work = GpuWork(flow, gpu, memory, range(start, stop), lock, hold if writable else None)
        elif hold is None:
            work = Work(flow, view, stop - start)
        else:
            work = HeldWork(flow, view, stop - start, lock, hold if writable else None)
        work.registration, work.region_offset = registration, start
        return work

    def _idle_gpu(self, memory: Memory) -> Gpu | None:
        """Return the memory's GPU once the caller's kernels have ended, as one could overwrite what a peer writes."""
        try:
            gpu = gpu_at(memory.address, memory.gpu)
        except Unsupported:
            if self._inner.capabilities.gpu_memory:  # the backend may need no driver, and none has streams to wait for
                return None
            raise
        await_events(pending_events(gpu, None, memory.stream), self._inner.state.timeouts.request, self._what)
        with suppress(DeviceError):  # only batches need it, and they will say why they fail
            gpu.prepare()  # so that a peer's first batch waits for none of this program's kernels
        return gpu

    def _register(self, memory: Memory, access: Access) -> Registration:
        inner = self._inner
        if self._gpu is None or inner.capabilities.gpu_memory:
            try:
                self._registration = inner.state.register(memory, access)
            except Unsupported as error:
                if self._gpu is None:
                    raise
                inner.staging().note_fallback(str(error))
            else:
                self._unregister = partial(inner.state.unregister, self._registration, memory)
                return self._registration
        staged = inner.staging().register(self._gpu, memory, access)
        self._unregister = staged.close
        return staged

    def _release(self) -> None:
        unregister, _memory, hold = self._unregister, self._memory, self._hold  # the memory must outlive the call
        self._registration, self._unregister, self._memory, self._hold = None, None, _RELEASED, None
        if hold and hold.moved():
            log.warning(
                "the tensor of the %s was resized, freed or shared; peers kept using its old memory", self._what
            )
        try:
            if unregister:
                unregister()
        finally:
            self._lock = None


def array_work(flow: Flow, data: object, view: memoryview) -> Work:
    """Return the Work for a C-contiguous buffer, whose bytes are ``view``."""
    lock = array_lock(data)
    return HeldWork(flow, view, len(view), lock, None) if lock else Work(flow, view, len(view))


def unregistered_work(flow: Flow, data: object, writable: bool) -> Work:
    """Return the Work for a tensor, or for any buffer that is not a flat, C-contiguous one."""
    memory = _locate(data)
    hold = _own_hold(data, memory)
    if writable and memory.readonly:
        if hold:
            hold.take_lock()  # the traceback would keep it
        raise _read_only(flow)
    if memory.permuted:
        _warn_of_order(data)
    if memory.view is None:
        gpu, lock = gpu_at(memory.address, memory.gpu), hold and hold.take_lock()
        return GpuWork(flow, gpu, memory, range(memory.size), lock, hold if writable else None)
    if hold is None:
        return Work(flow, memory.view, memory.size)
    return HeldWork(flow, memory.view, memory.size, hold.take_lock(), hold if writable else None)


@dataclass(frozen=True)
class Located:
    """Memory that netdev has located for one registration, which may therefore take its lock."""

    memory: Memory


def _locate(buffer: object) -> Memory:
    memory = buffer.memory if isinstance(buffer, Located) else locate(buffer)
    if memory.gpu and not memory.size:  # an empty tensor has no address by which to find its GPU
        return replace(memory, view=memoryview(bytearray()), gpu=None)
    return memory


def _own_hold(buffer: object, memory: Memory) -> Hold | None:
    """Return the hold that ``locate`` made for this call. A Memory that the caller passed keeps its own lock."""
    return memory.owner if memory is not buffer and isinstance(memory.owner, Hold) else None


def _warn_of_order(buffer: object) -> None:
    level, frame = 1, sys._getframe()  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("netdev."):
        level, frame = level + 1, frame.f_back
    message = (
        f"this {type(buffer).__name__} is transposed or permuted, and its bytes move in memory order; unless the "
        "other end has the same strides, pass a copy from contiguous() or numpy.ascontiguousarray"
    )
    warnings.warn(message, MemoryOrderWarning, stacklevel=level)


def _read_only(flow: Flow) -> InvalidArgument:
    return InvalidArgument(f"{flow.label}: the buffer is read-only; pass a bytearray or a writable array")


@dataclass(frozen=True, slots=True)
class RegionSlice:
    """The bytes from ``start`` to ``stop`` of a region, as ``region[start:stop]`` returns them."""

    region: Region
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "RegionSlice":
        return _slice(self.region, range(self.start, self.stop), part)


def _slice(region: Region, whole: range, part: slice) -> RegionSlice:
    try:
        if isinstance(part, slice) and (chosen := whole[part]).step == 1:
            return RegionSlice(region, chosen.start, chosen.start + len(chosen))
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(f"a region must be sliced by bytes, as in region[start:stop], not by {part!r}")
