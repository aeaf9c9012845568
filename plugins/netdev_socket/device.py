"""One address of one interface, opened."""

import errno
import itertools
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from time import monotonic
from typing import Any
from weakref import WeakSet

from netdev import Access, ConnectFailed, DeadlineExceeded, DeviceError
from netdev.backend import Acceptor, Capabilities, Channel, CompletionQueue, Device, Memory, Registration
from netdev.model import Address
from netdev_socket import wire
from netdev_socket.acceptor import Lanes, SocketAcceptor
from netdev_socket.channel import SocketChannel
from netdev_socket.monitor import is_running
from netdev_socket.reactor import Reactor
from netdev_socket.regions import Regions, SocketRegistration
from netdev_socket.stream import NO_SIGNAL
from netdev_socket.wire import Lane

_IP_BIND_ADDRESS_NO_PORT = 24  # choose the port at connect, where it need only be unique for that peer
_STREAM_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # A host that vanishes from an idle connection is noticed in about half a minute.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5),
)
_HINTS = {
    errno.EMFILE: "; a connection takes three descriptors, so raise ulimit -n",
    errno.ECONNREFUSED: "; the listener is closed, or a firewall is in the way",
    errno.EADDRNOTAVAIL: "; the interface no longer has this address, or IPv6 is still checking it for duplicates",
}


def _explain(error: OSError) -> str:
    return f"{error.strerror}{_HINTS.get(error.errno or 0, '')}"


def _skip_pacing_within_host(sock: socket.socket) -> None:
    """With no network to share, BBR's pacing only delays. Every kernel has Reno, which does not pace."""
    with suppress(OSError):
        if (peer := sock.getpeername()[0]) == sock.getsockname()[0] or ip_address(peer).is_loopback:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class SocketDevice(Device):
    def __init__(self, name: str, index: int, ip: Address, capabilities: Capabilities, handshake_s: float) -> None:
        self.name = name
        self.capabilities = capabilities
        self._index = index
        self._ip = ip_address(ip.packed)  # without its scope
        self._handshake_s = handshake_s
        self._regions = Regions()
        self._token_ids = itertools.count()
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()
        self._reactor: Reactor | None = None
        with self._binding():
            self._bound_socket().close()

    @property
    def is_valid(self) -> bool:
        try:
            socket.if_indextoname(self._index)
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENODEV)
        return True

    @property
    def is_up(self) -> bool:
        try:
            with self._bound_socket(connecting=True) as sock:
                return is_running(sock, self._index)
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENODEV, errno.EADDRNOTAVAIL)

    def allocate_token(self) -> int:
        return next(self._token_ids) % 0xFFFF_FFFF + 1

    def register(self, memory: Memory, access: Access, token_id: int | None) -> Registration:
        assert memory.view is not None
        assert token_id is not None
        return SocketRegistration(self._regions, memory.view, access, token_id)

    def listen(self, queue: CompletionQueue) -> Acceptor:
        def make_channel(peer: str, lanes: Lanes) -> Channel:
            return self._channel(peer, lanes, Lane.LISTENER_ACCESSES, Lane.CALLER_ACCESSES, queue)

        with self._binding(), ExitStack() as stack:
            sock = stack.enter_context(self._bound_socket())
            sock.listen(socket.SOMAXCONN)
            acceptor = SocketAcceptor(sock, self._ip, self._service(), self._handshake_s, make_channel, self._adopt)
            stack.pop_all()
            return acceptor

    def connect(self, address: bytes, queue: CompletionQueue, timeout_s: float) -> Channel:
        target = wire.ListenerAddress.unpack(address)
        what = f"cannot connect from {self._ip} ({self.name}) to {target}"
        if target.ip.version != self._ip.version:
            raise ConnectFailed(f"{what}: one is IPv4 and the other IPv6")
        try:
            with ExitStack() as stack:
                lanes = {lane: stack.enter_context(self._bound_socket(connecting=True)) for lane in Lane}
                self._greet(lanes, target, monotonic() + timeout_s)
                channel = self._channel(str(target), lanes, Lane.CALLER_ACCESSES, Lane.LISTENER_ACCESSES, queue)
                stack.pop_all()
                return channel
        except TimeoutError:
            raise DeadlineExceeded(f"{what}: no answer within {timeout_s:g} s") from None
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise ConnectFailed(
                f"{what}: turned down; the secret is wrong, or the listener closed or is full"
            ) from None
        except OSError as error:
            raise ConnectFailed(f"{what}: {_explain(error)}") from error

    def abandon(self) -> None:
        # Left open, these copies would hide the parent's death from its peers.
        for sock in list(self._sockets):
            sock.close()
        if self._reactor:
            self._reactor.abandon()

    def close(self) -> None:
        if self._reactor:
            self._reactor.close()

    def _service(self) -> Reactor:
        with self._lock:
            self._reactor = self._reactor or Reactor(self.name)
            return self._reactor

    def _channel(self, peer: str, lanes: Lanes, ours: Lane, theirs: Lane, queue: CompletionQueue) -> Channel:
        for sock in lanes.values():
            _skip_pacing_within_host(sock)
        return SocketChannel(
            peer, lanes[Lane.MESSAGES], lanes[ours], lanes[theirs], self._service(), self._regions, queue
        )

    def _greet(self, lanes: Lanes, target: wire.ListenerAddress, deadline: float) -> None:
        def timed(sock: socket.socket) -> socket.socket:
            sock.settimeout(max(deadline - monotonic(), 1e-3))
            return sock

        identity = secrets.token_bytes(wire.SECRET_BYTES)
        for lane, sock in lanes.items():
            timed(sock).connect(self._endpoint(target.ip, target.port))
            timed(sock).sendall(wire.HELLO.pack(wire.VERSION, target.secret, identity, lane), NO_SIGNAL)
        if timed(lanes[Lane.MESSAGES]).recv(1) != wire.WELCOME:
            raise EOFError
        for sock in lanes.values():
            sock.setblocking(False)

    def _endpoint(self, ip: Address, port: int) -> tuple[Any, ...]:
        # A link-local peer is on this device's link.
        return (str(ip), port) if ip.version == 4 else (str(ip), port, 0, self._index if ip.is_link_local else 0)

    def _bound_socket(self, connecting: bool = False) -> socket.socket:
        with ExitStack() as stack:
            sock = stack.enter_context(socket.socket(socket.AF_INET if self._ip.version == 4 else socket.AF_INET6))
            self._adopt(sock)
            if connecting:
                sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            sock.bind(self._endpoint(self._ip, 0))
            stack.pop_all()
            return sock

    def _adopt(self, sock: socket.socket) -> None:
        self._sockets.add(sock)
        sock.setblocking(False)
        for option in _STREAM_OPTIONS:
            sock.setsockopt(*option)

    @contextmanager
    def _binding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeviceError(f"cannot use {self._ip} on {self.name}: {_explain(error)}") from error
