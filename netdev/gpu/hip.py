"""AMD's GPUs, through the HIP runtime. This is untried. Lacking a kernel, it copies block by block."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from netdev.gpu.contract import GpuStream
from netdev.gpu.driver import DriverGpu, DriverStream, Library

_FILE = "libamdhip64.so"
_INFER_DIRECTION = 4
_NAMES = {
    "cuDeviceGet": "hipDeviceGet",
    "cuDeviceGetUuid_v2": "hipDeviceGetUuid",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuEventQuery": "hipEventQuery",
    "cuEventRecord": "hipEventRecord",
    "cuGetErrorString": "hipDrvGetErrorString",
    "cuInit": "hipInit",
    "cuIpcCloseMemHandle": "hipIpcCloseMemHandle",
    "cuIpcGetMemHandle": "hipIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2": "hipIpcOpenMemHandle",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemGetAddressRange_v2": "hipMemGetAddressRange",
    "cuMemHostRegister_v2": "hipHostRegister",
    "cuMemHostUnregister": "hipHostUnregister",
    "cuPointerGetAttribute": "hipPointerGetAttribute",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuStreamQuery": "hipStreamQuery",
    "cuStreamSynchronize": "hipStreamSynchronize",
}


@cache
def _library() -> Library:
    # torch brings a copy of its own, and only the copy that made an allocation knows it.
    mapped = (line.split(maxsplit=5)[-1] for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
    return Library(next((path for path in mapped if _FILE in path), _FILE), _NAMES)


def ordinal_of(address: int) -> int | None:
    return _library().ordinal_of(address)


@cache
def gpu(ordinal: int) -> "HipGpu":
    return HipGpu(_library(), ordinal)


class HipGpu(DriverGpu):
    kind = "rocm"

    def status(self, name: str, *arguments: Any) -> int:
        before = self.library.make("hipGetDevice")
        self.library.call("hipSetDevice", self.ordinal)
        try:
            return self.library.status(name, *arguments)
        finally:
            self.library.call("hipSetDevice", before)

    def new_stream(self, handle: int) -> GpuStream:
        return _HipStream(self, handle)


class _HipStream(DriverStream):
    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.gpu.call("hipMemcpyAsync", target, source, size, _INFER_DIRECTION, self.handle)
