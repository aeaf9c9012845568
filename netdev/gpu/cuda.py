"""NVIDIA's GPUs, through the driver alone. It compiles the one kernel from PTX, so no toolkit is needed."""

import ctypes
from ctypes import byref, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

from netdev._util.blocks import Table, no_larger_than
from netdev.gpu.contract import GpuStream
from netdev.gpu.driver import DriverGpu, DriverStream, Library
from netdev.model.errors import DeviceError

_PATH = "libcuda.so.1"
_THREADS = 256
_PIECE_BYTES = 64 << 10  # for one thread block, so that a large row keeps many multiprocessors busy
_TABLE_ROWS = 32_768
_UNREAD = byref(c_uint64())
# A thread block copies one row: 16 bytes a thread and step if both ends are aligned, and the rest byte by byte.
_PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry copy_blocks(.param .u64 table, .param .u64 target_base, .param .u64 source_base) {{
    .reg .pred stop, aligned;
    .reg .b32 index, w<4>;
    .reg .b64 row, base, source, target, size, bulk, lane, at, from, to;
    ld.param.u64 row, [table];
    mov.u32 index, %ctaid.x;
    mad.wide.u32 row, index, 24, row;
    ld.global.u64 source, [row];
    ld.global.u64 target, [row+8];
    ld.global.u64 size, [row+16];
    ld.param.u64 base, [source_base];
    add.u64 source, source, base;
    ld.param.u64 base, [target_base];
    add.u64 target, target, base;
    mov.u32 index, %tid.x;
    cvt.u64.u32 lane, index;
    or.b64 at, source, target;
    and.b64 at, at, 15;
    setp.eq.u64 aligned, at, 0;
    and.b64 bulk, size, -16;
    selp.b64 bulk, bulk, 0, aligned;
    shl.b64 at, lane, 4;
VECTORS:
    setp.ge.u64 stop, at, bulk;
    @stop bra REST;
    add.u64 from, source, at;
    add.u64 to, target, at;
    ld.global.v4.u32 {{w0, w1, w2, w3}}, [from];
    st.global.v4.u32 [to], {{w0, w1, w2, w3}};
    add.u64 at, at, {16 * _THREADS};
    bra VECTORS;
REST:
    add.u64 at, bulk, lane;
BYTES:
    setp.ge.u64 stop, at, size;
    @stop ret;
    add.u64 from, source, at;
    add.u64 to, target, at;
    ld.global.u8 w0, [from];
    st.global.u8 [to], w0;
    add.u64 at, at, {_THREADS};
    bra BYTES;
}}""".encode()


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
        try:
            return self.library.status(name, *arguments)
        finally:
            self._with_gil.cuCtxPopCurrent_v2(_UNREAD)

    def new_stream(self, handle: int) -> GpuStream:
        return _CudaStream(self, handle)

    @cached_property
    def kernel(self) -> int:
        return self.make("cuModuleGetFunction", self.make("cuModuleLoadData", _PTX), b"copy_blocks")


class _CudaStream(DriverStream):
    gpu: CudaGpu

    @cached_property
    def _table(self) -> int:
        return self.gpu.allocate(_TABLE_ROWS * 24)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.gpu.call("cuMemcpyAsync", target, source, size, self.handle)

    def copy_blocks(self, target: int, source: int, blocks: Table) -> None:
        if len(blocks) <= 1:
            super().copy_blocks(target, source, blocks)
            return
        pieces = no_larger_than(blocks.astype("i8", copy=False), _PIECE_BYTES)
        values = c_uint64(self._table), c_uint64(target), c_uint64(source)
        parameters = (c_void_p * 3)(*map(ctypes.addressof, values))
        for at in range(0, len(pieces), _TABLE_ROWS):
            rows = pieces[at : at + _TABLE_ROWS]
            # Pageable memory has been read when this returns.
            self.gpu.call("cuMemcpyAsync", self._table, rows.tobytes(), rows.nbytes, self.handle)
            shape = len(rows), 1, 1, _THREADS, 1, 1
            self.gpu.call("cuLaunchKernel", self.gpu.kernel, *shape, 0, self.handle, parameters, None)
