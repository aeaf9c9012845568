"""One end of a connection: four stream drivers on three sockets, and any stripes, which fail and close together."""

import math
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from netdev import Closed, NetDevError
from netdev.backend import CHECKPOINT_S, Block, Channel, Work
from netdev_socket import wire
from netdev_socket.linger import Linger, discard_input, unacknowledged
from netdev_socket.reactor import Reactor, log
from netdev_socket.recv import Receiver
from netdev_socket.rma_initiator import RmaInitiator
from netdev_socket.rma_target import Regions, RmaTarget
from netdev_socket.send import Sender
from netdev_socket.stripes import Mover


class SocketChannel(Channel):
    def __init__(
        self,
        peer: str,
        sockets: Sequence[socket.socket],
        reactor: Reactor,
        linger: Linger,
        regions: Regions,
        striping: Mover,
        waiter_drives: bool,
        on_released: Callable[["SocketChannel"], object],
    ) -> None:
        self.peer, self.reactor, self.waiter_drives = peer, reactor, waiter_drives
        self._linger = linger
        self._striping = striping
        self._on_released = on_released
        self._cause: NetDevError | None = None  # why this end broke or closed the connection
        self._was_reset = self._release_scheduled = False
        self._lock = threading.RLock()  # guards _sockets, which the program and the reactor may both release
        messages, our_rma, their_rma = self._sockets = sockets
        self.initiator = RmaInitiator(our_rma, self, striping)
        self._sender = Sender(messages, self, self.initiator, striping)
        self.initiator.on_ended = self._sender.resume
        self._receiver = Receiver(messages, self, striping)
        self._target = RmaTarget(their_rma, self, self._receiver, regions, striping)
        self._drivers = (self._sender, self._receiver, self.initiator, self._target)
        # Binding these directly saves one call for each message.
        vars(self).update(inject=self._sender.inject, post_send=self._sender.post, post_recv=self._receiver.post)

    @property
    def has_messages(self) -> bool:  # type: ignore[override]
        return self._receiver.error is None

    @property
    def has_unacknowledged_sends(self) -> bool:
        with self._lock:
            return bool(self._sockets) and unacknowledged(self._sender.socket) > 0

    def serve_peer(self) -> None:
        """Serve the peer's accesses from now on, and notice if it has gone."""
        self._target.progress_and_watch()

    def was_given_up(self) -> bool:
        """Return whether the peer's ``connect`` failed after all, which it signals with a reset."""
        self.serve_peer()
        if self._was_reset:
            self._receiver.progress_and_watch()
        return self._was_reset and not self.has_messages

    def post_send(self, work: Work) -> None:
        self._sender.post(work)

    def post_recv(self, work: Work) -> None:
        self._receiver.post(work)

    def post_write(self, work: Work, descriptor: bytes, offset: int) -> None:
        self.initiator.post(work, wire.WRITE, descriptor, offset)

    def post_read(self, work: Work, descriptor: bytes, offset: int) -> None:
        self.initiator.post(work, wire.READ, descriptor, offset)

    def post_batch(self, work: Work, writes: bool, descriptor: bytes, blocks: Sequence[Block]) -> None:
        self.initiator.post_batch(work, wire.WRITE if writes else wire.READ, descriptor, blocks)

    def cancel(self, work: Work) -> bool:
        return work.driver is self._receiver and self._receiver.cancel(work)

    def keep_to_one_stream(self) -> None:
        self._striping.least = math.inf

    def close(self) -> None:
        self._cause = self._target.error = Closed(f"the connection to {self.peer} was closed")
        try:
            self._target.close()  # first, so that nothing lands once a request has failed
        finally:
            for driver in self._drivers:
                driver.error = self._cause
            self._release()

    def stream_ended(self, error: NetDevError, cause: BaseException) -> None:
        """Stop sending and serving, but read on, so that the messages and replies that the peer sent are delivered."""
        self._log_if_idle(error)
        self._target.stop(error)
        self._was_reset |= self.error is None and isinstance(cause, ConnectionResetError)
        self._sender.error = self._sender.error or error
        self.error = self.error or error
        # After a timeout the other streams may never end by themselves.
        self._shut_down(socket.SHUT_WR if isinstance(cause, EOFError | ConnectionError) else socket.SHUT_RDWR)
        self._receiver.expect_end()

    def abort(self, error: NetDevError) -> None:
        """Break every stream. The peer may already have shut some down for this same cause, so it replaces theirs."""
        self._log_if_idle(error)
        self._target.stop(error)
        self.error = self._cause = self._cause or error
        for driver in self._drivers:
            driver.error = self._cause
        self._shut_down(socket.SHUT_RDWR)

    def fail_pending(self) -> None:
        for driver in self._drivers:
            if driver.error:
                driver.progress_and_watch()
        if self._receiver.error and not self._release_scheduled:
            self.reactor.call_soon(self._release_when_idle)
            self._release_scheduled = True

    def _release_when_idle(self) -> None:
        initiator = self.initiator
        if initiator.unanswered and not initiator.error:  # the peer's last replies may still be on their way
            self.reactor.call_later(CHECKPOINT_S, self._release_when_idle)
        elif self._sockets:
            initiator.error = initiator.error or self.error
            self._release()

    def _release(self) -> None:
        """Fail what is left and close the sockets. Every driver has its error."""
        messages = self._sender.socket
        with self._lock:
            for sock in self._sockets:
                with suppress(OSError):  # shutting down reads wakes waiters, but lets arriving bytes reset the stream
                    sock.shutdown(socket.SHUT_WR if sock is messages and unacknowledged(sock) else socket.SHUT_RDWR)
        try:
            for driver in self._drivers:
                driver.close()
        finally:
            self._striping.close()
            with self._lock:
                sockets, self._sockets = self._sockets, ()
                for sock in sockets[1:]:
                    with sock:
                        discard_input(sock)  # closing with unread bytes would reset the stream, and drop our replies
                if sockets:
                    self._linger.close_socket(messages, self.peer)
                    self._on_released(self)

    def _log_if_idle(self, error: NetDevError) -> None:
        """Log a break that fails no request. The core logs the others."""
        if not (self._sender.error or self._sender.sending or self._receiver.posted or self.initiator.unanswered):
            log.info("%s: the connection to %s ended with no request pending: %s", self.reactor.name, self.peer, error)

    def _shut_down(self, how: int) -> None:
        self._striping.shut_down(how)
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(how)
