"""A netdev backend to copy from: messages between the processes of one host, over Unix sockets.

It is as plain as the contract allows: a thread for each direction of a connection, and no one-sided access.
"""

import queue
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

import netdev
from netdev.backend import Acceptor, Backend, Capabilities, Channel, CompletionQueue, Device, Work, hookimpl

PREFIX = b"\0netdev-example-"  # an abstract socket: there is no file to remove, and any local user may connect
HEADER = struct.Struct("<Q")


class UnixChannel(Channel):
    peer = "a local process"

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._error: netdev.NetDevError | None = None
        self._lock = threading.Lock()  # nothing is queued behind the None that stops a thread
        self._sends: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._receives: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        jobs = ((self._sends, self._send), (self._receives, self._receive))
        self._threads = [threading.Thread(target=self._run, args=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def post_send(self, work: Work) -> None:
        self._post(self._sends, work)

    def post_recv(self, work: Work) -> None:
        self._post(self._receives, work)

    def close(self) -> None:
        with self._lock:
            self._break(netdev.Closed("the connection was closed"))
            self._sends.put(None)
            self._receives.put(None)
        for thread in self._threads:
            thread.join(10)
        self._socket.close()

    def _post(self, line: queue.SimpleQueue[Work | None], work: Work) -> None:
        with self._lock:
            if self._error:
                work.fail(self._error)
            else:
                line.put(work)

    def _run(self, line: queue.SimpleQueue[Work | None], move: Callable[[Work], int]) -> None:
        while work := line.get():
            try:
                work.finish(move(work))
            except netdev.MessageTooLong as error:
                self._break(netdev.ConnectionBroken(str(error)))
                work.fail(error)
            except (EOFError, OSError):
                work.fail(self._error or netdev.ConnectionBroken("the peer has left"))

    def _send(self, work: Work) -> int:
        self._socket.sendall(HEADER.pack(work.size))
        self._socket.sendall(work.buffer)
        return work.size

    def _receive(self, work: Work) -> int:
        self._fill(header := memoryview(bytearray(HEADER.size)))
        size: int = HEADER.unpack(header)[0]
        if size > work.size:
            raise netdev.MessageTooLong(f"a message of {size} bytes does not fit a buffer of {work.size}")
        self._fill(work.buffer[:size])
        return size

    def _fill(self, view: memoryview) -> None:
        while view:
            if self._error or not (count := self._socket.recv_into(view)):
                raise EOFError
            view = view[count:]

    def _break(self, error: netdev.NetDevError) -> None:
        self._error = self._error or error
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes both threads, and tells the peer


class UnixAcceptor(Acceptor):
    def __init__(self) -> None:
        self.address = PREFIX + secrets.token_hex(16).encode()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.address)
        self._socket.listen()  # the kernel completes connections, so peers need not wait for accept

    def accept(self, timeout_s: float) -> Channel:
        try:
            self._socket.settimeout(timeout_s)
            return UnixChannel(self._socket.accept()[0])
        except (TimeoutError, BlockingIOError):
            raise netdev.DeadlineExceeded(f"nobody connected within {timeout_s:g} s") from None
        except OSError as error:
            raise netdev.Closed("the listener was closed") from error

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is in accept
        self._socket.close()


class UnixDevice(Device):
    def __init__(self, name: str) -> None:
        self.name = name
        self.capabilities = ExampleBackend.capabilities

    def listen(self, queue: CompletionQueue) -> Acceptor:
        return UnixAcceptor()

    def connect(self, address: bytes, queue: CompletionQueue, timeout_s: float) -> Channel:
        if not address.startswith(PREFIX):
            raise netdev.InvalidArgument("this is not the address of an example listener")
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(timeout_s)
            sock.connect(address)
        except OSError as error:
            sock.close()
            raise netdev.ConnectFailed(f"{self.name}: {error}") from error
        sock.settimeout(None)
        return UnixChannel(sock)

    def close(self) -> None:
        """The core has closed the listeners and channels, and this device holds nothing else."""


class ExampleBackend(Backend):
    capabilities = Capabilities(
        protocols=frozenset({netdev.Protocol.HCCS_PCIE}),
        port_types=frozenset({netdev.PortType.P2P}),
    )

    def open(self, info: netdev.NetDevInfo) -> Device:
        return UnixDevice(f"unix{info.dev_id}")


@hookimpl
def netdev_backend() -> type[Backend]:
    return ExampleBackend
