"""How two processes of one user meet: the connector hands the listener its sockets and the ring, with the secret."""

import errno
import hmac
import os
import secrets
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import NamedTuple

from netdev import Closed, DeadlineExceeded, InvalidArgument
from netdev.backend import CHECKPOINT_S, Acceptor, Channel, checkpoint
from netdev_shm.ring import new_ring
from netdev_socket.channel import SocketChannel
from netdev_socket.reactor import IN, Reactor
from netdev_socket.stream import NO_SIGNAL

_VERSION = b"nds2"
_ADDRESS = struct.Struct("4s8s16s")  # version, the socket's name, secret
_CREDENTIALS = struct.Struct("iII")
_DESCRIPTORS = 4  # in a hello: three sockets and the ring
_ACCEPTED, _NO_DESCRIPTORS = b"\x06", b"\x15"
_HANDSHAKE_S = 10.0
_RETRY_S = 0.1
MAX_HANDSHAKES = 512
MAX_UNACCEPTED = 16_384
NewSocket = Callable[[socket.socket], socket.socket]  # prepares a socket, and returns it


class Ends(NamedTuple):
    """One end of a connection."""

    messages: socket.socket
    our_rma: socket.socket
    their_rma: socket.socket
    side: socket.socket
    ring: int
    peer_pid: int  # 0 if it is in another pid namespace
    connector: bool


def _peer_of(sock: socket.socket) -> int:
    """Return the pid of the other end, or raise PermissionError if it is another user's."""
    pid, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid != os.geteuid():
        raise PermissionError(errno.EACCES, f"the other process belongs to user {uid}, and this one to {os.geteuid()}")
    return int(pid)


def _abstract(name: bytes) -> str:
    return f"\0netdev-{name.hex()}"


def _file(directory: Path, name: bytes) -> Path:
    return directory / f"netdev-{name.hex()}.sock"


def connect(address: bytes, directory: Path | None, prepare: NewSocket, deadline: float) -> Ends:
    """Raise TimeoutError, or another OSError that says why it failed."""
    if len(address) != _ADDRESS.size or not address.startswith(_VERSION):
        raise InvalidArgument("this is not a shm listener's address; pass the peer's listener.address unchanged")
    _, name, _ = _ADDRESS.unpack(address)
    with ExitStack() as ours, ExitStack() as theirs:
        first = ours.enter_context(prepare(socket.socket(socket.AF_UNIX)))
        in_folder = directory and _file(directory, name).exists()
        _reach(first, os.fspath(_file(directory, name)) if directory and in_folder else _abstract(name), deadline)
        pid, kept, given = _peer_of(first), [], []
        for _ in range(3):
            near, far = socket.socketpair()
            given.append(theirs.enter_context(far).fileno())
            kept.append(ours.enter_context(prepare(near)))
        ours.callback(os.close, ring := new_ring())
        socket.send_fds(first, [address], [*given, ring], NO_SIGNAL)
        theirs.close()
        poller = select.poll()
        poller.register(first, IN)
        while not poller.poll(1000 * min(max(deadline - monotonic(), 1e-3), CHECKPOINT_S)):
            _pause(deadline, 0)
        if (answer := first.recv(1)) == _NO_DESCRIPTORS:
            raise OSError(errno.EMFILE, "the listener's process has too many open files")
        if answer != _ACCEPTED:
            raise ConnectionResetError
        ours.pop_all()
        return Ends(kept[0], first, kept[1], kept[2], ring, pid, True)


def _reach(sock: socket.socket, where: str, deadline: float) -> None:
    while True:
        try:
            return sock.connect(where)
        except BlockingIOError:  # the listener's backlog is full
            _pause(deadline, CHECKPOINT_S / 10)


def _pause(deadline: float, seconds: float) -> None:
    if monotonic() >= deadline:
        raise TimeoutError
    checkpoint()
    sleep(seconds)


def remove_stale_files(directory: Path) -> None:
    """Remove the socket files of listeners that were killed."""
    for path in directory.glob("netdev-*.sock"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if path.is_socket() and probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:
                path.unlink()


@dataclass
class _Pending:
    pid: int
    deadline: float


class ShmAcceptor(Acceptor):
    def __init__(
        self,
        reactor: Reactor,
        directory: Path | None,
        prepare: NewSocket,
        make_channel: Callable[[Ends], SocketChannel],
    ) -> None:
        name = secrets.token_bytes(8)
        self.address = _ADDRESS.pack(_VERSION, name, secrets.token_bytes(16))
        self._reactor, self._prepare, self._make_channel = reactor, prepare, make_channel
        self._changed = threading.Condition()  # guards all that follows
        self._pending: dict[socket.socket, _Pending] = {}  # oldest first
        self._channels: deque[SocketChannel] = deque()
        self._closed = self._timer_set = False
        with ExitStack() as stack:
            self._listen(stack, _abstract(name))
            if directory:
                # It gets its name once it listens, so that no other process takes it for a stale one.
                path = _file(directory, name)
                stack.callback((draft := path.with_suffix(".new")).unlink, missing_ok=True)
                self._listen(stack, os.fspath(draft))
                draft.chmod(0o600)
                stack.callback(draft.rename(path).unlink, missing_ok=True)
            self._resources = stack.pop_all()

    def accept(self, timeout_s: float) -> Channel:
        deadline = monotonic() + timeout_s
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._channels or self._closed, deadline - monotonic()):
                    raise DeadlineExceeded("no peer connected over shm")
                if self._closed:
                    raise Closed("the shm listener was closed")
                channel = self._channels.popleft()
            if not channel.was_given_up():
                return channel
            channel.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._resources.close()
            for sock in list(self._pending):
                self._drop(sock)
            self._changed.notify_all()
        while self._channels:
            self._channels.popleft().close()

    def _listen(self, stack: ExitStack, where: str) -> None:
        sock = stack.enter_context(self._prepare(socket.socket(socket.AF_UNIX)))
        sock.bind(where)
        sock.listen(socket.SOMAXCONN)
        stack.callback(sock.shutdown, socket.SHUT_RDWR)  # stops it listening even where a forked child holds a copy
        stack.callback(self._reactor.unwatch, sock.fileno(), IN)
        self._watch(sock)

    def _watch(self, listener: socket.socket) -> None:
        with self._changed:
            if not self._closed:
                self._reactor.watch(listener.fileno(), IN, partial(self._accept_socket, listener))

    def _accept_socket(self, listener: socket.socket) -> None:
        with self._changed:
            if self._closed:
                return
            try:
                sock = self._prepare(listener.accept()[0])
            except BlockingIOError:
                return
            except OSError as error:
                self._reactor.warn("cannot accept: %s (see ulimit -n)", error.strerror)
                self._reactor.unwatch(listener.fileno(), IN)  # it stays readable, so do not spin on it
                self._reactor.call_later(_RETRY_S, partial(self._watch, listener))
                return
            try:
                pid = _peer_of(sock)
            except OSError as error:
                self._reactor.warn("refused a connection because %s", error.strerror)
                sock.close()
                return
            if len(self._pending) >= MAX_HANDSHAKES:
                self._drop(next(iter(self._pending)))
            self._pending[sock] = _Pending(pid, monotonic() + _HANDSHAKE_S)
            self._reactor.watch(sock.fileno(), IN, partial(self._read_hello, sock))
            if not self._timer_set:
                self._expire()

    def _read_hello(self, sock: socket.socket) -> None:
        with self._changed, ExitStack() as stack, suppress(OSError):
            if sock not in self._pending:
                return
            stack.callback(self._drop, sock)
            try:
                hello, fds = _receive(sock, stack)
            except BlockingIOError:  # the event was for a closed socket that had this descriptor's number
                stack.pop_all()
                return
            if not hello:
                return
            if not hmac.compare_digest(hello, self.address) or len(self._channels) >= MAX_UNACCEPTED:
                self._reactor.warn("refused a connection because %s", "its secret is wrong, or too many are waiting")
            elif len(fds) < _DESCRIPTORS:
                self._reactor.warn("cannot accept: %s (see ulimit -n)", "too many files are open")
                sock.send(_NO_DESCRIPTORS, NO_SIGNAL)
            else:
                sockets = [socket.socket(fileno=fd) for fd in fds[:3]]
                for each in sockets:
                    stack.callback(each.detach)  # the descriptors are closed as numbers
                sock.send(_ACCEPTED, NO_SIGNAL)  # fails if the connector has given up
                stack.pop_all()
                self._reactor.unwatch(sock.fileno(), IN)
                messages, our_rma, side = map(self._prepare, sockets)
                ends = Ends(messages, our_rma, sock, side, fds[3], self._pending.pop(sock).pid, False)
                self._channels.append(self._make_channel(ends))
                self._changed.notify()

    def _expire(self) -> None:
        with self._changed:
            for sock in [sock for sock, pending in self._pending.items() if pending.deadline <= monotonic()]:
                self._drop(sock)
            self._timer_set = bool(self._pending)
            if self._timer_set:
                self._reactor.call_later(_HANDSHAKE_S / 4, self._expire)

    def _drop(self, sock: socket.socket) -> None:
        del self._pending[sock]
        self._reactor.unwatch(sock.fileno(), IN)
        sock.close()


def _receive(sock: socket.socket, stack: ExitStack) -> tuple[bytes, list[int]]:
    """Not ``socket.recv_fds``, which drops its flags, so that a program that is started meanwhile inherits them."""
    space = socket.CMSG_LEN(4 * _DESCRIPTORS)
    hello, extras, _, _ = sock.recvmsg(_ADDRESS.size, space, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, kind, data in extras if kind == socket.SCM_RIGHTS for (fd,) in struct.iter_unpack("i", data)]
    for fd in fds:
        stack.callback(os.close, fd)
    return hello, fds
