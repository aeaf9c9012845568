"""An opened shm device."""

import errno
import itertools
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from weakref import ref

from netdev import Access, ConnectFailed, DeadlineExceeded, DeviceError
from netdev.backend import Acceptor, Capabilities, Channel, CompletionQueue, Device, Memory, Registration
from netdev_shm import handshake
from netdev_shm.channel import ShmChannel
from netdev_shm.copier import Copier
from netdev_shm.workers import Workers
from netdev_socket.channel import SocketChannel
from netdev_socket.cores import usable_cores
from netdev_socket.linger import Linger
from netdev_socket.reactor import Reactor
from netdev_socket.rma_target import Regions, SocketRegistration

log = logging.getLogger("netdev.shm")
_MOST_THREADS = 8  # more than this add no bandwidth
_SOCKET_BYTES = 1 << 20  # the kernel doubles it, after limiting it to net.core.wmem_max
_HINTS = {
    errno.EMFILE: "; a connection takes five descriptors, so raise ulimit -n",
    errno.ECONNREFUSED: (
        "; the listener is closed, is on another host, or is in another network namespace, which needs a shared "
        "options.shm.directory"
    ),
}


def _explain(error: OSError) -> str:
    return f"{error.strerror or error}{_HINTS.get(error.errno or 0, '')}"


class ShmDevice(Device):
    name = "shm"
    takes_segments = True

    def __init__(self, capabilities: Capabilities, cross_memory: bool, directory: Path | None) -> None:
        self.capabilities = capabilities
        self._cross_memory, self._directory = cross_memory, directory
        self._regions = Regions()
        self._token_ids = itertools.count()
        # Not a WeakSet, whose callback is Python code that would swallow a KeyboardInterrupt.
        self._sockets: set[ref[socket.socket]] = set()
        self._copiers: dict[SocketChannel, Copier] = {}  # of the channels that have their sockets
        self._lock = threading.Lock()  # guards the start of the reactor
        self._started: tuple[Reactor, Workers, Workers, Linger] | None = None
        self._warned: set[str] = set()

    def allocate_token(self) -> int:
        return next(self._token_ids) % 0xFFFF_FFFF + 1

    def register(self, memory: Memory, access: Access, token_id: int | None) -> Registration:
        assert token_id is not None
        if memory.view is None:
            from netdev_shm.gpu import GpuRegistration

            return GpuRegistration(self._regions, memory, access, token_id)
        return SocketRegistration(self._regions, memory.view, memory.segments, access, token_id)

    def listen(self, queue: CompletionQueue) -> Acceptor:
        with self._as_device_error():
            if self._directory:
                handshake.remove_stale_files(self._directory)
            return handshake.ShmAcceptor(
                self._start()[0], self._directory, self._prepare, partial(self._channel, queue)
            )

    def connect(self, address: bytes, queue: CompletionQueue, timeout_s: float) -> Channel:
        what = "cannot connect over shm"
        try:
            self._start()  # first, as it needs descriptors too
            return self._channel(
                queue, handshake.connect(address, self._directory, self._prepare, monotonic() + timeout_s)
            )
        except TimeoutError:
            why = "the listener's process may be stopped, or out of descriptors (see ulimit -n)"
            raise DeadlineExceeded(f"{what}: no answer within {timeout_s:g} s; {why}") from None
        except (BrokenPipeError, ConnectionResetError):
            raise ConnectFailed(f"{what}: rejected; the secret is wrong, or the listener is closed or full") from None
        except OSError as error:
            raise ConnectFailed(f"{what}: {_explain(error)}") from error

    def abandon(self) -> None:
        # If these copies stayed open, peers would not notice when the parent process exits.
        for copier in self._copiers.values():
            copier.abandon()
        for reference in list(self._sockets):
            if sock := reference():
                sock.close()
        if self._started:
            self._started[0].abandon()

    def close(self) -> None:
        for part in self._started or ():
            part.close()

    def _start(self) -> tuple[Reactor, Workers, Workers, Linger]:
        with self._lock:
            if self._started is None:
                reactor = Reactor(self.name)
                workers, cleaner = Workers(reactor, min(usable_cores(), _MOST_THREADS)), Workers(reactor, 1)
                self._started = reactor, workers, cleaner, Linger(reactor)
            return self._started

    def _channel(self, queue: CompletionQueue, ends: handshake.Ends) -> SocketChannel:
        reactor, workers, cleaner, linger = self._start()
        peer = f"process {ends.peer_pid}" if ends.peer_pid else "a process in another pid namespace"
        pid = ends.peer_pid if self._cross_memory else None
        on_fallback = partial(self._note_fallback, peer)
        copier = Copier(ends.side, ends.ring, ends.connector, pid, reactor, workers, cleaner, on_fallback)
        sockets = ends.messages, ends.our_rma, ends.their_rma
        channel = ShmChannel(
            peer, sockets, reactor, linger, self._regions, copier, queue.waiter_consumes, self._copiers.pop
        )
        self._copiers[channel] = copier
        channel.serve_peer()
        return channel

    def _note_fallback(self, peer: str, what: str, why: str) -> None:
        level = logging.INFO if what in self._warned else logging.WARNING
        self._warned.add(what)
        log.log(level, "%s from %s go through a ring in host memory, which is slower, because %s", what, peer, why)

    def _prepare(self, sock: socket.socket) -> socket.socket:
        self._sockets.add(ref(sock, self._sockets.discard))
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        return sock

    @contextmanager
    def _as_device_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f" in {self._directory}" if self._directory else ""
            raise DeviceError(f"cannot listen over shm{where}: {_explain(error)}") from error
