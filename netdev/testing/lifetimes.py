"""Checks of connecting, closing and dying."""

import os
import signal
import threading
import time

from netdev.model.enums import JfcMode
from netdev.model.errors import Closed, ConnectFailed, ConnectionBroken, DeadlineExceeded, InvalidArgument
from netdev.testing.messages import LARGE
from netdev.testing.suite import End, check, raises, require


@check(JfcMode.NORMAL)
def peers_connect_before_accept(end: End) -> None:
    listener = end.dev.listen()
    with raises(DeadlineExceeded):
        listener.accept(0.05)
    address = end.swap(listener.address)
    sends = [end.dev.connect(address).send(bytes([number])) for number in range(3)]
    end.swap()
    buffers = [bytearray(1) for _ in sends]
    receives = [listener.accept().recv(buffer) for buffer in buffers]
    listener.close()
    for request in sends + receives:
        request.wait()
    require(sorted(buffers) == [bytearray([number]) for number in range(3)], "the connections were mixed up")
    end.swap()


@check(JfcMode.NORMAL)
def only_an_open_listeners_address_connects(end: End) -> None:
    with end.dev.listen() as listener:
        address = listener.address
    address = end.swap(address)
    for malformed in (b"", b"not an address"):
        with raises(InvalidArgument):
            end.dev.connect(malformed)
    with raises(ConnectFailed):
        end.dev.connect(address)
    end.swap()


@check()
def closing_ends_work_in_flight_exactly_once(end: End) -> None:
    connection = end.connect()
    if end.leads:
        requests = [connection.recv(bytearray(8)), connection.send(bytes(4 * LARGE)), connection.send(b"next")]
        ended: list[object] = []
        for request in requests:
            request.add_done_callback(ended.append)
        end.dev.close()
        for request in requests:
            with raises(Closed):
                request.wait()
        require(len(ended) == 3 and set(ended) == set(requests), f"{len(ended)} callbacks ran for 3 requests")
        with raises(Closed):
            connection.send(b"x")
    end.swap()


@check()
def closing_wakes_other_threads(end: End) -> None:
    connection, listener = end.connect(), end.dev.listen()
    receive = connection.recv(bytearray(8))
    if end.leads:
        for resource, wait in ((listener, listener.accept), (connection, receive.wait)):
            closer = threading.Timer(0.05, resource.close)
            closer.start()
            with raises(Closed):
                wait()
            closer.join()
    end.swap()


@check()
def a_message_sent_before_close_arrives(end: End) -> None:
    connection = end.connect()
    if end.leads:
        connection.send(b"last words").wait()
        connection.close()
    else:
        time.sleep(0.05)
        require(connection.recv(buffer := bytearray(10)).wait() == 10 and buffer == b"last words", "it was lost")
        with raises(ConnectionBroken):
            connection.recv(buffer).wait()
        with raises(ConnectionBroken):
            connection.send(b"anyone there?").wait()
    end.swap()


@check(needs=lambda capabilities: capabilities.cross_process)
def a_killed_peer_is_an_error_and_no_hang(end: End) -> None:
    connection = end.connect()
    receive = connection.recv(bytearray(8))
    end.swap()
    if not end.leads:
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(ConnectionBroken):
        receive.wait()
    with raises(ConnectionBroken):
        connection.send(b"x").wait()


@check(JfcMode.NORMAL, JfcMode.STARS_POLL, needs=lambda capabilities: capabilities.cross_process)
def a_forked_child_leaves_its_parents_device_alone(end: End) -> None:
    connection = end.connect()
    receive = connection.recv(buffer := bytearray(5))
    if not (child := os.fork()):
        status = 1
        try:
            with raises(Closed):
                connection.send(b"child")
            connection.close()
            end.dev.close()
            status = 0
        finally:
            os._exit(status)
    require(os.waitpid(child, 0)[1] == 0, "the child could use its parent's connection")
    end.swap()
    connection.send(b"alive").wait()
    require(receive.wait() == 5 and buffer == b"alive", "the child disturbed the connection")
    end.swap()
