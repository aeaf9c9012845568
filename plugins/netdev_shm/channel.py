"""The socket backend's channel, with accesses that have GPU memory at either end."""

from collections.abc import Sequence
from functools import partial

from netdev.backend import Block, Blocks, Work, post_in_parts
from netdev_shm.chunks import DirectAccess
from netdev_shm.copier import Copier
from netdev_shm.wire import BOTH_ENDS, GPU_PREFIX, ONE_END
from netdev_socket import wire
from netdev_socket.channel import SocketChannel
from netdev_socket.rma_initiator import Direct


class ShmChannel(SocketChannel):
    _striping: Copier

    def post_write(self, work: Work, descriptor: bytes, offset: int) -> None:
        self._post(work, wire.WRITE, descriptor, offset)

    def post_read(self, work: Work, descriptor: bytes, offset: int) -> None:
        self._post(work, wire.READ, descriptor, offset)

    def post_batch(self, work: Work, writes: bool, descriptor: bytes, blocks: Sequence[Block]) -> None:
        if not (ends := _gpu_ends(work, descriptor)):
            super().post_batch(work, writes, descriptor, blocks)
            return
        kind, blocks = wire.WRITE if writes else wire.READ, Blocks.of(blocks)
        if len(blocks) == 1:
            self._post_block(work, kind, descriptor, blocks[0], ends)
            return
        from netdev_socket import scatter

        local, remote = blocks.array[:, ::2], blocks.array[:, 1:]
        if blocks.overlap(remote=writes):  # the later block must win
            post_in_parts(work, self.post_write if writes else self.post_read, descriptor, blocks)
            return
        if _is_on_gpu(work):
            payload = work.registration.exported.spans(local, work.region_offset)
        else:
            payload = scatter.Scatter.of(work.buffer, local)
        _, offset, size = blocks[0] if blocks else (0, 0, 0)
        where, table = (descriptor, offset, size), scatter.pack_ranges(remote[1:])
        direct = self._direct(work, kind, descriptor, blocks, ends)
        self.initiator.post_striped(work, kind, payload, where, table, ends, direct)

    def keep_to_one_stream(self) -> None:
        """Change nothing, since one copy between the processes is faster than the socket."""

    def _post(self, work: Work, kind: int, descriptor: bytes, offset: int) -> None:
        if ends := _gpu_ends(work, descriptor):
            self._post_block(work, kind, descriptor, (0, offset, work.size), ends)
        else:
            self.initiator.post(work, kind, descriptor, offset)

    def _post_block(self, work: Work, kind: int, descriptor: bytes, block: Block, ends: int) -> None:
        start, offset, size = block
        if _is_on_gpu(work):
            payload = work.registration.exported.span(work.region_offset + start, size)
        else:
            payload = work.buffer[start : start + size]
        direct = self._direct(work, kind, descriptor, block, ends)
        self.initiator.post_striped(work, kind, payload, (descriptor, offset, size), b"", ends, direct)

    def _direct(self, work: Work, kind: int, descriptor: bytes, blocks: Block | Blocks, ends: int) -> Direct | None:
        if ends != BOTH_ENDS:
            return None
        access = DirectAccess(kind == wire.WRITE, descriptor, work.registration.exported, work.region_offset, blocks)
        return partial(self._striping.copy_directly, access)


def _is_on_gpu(work: Work) -> bool:
    return work.registration is not None and work.registration.one_sided_only


def _gpu_ends(work: Work, descriptor: bytes) -> int:
    wire.check_descriptor(
        wire.VERSION + descriptor[4:] if (remote := descriptor.startswith(GPU_PREFIX)) else descriptor
    )
    return (0, ONE_END, BOTH_ENDS)[_is_on_gpu(work) + remote]
