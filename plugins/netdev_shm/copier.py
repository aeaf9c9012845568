"""Moves the large payloads of one connection in chunks, in the place of the socket backend's stripes. See wire.py."""

import errno
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from netdev import Unsupported
from netdev.backend import release_if_held
from netdev_shm import copies
from netdev_shm.chunks import (
    INLINE_BYTES,
    MAX_PULL_BYTES,
    MIN_PULL_BYTES,
    Chunk,
    DirectAccess,
    LargePayload,
    protocol_error,
)
from netdev_shm.ring import Ring
from netdev_shm.sink import Sink
from netdev_shm.source import Source
from netdev_shm.wire import BOTH_ENDS, FRAME, SLOT_BYTES, SLOTS, WINDOW, Step
from netdev_shm.workers import Workers
from netdev_socket import wire
from netdev_socket.linger import unacknowledged
from netdev_socket.progress import StreamDriver
from netdev_socket.reactor import IN, Reactor
from netdev_socket.rma_initiator import Outcome
from netdev_socket.rma_target import RmaTarget
from netdev_socket.stream import NO_SIGNAL, Payload
from netdev_socket.stripes import Transfer

if TYPE_CHECKING:
    from netdev_shm.direct import GpuPeer

T = TypeVar("T")
LEAST_BYTES = 256 << 10  # a smaller payload is faster through the connection's own sockets
BUFFERED_BYTES = 2 << 20  # a message below this size does not wait for its receive, as on TCP
_EXCHANGE_BYTES = 16 << 20  # the most that is copied under the lock for want of a free core
_KINDS = (wire.MESSAGE_TAG, wire.WRITE, wire.READ)  # each has a queue in each direction
_PROBED = copies.iovec_of(memoryview(os.urandom(4)))


def _is_open(fd: int) -> bool:
    (poller := select.poll()).register(fd, 0)  # a hang-up is always reported
    return not poller.poll(0)


class Copier:
    least: float = LEAST_BYTES
    holds_send = False
    ends = wire.Ends(None, 1)

    def __init__(
        self,
        side: socket.socket,
        ring: int,
        connector: bool,
        peer_pid: int | None,
        reactor: Reactor,
        workers: Workers,
        cleaner: Workers,
        on_fallback: Callable[[str, str], None],
    ) -> None:
        """Take over the socket and the ring's descriptor. A ``peer_pid`` of None forbids pulling, and 0 is unknown."""
        self._side, self._fd, self.ring, self.peer_pid = side, side.fileno(), Ring(ring), peer_pid
        self._reactor, self._workers, self._on_fallback = reactor, workers, on_fallback
        self._lock = threading.RLock()  # guards all that follows. No driver is run under it
        queues = range(len(_KINDS))
        self._sources = [Source(self, queue, (connector * len(_KINDS) + queue) * WINDOW) for queue in queues]
        self._sinks = [Sink(self, queue) for queue in queues]
        self._peer_pulls = self._we_pull = False
        self.peer_maps = self.we_map = True  # until the first DECLINE
        self._gpu: GpuPeer | None = None
        self._connector, self._cleaner = connector, cleaner
        self._forgotten: deque[int] = deque()  # our regions that the peer has yet to be told of
        self.error: Exception | None = None  # why the side socket has ended
        self._ended: list[Transfer] = []  # those whose drivers have yet to be told
        self._probed = self._watched = False
        with self._lock:
            self.send(Step.PROBE, 0, 1, _PROBED.size, 0 if peer_pid is None else _PROBED.address)
            self._advance()

    def count(self, kind: int, size: int, driver: StreamDriver) -> int:
        """A buffered message takes the least time through the socket, if that has room for it."""
        if kind != wire.MESSAGE_TAG or size >= BUFFERED_BYTES:
            return 1
        room = driver.socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) - unacknowledged(driver.socket)
        return int(size + size // 8 > room)  # the kernel counts its own structures too

    def start(self, kind: int, ours: bool, payload: Payload, moved: Sequence[int], driver: StreamDriver) -> Transfer:
        size, queue = len(payload), _KINDS.index(kind)
        transfer = Transfer(size - moved[0], driver.progress_and_watch, self._catch_up)
        item = LargePayload(transfer, payload[moved[0] :], size, len(moved) == BOTH_ENDS)

        def add() -> None:
            if item.both_on_gpus and isinstance(driver, RmaTarget):
                item.rest.exported.add_peer(self)
                self._gpu_peer().grants.grant(item.rest.exported, driver.messages_delivered)
            if ours == (kind == wire.READ):
                self._sinks[queue].payload = item
            elif size:
                if self._peer_pulls and not item.on_gpu and (kind != wire.MESSAGE_TAG or size >= BUFFERED_BYTES):
                    share = size if size <= INLINE_BYTES else -(-size // self._workers.most)
                    item.pull_bytes = min(max(share, MIN_PULL_BYTES), MAX_PULL_BYTES)
                self._sources[queue].payloads.append(item)

        self._in_driver(add, transfer)
        return transfer

    def stop(self, kind: int, ours: bool) -> list[int]:
        def stop() -> list[int]:
            if self._gpu and kind != wire.MESSAGE_TAG:
                if ours:
                    self._gpu.direct.close()
                else:
                    self._gpu.grants.revoke()
            if ours == (kind == wire.READ):
                return self._sinks[_KINDS.index(kind)].stop()
            source = self._sources[_KINDS.index(kind)]
            if source.awaits_answers or source.unsent:
                self.shut_down(socket.SHUT_RDWR)
                self._read_frames(to_the_end=True)
                source.fail(self.error or EOFError())
            return []

        return self._in_driver(stop)

    def hear(self, note: wire.Note) -> None:
        raise OSError(errno.EPROTO, "the peer sent a note that only TCP has")

    def shut_down(self, how: int) -> None:
        with suppress(OSError):
            self._side.shutdown(how)

    def close(self) -> None:
        with self._lock:
            if self._side.fileno() >= 0:
                self.shut_down(socket.SHUT_RDWR)
                self._fail_all(EOFError())
                for sink in self._sinks:
                    sink.stop()
                if self._gpu:
                    self._gpu.close()
                self.abandon()

    def abandon(self) -> None:
        if self._side.fileno() >= 0:
            self._side.close()
            self.ring.close()

    def _in_driver(self, call: Callable[[], T], own: Transfer | None = None) -> T:
        """Make progress around a driver's call. Other drivers are told later, as this one may be among them."""
        # Not a context manager: a Ctrl-C in contextlib's code would leave the lock held while its exception lives.
        try:
            with self._lock:
                try:
                    self._read_frames()
                    result = call()
                    ended = self._advance()
                except BaseException:  # the queues may be half updated, so no thread may advance them again
                    self._fail_all(OSError(errno.EINTR, "a large transfer was interrupted"))
                    raise
        except BaseException:
            release_if_held(self._lock)
            raise
        for transfer in ended:
            if transfer is not own:
                self._reactor.call_soon(transfer.on_ended)
        return result

    def _fail_all(self, error: Exception) -> None:
        self.end(error)
        for source, sink in zip(self._sources, self._sinks, strict=True):
            source.fail(error)
            if sink.payload:
                self.fail(sink.payload.transfer, error)

    def _catch_up(self, transfer: Transfer) -> None:
        self._in_driver(lambda: None, transfer)

    def _progress(self) -> None:
        with self._lock:
            self._read_frames()
            ended = self._advance()
        for transfer in ended:
            transfer.on_ended()

    def _advance(self) -> list[Transfer]:
        for source, sink in zip(self._sources, self._sinks, strict=True):
            if source.payloads or source.unsent or source.unacknowledged:
                source.advance()
            if sink.payload and sink.payload.transfer.parts_left and not sink.payload.transfer.error:
                sink.advance(sink.payload)
        if (wanted := self._awaits_frames()) != self._watched and not self.error:
            self._watched = wanted
            self._reactor.watch(self._fd, IN, self._progress) if wanted else self._reactor.unwatch(self._fd, IN)
        ended, self._ended = self._ended, []
        return ended

    def _awaits_frames(self) -> bool:
        """Frames that nobody waits for are read by the next call, which spares the reactor a wake-up for each."""
        return (
            not self._probed
            or (self._gpu is not None and bool(self._gpu.mappings))
            or any(each.awaits_answers for each in self._sources)
            or any(each.awaits_chunks for each in self._sinks)
        )

    def copy_mapped(self, slot: int, payload: LargePayload) -> bool:
        """Return whether the payload was copied. That takes a GPU less time than handing it to another thread."""
        if self.we_map:
            try:
                self._gpu_peer().mappings.copy(self.ring, slot, payload.rest)
            except Unsupported as error:
                self.we_map = False
                self._on_fallback("transfers between GPUs", str(error))
        return self.we_map

    def copy_directly(self, access: DirectAccess, messages: int) -> Outcome:
        peer = self._gpu_peer()
        if peer.direct.copying:
            return peer.direct.poll()
        started = self._in_driver(
            lambda: self.we_map and self.peer_maps and not self.error and peer.direct.start(access, messages)
        )
        return Outcome.UNDER_WAY if started else Outcome.FOR_THE_TARGET

    def revoke(self) -> None:
        """Let the peer copy no more by itself, until it is granted a region again."""
        with self._lock:
            if self._gpu:
                self._gpu.grants.revoke()

    def _gpu_peer(self) -> "GpuPeer":
        if self._gpu is None:
            from netdev_shm.direct import GpuPeer

            made = GpuPeer(self.ring, self._connector, self._cleaner, partial(_is_open, self._fd))
            self._gpu = self._gpu or made
        return self._gpu

    def forget_soon(self, number: int) -> None:
        if not self.error:
            self._forgotten.append(number)
            self._reactor.call_soon(self._send_forgotten)

    def _send_forgotten(self) -> None:
        with self._lock:
            while self._forgotten and not self.error:
                if unacknowledged(self._side) > 64 << 10:  # the rest of the socket's buffer is for the chunks
                    self._reactor.call_later(0.1, self._send_forgotten)
                    return
                self.send(Step.FORGET, 0, 0, 0, self._forgotten.popleft())

    def copy(self, chunk: Chunk, payload: LargePayload) -> None:
        def job() -> None:
            chunk.run()
            self._progress()

        # While the peer has a message of ours to copy, more threads on two cores would only take turns.
        no_core_is_free = self._workers.most <= 2 and self._sources[_KINDS.index(wire.MESSAGE_TAG)].awaits_answers
        if payload.size <= (_EXCHANGE_BYTES if no_core_is_free else INLINE_BYTES):
            chunk.run()
        else:
            self._workers.submit(job)

    def count_moved(self, chunk: Chunk) -> None:
        chunk.memory = chunk.mapped = None
        chunk.transfer.parts_left -= chunk.size
        if not chunk.transfer.parts_left:
            self._ended.append(chunk.transfer)

    def fail(self, transfer: Transfer, error: Exception) -> None:
        if transfer.parts_left and not transfer.error:
            transfer.error = error
            self._ended.append(transfer)

    def send(self, *frame: int) -> bool:
        try:
            self._side.send(FRAME.pack(*frame), NO_SIGNAL)
        except OSError as error:
            self._read_frames(to_the_end=True)  # the peer's last ones
            self.end(error)
            return False
        return True

    def _read_frames(self, *, to_the_end: bool = False) -> None:
        while not self.error:
            try:
                data = self._side.recv(256 * FRAME.size)
                if not data:
                    raise EOFError
                if len(data) % FRAME.size:
                    raise protocol_error()
                for frame in FRAME.iter_unpack(data):
                    self._on_frame(frame)
                if len(data) < 256 * FRAME.size and not to_the_end:
                    return
            except BlockingIOError:
                return
            except (EOFError, OSError) as error:
                self.end(error.with_traceback(None))

    def _on_frame(self, frame: tuple[int, ...]) -> None:
        step, queue, ranges, size, where = frame
        if queue >= len(_KINDS) or ranges > copies.MAX_RANGES:
            raise protocol_error()
        source, sink = self._sources[queue], self._sinks[queue]
        in_ring = where < SLOTS and (step == Step.MAPPED or (step == Step.RING and size <= SLOT_BYTES))
        announces = in_ring or (step == Step.PULL and self._we_pull)
        if step in (Step.ACK, Step.DECLINE) and source.unacknowledged:
            source.on_answer(declined=step == Step.DECLINE)
        elif announces and size and len(sink.frames) < WINDOW:
            sink.frames.append(frame)
        elif step == Step.FORGET:
            if self._gpu:
                self._gpu.mappings.forget(where)
        elif step == Step.PROBE:
            self._probe(where)
        elif step == Step.CAN_PULL:
            self._peer_pulls = True
        else:
            raise protocol_error()

    def _probe(self, address: int) -> None:
        self._probed = True
        if not address:  # the peer does without cross-memory copies
            return
        if self.peer_pid == 0:
            self._on_fallback("large transfers", "only a shared pid namespace allows copies between processes")
        elif self.peer_pid and not self._we_pull:
            try:
                copies.read_process(self.peer_pid, address, 1, copies.iovec_of(memoryview(bytearray(_PROBED.size))))
            except OSError as error:
                hint = "see kernel.yama.ptrace_scope, and the container's CAP_SYS_PTRACE"
                self._on_fallback("large transfers", f"{error.strerror}; {hint}")
            else:
                self._we_pull = self.send(Step.CAN_PULL, 0, 0, 0, 0)

    def end(self, error: Exception) -> None:
        if not self.error:
            self.error = error
            self._reactor.unwatch(self._fd, IN)
            self.shut_down(socket.SHUT_RDWR)
