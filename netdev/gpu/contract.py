"""What netdev needs of a GPU. Addresses are plain integers, as the host and its GPUs share one address space.

Any thread may make any call, and its current device stays as it was. A failure of the driver raises DeviceError.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from struct import Struct
from typing import TYPE_CHECKING

from netdev.model.errors import Unsupported

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

IPC_HANDLE_BYTES = 64
GUARD = Struct("<QQ")  # the epoch, which the processes write, and a GuardState, which only the GPU writes


class GuardState(IntEnum):
    COPIED = 0
    BUSY = 1
    SKIPPED = 2


@dataclass(frozen=True, slots=True)
class GpuExport:
    """An allocation that another process of this host can open, and its address and size in this one."""

    handle: bytes
    base: int
    size: int


class GpuEvent(ABC):
    """A point in a stream."""

    @abstractmethod
    def done(self) -> bool:
        """Return whether all that was queued before the point has ended, without blocking."""


class GpuStream(ABC):
    """A queue of copies, which run in order and wait for no other stream. One thread at a time may use it."""

    gpu: "Gpu"
    handle: int

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy. Either side may be host memory, which must stay as it is until the copy has ended."""

    @abstractmethod
    def copy_blocks(self, target: int, source: int, blocks: "NDArray[np.int64]") -> None:
        """Queue a copy for each row: the offset from ``source``, the offset from ``target``, and the size.

        Each side is memory of this GPU, memory that it has opened, or pinned memory. The rows run in no set order, and
        the array may be reused at once. This may block until the stream's earlier copies have ended.
        """

    def copy_guarded(self, target: int, source: int, blocks: "NDArray[np.int64]", guard: int, epoch: int) -> None:
        """Internal: do ``copy_blocks`` such that another process can stop it, even if this process has stopped.

        ``guard`` is the address of a GUARD in pinned memory. For each part of the copy, the GPU sets it to BUSY, then
        copies only if its epoch is ``epoch``, and then sets it to COPIED or SKIPPED. So whoever changes the epoch and
        then finds the guard not BUSY knows that no more is copied. The blocks must have some bytes.

        Raises:
            Unsupported: This kind of GPU cannot do that.
        """
        raise Unsupported(f"netdev has no kernel for {self.gpu}")

    @abstractmethod
    def record(self) -> GpuEvent:
        """Return the point after all that is queued now."""

    @abstractmethod
    def synchronize(self) -> None:
        """Block until all that is queued has ended. Any kernel that is launched afterwards sees the bytes."""

    @abstractmethod
    def close(self) -> None:
        """Wait for what is queued, and keep the stream for the next call of ``Gpu.stream``."""


class Gpu(ABC):
    """One GPU. There is one such object for each in a process."""

    kind: str  # "cuda", "rocm" or "simulated", as in Memory.gpu
    ordinal: int  # its number in this process
    uuid: bytes  # the same in every process

    def __repr__(self) -> str:
        return f"{self.kind} GPU {self.ordinal}"

    def prepare(self) -> None:  # noqa: B027
        """Internal: do now what the first ``copy_blocks`` would otherwise do, which may wait for every stream."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Return the address of new memory on this GPU."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Undo ``allocate``. This may wait for every stream of the GPU."""

    @abstractmethod
    def pin(self, address: int, size: int) -> None:
        """Lock whole pages of host memory, and map them for every GPU of this kind."""

    @abstractmethod
    def unpin(self, address: int) -> None:
        """Undo ``pin``, before the memory is unmapped. This may wait for every stream of the GPU."""

    @abstractmethod
    def stream(self) -> GpuStream:
        """Return a stream for the caller alone. This is cheap once one has been closed."""

    @abstractmethod
    def current_streams(self) -> set[int]:
        """Return the handles of the streams on which the calling thread's frameworks now queue their kernels."""

    @abstractmethod
    def record(self, stream: int) -> GpuEvent:
        """Return the point after all that is queued now on a program's stream."""

    @abstractmethod
    def export(self, address: int) -> GpuExport:
        """Export the whole allocation that holds an address. A framework's tensor is usually a part of one.

        Raises:
            Unsupported: The driver refuses, as for torch's expandable segments.
        """

    @abstractmethod
    def open(self, handle: bytes) -> int:
        """Map another process's allocation for this GPU, and return its address here. Opens are counted.

        Raises:
            Unsupported: The driver refuses, as for a handle of this process or of a GPU that this one cannot reach.
        """

    @abstractmethod
    def close(self, address: int) -> None:
        """Undo one ``open``, once the copies that use the memory have ended. This may wait for every stream."""
