"""A GPU through its vendor's library and ctypes. HIP mirrors most calls of CUDA's driver under other names."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from netdev._util.blocks import Table
from netdev.gpu.contract import IPC_HANDLE_BYTES, Gpu, GpuEvent, GpuExport, GpuStream
from netdev.model.errors import DeviceError, NetDevError, Unsupported

_NOT_READY = 600
_POINTER_DEVICE_ORDINAL = 9
_PORTABLE_AND_MAPPED = 3
_NON_BLOCKING = 1  # a stream that does not wait for the default stream
_NO_TIMING = 2
_LAZY_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * IPC_HANDLE_BYTES),)


class Calls(ABC):
    """Calls a vendor's functions by CUDA's names."""

    @abstractmethod
    def status(self, name: str, *arguments: Any) -> int:
        """Call a function, and return its error code."""

    @abstractmethod
    def explain(self, name: str, status: int) -> str: ...

    def call(self, name: str, *arguments: Any, error: type[NetDevError] = DeviceError) -> None:
        if status := self.status(name, *arguments):
            raise error(self.explain(name, status))

    def make(self, name: str, *arguments: Any, error: type[NetDevError] = DeviceError) -> int:
        """Call a function that returns a handle, an address or a count through its first parameter."""
        result = c_uint64()
        self.call(name, byref(result), *arguments, error=error)
        return result.value


class Library(Calls):
    """A vendor's library. ``names`` has the functions that it names otherwise than CUDA does."""

    def __init__(self, path: str, names: Mapping[str, str]) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise Unsupported(f"GPU memory needs the GPU's driver, which cannot be loaded: {error}") from error
        self._names = names
        self._functions: dict[str, Callable[..., int]] = {}
        self.call("cuInit", 0, error=Unsupported)

    def status(self, name: str, *arguments: Any) -> int:
        if name not in self._functions:
            function = self._library[self._names.get(name, name)]
            # An int would be cut to 32 bits. A parameter that has only 32 reads the low half of its register or slot.
            function.argtypes = [_IpcHandle if isinstance(each, _IpcHandle) else c_void_p for each in arguments]
            self._functions[name] = function
        return self._functions[name](*arguments)

    def explain(self, name: str, status: int) -> str:
        text = ctypes.c_char_p()
        self.status("cuGetErrorString", status, byref(text))
        why = (text.value or b"unknown").decode(errors="replace")
        return f"{self._names.get(name, name)} failed with error {status}: {why}"

    def ordinal_of(self, address: int) -> int | None:
        ordinal = c_int(-1)
        self.status("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, address)
        return ordinal.value if ordinal.value >= 0 else None


class DriverGpu(Gpu, Calls):
    """Its ``status`` makes this the calling thread's GPU for the time of the call."""

    def __init__(self, library: Library, ordinal: int) -> None:
        self.library, self.ordinal = library, ordinal
        self.device = library.make("cuDeviceGet", ordinal)
        uuid = ctypes.create_string_buffer(16)
        library.call("cuDeviceGetUuid_v2", uuid, self.device)
        self.uuid = uuid.raw
        # Both are kept, since freeing can wait for the program's kernels, and a destructor may run in a forked child.
        self.idle_streams: list[GpuStream] = []
        self.idle_events: list[int] = []

    @abstractmethod
    def new_stream(self, handle: int) -> GpuStream: ...

    def explain(self, name: str, status: int) -> str:
        return self.library.explain(name, status)

    def allocate(self, size: int) -> int:
        return self.make("cuMemAlloc_v2", size)

    def free(self, address: int) -> None:
        self.call("cuMemFree_v2", address)

    def pin(self, address: int, size: int) -> None:
        self.call("cuMemHostRegister_v2", address, size, _PORTABLE_AND_MAPPED)

    def unpin(self, address: int) -> None:
        self.call("cuMemHostUnregister", address)

    def stream(self) -> GpuStream:
        try:
            return self.idle_streams.pop()
        except IndexError:
            return self.new_stream(self.make("cuStreamCreate", _NON_BLOCKING))

    def current_streams(self) -> set[int]:
        streams = set()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            streams.add(torch.cuda.current_stream(self.ordinal).cuda_stream)
        if cupy := sys.modules.get("cupy"):
            streams.add(cupy.cuda.get_current_stream(self.ordinal).ptr)
        return streams or {0}

    def is_ready(self, query: str, handle: int) -> bool:
        if (status := self.status(query, handle)) not in (0, _NOT_READY):
            raise DeviceError(self.explain(query, status))
        return not status

    def record(self, stream: int) -> GpuEvent:
        if self.is_ready("cuStreamQuery", stream):  # a new event would not be done until the GPU had got to it
            return _Passed()
        try:
            event = _Event(self, self.idle_events.pop())
        except IndexError:
            event = _Event(self, self.make("cuEventCreate", _NO_TIMING))
        self.call("cuEventRecord", event.handle, stream)
        return event

    def export(self, address: int) -> GpuExport:
        size, handle = c_uint64(), _IpcHandle()
        base = self.make("cuMemGetAddressRange_v2", byref(size), address, error=Unsupported)
        if status := self.status("cuIpcGetMemHandle", byref(handle), base):
            why = self.explain("cuIpcGetMemHandle", status)
            raise Unsupported(f"the driver does not export this memory, as with torch's expandable_segments ({why})")
        return GpuExport(bytes(handle), base, size.value)

    def open(self, handle: bytes) -> int:
        if len(handle) != IPC_HANDLE_BYTES:
            raise Unsupported(f"a GPU's IPC handle has {IPC_HANDLE_BYTES} bytes, not {len(handle)}")
        by_value = _IpcHandle.from_buffer_copy(handle)
        return self.make("cuIpcOpenMemHandle_v2", by_value, _LAZY_PEER_ACCESS, error=Unsupported)

    def close(self, address: int) -> None:
        self.call("cuIpcCloseMemHandle", address)


class DriverStream(GpuStream):
    gpu: DriverGpu

    def __init__(self, gpu: DriverGpu, handle: int) -> None:
        self.gpu, self.handle = gpu, handle

    def copy_blocks(self, target: int, source: int, blocks: Table) -> None:
        for start, offset, size in blocks.tolist():
            self.copy(target + offset, source + start, size)

    def record(self) -> GpuEvent:
        return self.gpu.record(self.handle)

    def synchronize(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.handle)

    def close(self) -> None:
        self.synchronize()
        self.gpu.idle_streams.append(self)


class _Event(GpuEvent):
    def __init__(self, gpu: DriverGpu, handle: int) -> None:
        self._gpu, self.handle = gpu, handle

    def __del__(self) -> None:
        self._gpu.idle_events.append(self.handle)

    def done(self) -> bool:
        return self._gpu.is_ready("cuEventQuery", self.handle)


class _Passed(GpuEvent):
    def done(self) -> bool:
        return True
