"""A large payload, and the chunks in which it is copied."""

import errno
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from netdev import NetDevError
from netdev.backend import Block, Blocks, release_if_held
from netdev_shm import copies
from netdev_shm.copies import Iovec
from netdev_shm.ring import Ring
from netdev_socket.stripes import Transfer

INLINE_BYTES = 4 << 20  # up to here, waking another thread costs more than it gains
MIN_PULL_BYTES, MAX_PULL_BYTES = 2 << 20, 8 << 20  # the larger must fit one chunk of a GPU's staging


@dataclass(eq=False, slots=True)
class LargePayload:
    transfer: Transfer  # its ``parts_left`` counts bytes
    rest: Any  # what is in no chunk yet: a Payload, or a GpuPayload
    size: int
    both_on_gpus: bool
    pull_bytes: int = 0  # of each chunk, or 0 to use the ring

    @property
    def on_gpu(self) -> bool:
        return hasattr(self.rest, "exported")

    def first_chunk(self, most: int) -> Iovec:
        chunk: Iovec = self.rest[:most].first_chunk() if self.on_gpu else copies.iovec_of(self.rest[:most])
        return chunk


@dataclass(eq=False, slots=True)
class Chunk:
    transfer: Transfer
    size: int
    memory: Iovec | None  # until nothing may touch it any more
    slot: int | None = None
    copy: Callable[[Iovec], None] | None = None  # until it has run
    error: Exception | None = None
    mapped: LargePayload | None = None  # to send again if it is declined
    copying: "threading.RLock" = field(default_factory=threading.RLock)

    def run(self) -> None:
        self._end(copies_first=True)

    def stop(self) -> None:
        self._end(copies_first=False)

    def _end(self, copies_first: bool) -> None:
        try:
            with self.copying:
                try:
                    if copies_first and self.copy and self.memory:
                        self.copy(self.memory)
                except (EOFError, OSError, NetDevError) as error:
                    self.error = error.with_traceback(None)  # whose frames hold the buffer
                self.copy = self.memory = None
        except BaseException:
            release_if_held(self.copying)
            raise


@dataclass(slots=True)
class DirectAccess:
    """An access between two GPU regions, which the initiator may be able to copy by itself. See direct.py."""

    writes: bool
    descriptor: bytes
    local: Any  # the Exported of the local region
    start: int  # where the blocks' local offsets begin in that
    blocks: Block | Blocks


class ParentCopier(Protocol):
    """What a source and a sink need of their Copier."""

    ring: Ring
    error: Exception | None
    peer_pid: int | None
    peer_maps: bool
    we_map: bool

    def send(self, *frame: int) -> bool: ...

    def end(self, error: Exception) -> None: ...

    def copy(self, chunk: Chunk, payload: LargePayload) -> None: ...

    def copy_mapped(self, slot: int, payload: LargePayload) -> bool: ...

    def count_moved(self, chunk: Chunk) -> None: ...

    def fail(self, transfer: Transfer, error: Exception) -> None: ...


def protocol_error() -> OSError:
    return OSError(errno.EPROTO, "the peer announced a chunk that the protocol does not allow")
