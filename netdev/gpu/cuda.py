"""NVIDIA's GPUs, through the driver alone. It compiles the one kernel from PTX, so no toolkit is needed."""

import ctypes
import itertools
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

from netdev._util.blocks import Table, no_larger_than
from netdev.gpu import kernel
from netdev.gpu.contract import GpuStream
from netdev.gpu.driver import DriverGpu, DriverStream, Library
from netdev.model.errors import DeviceError

_PATH = "libcuda.so.1"
_TABLE_ROWS = 32_768  # in one launch
_RELAXED_CAPTURE = 2
_UNREAD = byref(c_uint64())


@cache
def _library() -> Library:
    return Library(_PATH, {})


def ordinal_of(address: int) -> int | None:
    return _library().ordinal_of(address)


@cache
def gpu(ordinal: int) -> "CudaGpu":
    return CudaGpu(_library(), ordinal)


class CudaGpu(DriverGpu):
    kind = "cuda"

    def __init__(self, library: Library, ordinal: int) -> None:
        super().__init__(library, ordinal)
        self._context = c_uint64(library.make("cuDevicePrimaryCtxRetain", self.device))  # the one that frameworks use
        self._with_gil = ctypes.PyDLL(_PATH)  # for calls that take less time than getting the GIL back

    def status(self, name: str, *arguments: Any) -> int:
        if status := self._with_gil.cuCtxPushCurrent_v2(self._context):
            raise DeviceError(self.explain("cuCtxPushCurrent", status))
        # Otherwise a wait or an allocation here would spoil a CUDA graph that another thread is capturing.
        self._with_gil.cuThreadExchangeStreamCaptureMode(mode := byref(c_int(_RELAXED_CAPTURE)))
        try:
            return self.library.status(name, *arguments)
        finally:
            self._with_gil.cuThreadExchangeStreamCaptureMode(mode)
            self._with_gil.cuCtxPopCurrent_v2(_UNREAD)

    def new_stream(self, handle: int) -> GpuStream:
        return _CudaStream(self, handle)

    def prepare(self) -> None:
        _ = self.function

    @cached_property
    def function(self) -> int:
        return self.make("cuModuleGetFunction", self.make("cuModuleLoadData", kernel.PTX), b"copy_blocks")


class _CudaStream(DriverStream):
    gpu: CudaGpu

    def __init__(self, gpu: CudaGpu, handle: int) -> None:
        super().__init__(gpu, handle)
        self._launches = itertools.count(2, 2)
        self._values = (c_uint64 * len(kernel.PARAMETERS))()
        first = ctypes.addressof(self._values)
        self._parameters = (c_void_p * len(self._values))(*range(first, first + ctypes.sizeof(self._values), 8))

    @cached_property
    def _votes(self) -> int:
        """The kernel's own memory. A table follows it."""
        address = self.gpu.allocate(kernel.VOTES_BYTES + _TABLE_ROWS * 24)
        self._upload(address, bytes(kernel.VOTES_BYTES))
        return address

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.gpu.call("cuMemcpyAsync", target, source, size, self.handle)

    def copy_blocks(self, target: int, source: int, blocks: Table) -> None:
        if len(blocks) <= 1:
            super().copy_blocks(target, source, blocks)
        else:
            self.copy_guarded(target, source, blocks, 0, 0)

    def copy_guarded(self, target: int, source: int, blocks: Table, guard: int, epoch: int) -> None:
        if len(blocks) == 1:
            (start, offset, size), most = blocks[0].tolist(), _TABLE_ROWS * kernel.PIECE_BYTES
            for done in range(0, size, most):
                count = -(-(part := min(size - done, most)) // kernel.PIECE_BYTES)
                self._launch(count, 0, part, target + offset + done, source + start + done, guard, epoch)
            return
        pieces = no_larger_than(blocks.astype("i8", copy=False), kernel.PIECE_BYTES)
        for at in range(0, len(pieces), _TABLE_ROWS):
            rows = pieces[at : at + _TABLE_ROWS]
            self._upload(table := self._votes + kernel.VOTES_BYTES, rows.tobytes())
            self._launch(len(rows), table, 0, target, source, guard, epoch)

    def _upload(self, address: int, data: bytes) -> None:
        """Pageable memory has been read when the call returns."""
        self.gpu.call("cuMemcpyAsync", address, data, len(data), self.handle)

    def _launch(self, count: int, *values: int) -> None:
        self._values[:] = [*values, self._votes, next(self._launches)]
        shape = count, 1, 1, kernel.THREADS, 1, 1
        self.gpu.call("cuLaunchKernel", self.gpu.function, *shape, 0, self.handle, self._parameters, None)
