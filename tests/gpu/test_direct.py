"""Accesses between two processes' GPU regions, which the initiator copies by itself once it has a grant."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from netdev import AccessDenied, Closed, ConnectionBroken, DeadlineExceeded, Unsupported
from netdev.backend import gpu_at
from netdev.gpu.contract import GUARD, GuardState
from netdev.testing.one_sided import BOTH
from netdev.testing.suite import open_resources, pattern
from tests.gpu.peer import Peer
from tests.gpu.support import RUNTIME
from tests.support import eventually

pytestmark = pytest.mark.slow
SIZE = 300_000
ZEROS = f"bytes({SIZE})"


@pytest.fixture(scope="module")
def peer():
    with Peer() as peer:
        yield peer


@pytest.fixture
def dev(open_device):
    return open_device("shm")


@pytest.fixture
def connection(dev, peer):
    return peer.connect(dev)


@pytest.fixture
def local(dev, gpus):
    return dev.register(gpus.new(pattern(SIZE)))


@pytest.fixture
def gpu(gpus):
    return gpu_at(gpus.address(_kept := gpus.new(b"x")))


def granted(peer, connection, local):
    """Return the descriptor of a new region of zeros, to which the target has served one access."""
    descriptor = peer.register(ZEROS)
    connection.write(local[:1], descriptor).wait()
    peer.do(f"gpus.fill_late(memory, {ZEROS}, 0), gpus.contents(memory)")
    return descriptor


def before_the_next_copy(monkeypatch, gpu, action):
    """Act after the initiator has found its grant valid, and before its GPU has."""
    kind = type(gpu.stream())
    copy, actions = kind.copy_guarded, [action]

    def act_and_copy(stream, *arguments):
        if actions:
            actions.pop()(stream)
        copy(stream, *arguments)

    monkeypatch.setattr(kind, "copy_guarded", act_and_copy)
    return actions


def test_later_accesses_need_no_step_of_the_target(dev, gpus, peer, connection, local):
    other, descriptor = granted(peer, connection, local), granted(peer, connection, local)
    copy = dev.register(memory := gpus.new(bytes(SIZE)))
    blocks = np.array([(0, 200_000, 70_001), (9, 9, 0), (80_003, 100_000, 17)])
    with peer.stopped():
        requests = [
            connection.write(local, other),
            connection.write(local[5:100_005], descriptor, 0),
            connection.write_batch(local[1:], descriptor, blocks),
            connection.read(copy[:100_017], descriptor),
            connection.read_batch(copy[200_000:], descriptor, [(1, 200_001, 70_000), (0, 200_000, 1)]),
            connection.send(b"done"),
        ]
        assert [each.wait(10) for each in reversed(requests)] == [4, 70_001, 100_017, 70_018, 100_000, SIZE]
    content = pattern(SIZE)
    expected = content[5:100_005] + content[80_004:80_021] + bytes(99_983) + content[1:70_002] + bytes(29_999)
    assert peer("gpus.contents(memory)") == gpus.contents(memory) == expected


def test_an_access_ends_without_a_waiter(peer, connection, local):
    descriptor = granted(peer, connection, local)
    with peer.stopped():
        write = connection.write(local, descriptor)
        eventually(lambda: write.ended)
    assert write.wait() == SIZE


@pytest.mark.parametrize(
    ("access", "first", "then", "why"),
    [
        ("Access.REMOTE_READ", "read", lambda c, local, to: c.write(local, to), "right"),
        ("Access.REMOTE_WRITE", "write", lambda c, local, to: c.read(local, to), "right"),
        ("BOTH", "read", lambda c, local, to: c.write(local, to, 1), "bounds"),
        ("BOTH", "write", lambda c, local, to: c.read(local, to, (1 << 63) - 1), "bounds"),
        ("BOTH", "read", lambda c, local, to: c.write_batch(local, to, [(0, 0, 9), (9, SIZE - 1, 2)]), "bounds"),
        ("BOTH", "read", lambda c, local, to: c.write(local, to[:-1] + bytes([to[-1] ^ 1])), "token"),
    ],
)
def test_a_grant_allows_no_more_than_its_region(dev, gpus, peer, connection, access, first, then, why):
    descriptor, local = peer.register(ZEROS, access), dev.register(memory := gpus.new(pattern(SIZE)))
    getattr(connection, first)(dev.register(gpus.new(b"\0")), descriptor).wait()
    with pytest.raises(AccessDenied, match=why):
        then(connection, local, descriptor).wait()
    assert (peer("gpus.contents(memory)"), gpus.contents(memory)) == (bytes(SIZE), pattern(SIZE))


@pytest.mark.parametrize("closed", ["region", "connection"])
def test_a_copy_that_starts_after_the_close_lands_nothing(gpu, peer, connection, local, monkeypatch, closed):
    descriptor = granted(peer, connection, local)
    left = before_the_next_copy(monkeypatch, gpu, lambda _: peer.do(f"{closed}.close()"))
    with pytest.raises(ConnectionBroken):
        connection.write(local, descriptor).wait()
    assert (left, peer("gpus.contents(memory)")) == ([], bytes(SIZE))


def test_the_close_of_another_region_only_delays_an_access(gpu, peer, connection, local, monkeypatch):
    granted(peer, connection, local)
    peer.do("another := region")
    descriptor = granted(peer, connection, local)
    left = before_the_next_copy(monkeypatch, gpu, lambda _: peer.do("another.close()"))
    assert connection.write(local, descriptor).wait() == SIZE
    assert (left, peer("gpus.contents(memory)")) == ([], pattern(SIZE))
    with peer.stopped():
        assert connection.write(local, descriptor).wait(10) == SIZE


def test_a_signal_handler_may_close_the_connection_as_a_copy_starts(gpu, peer, connection, local, monkeypatch):
    descriptor = granted(peer, connection, local)
    before_the_next_copy(monkeypatch, gpu, lambda _: (connection.close(), time.sleep(0.05)))
    with pytest.raises(Closed):
        connection.write(local, descriptor).wait()
    assert peer("gpus.contents(memory)") == bytes(SIZE)


def with_a_copy_that_has_begun(dev, gpus, peer, connection):
    """Return a region that the peer has been granted, and the ring, whose guard says that the peer is copying."""
    region = dev.register(gpus.new(bytes(SIZE)), BOTH)
    peer.register(ZEROS)
    peer(f"connection.write(region, {region.descriptor!r}).wait()")
    ring = connection._channel._striping.ring
    ring.write_guard(0, GUARD.pack(1, GuardState.BUSY))
    return region, ring


@pytest.mark.parametrize("close", [lambda region, _: region.close(), lambda _, each: each.state._break("a test")])
def test_closing_waits_for_a_copy_that_has_begun(dev, gpus, peer, connection, monkeypatch, close):
    monkeypatch.setattr("netdev_shm.direct._ORPHANED_S", 0.01)
    (region, ring), receive = with_a_copy_that_has_begun(dev, gpus, peer, connection), connection.recv(bytearray(1))
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(close, region, connection)
        eventually(lambda: ring.read_guard(0, 8) == bytes(8))
        time.sleep(0.1)
        waited = not (closing.done() or receive.ended or connection.error)
        ring.write_guard(0, GUARD.pack(0, GuardState.COPIED))
        closing.result(10)
    assert waited


def test_the_copy_of_a_killed_initiator_is_not_awaited_for_long(dev, gpus, monkeypatch):
    monkeypatch.setattr("netdev_shm.direct._ORPHANED_S", 0.01)
    with Peer() as doomed:
        with_a_copy_that_has_begun(dev, gpus, doomed, connection := doomed.connect(dev))
    eventually(lambda: connection.error)


def test_an_access_does_not_overtake_a_message(peer, connection, local):
    descriptor = granted(peer, connection, local)
    peer.do("receive := connection.recv(region)")
    with peer.stopped():
        connection.send(b"\xff" * 1000).wait()
        write = connection.write(local, descriptor)
        with pytest.raises(DeadlineExceeded):
            write.wait(0.05)
    assert (write.wait(), peer("receive.wait()"), peer("gpus.contents(memory)")) == (SIZE, 1000, pattern(SIZE))


def test_a_gpu_without_the_kernel_leaves_the_copies_to_the_target(gpu, peer, connection, local, monkeypatch, caplog):
    def refuse(_):
        raise Unsupported("it has no kernel")

    caplog.set_level(logging.INFO, "netdev.shm")
    descriptor = granted(peer, connection, local)
    before_the_next_copy(monkeypatch, gpu, refuse)
    assert [connection.write(local, descriptor).wait() for _ in range(2)] == [SIZE] * 2
    assert peer("gpus.contents(memory)") == pattern(SIZE)
    assert caplog.text.count("it has no kernel") == 1


def test_unmapping_holds_up_no_transfer(gpu, peer, connection, local, monkeypatch):
    """A real driver unmaps only when all the program's kernels have ended."""
    close, unmapping, kernels_ended = type(gpu).close, threading.Event(), threading.Event()
    monkeypatch.setattr(type(gpu), "close", lambda *given: (unmapping.set(), kernels_ended.wait(30), close(*given)))
    connection.write(local, granted(peer, connection, local)).wait()
    peer.do("region.close(), (region := None)")
    try:
        assert unmapping.wait(20)
        assert connection.write(local, peer.register(ZEROS)).wait(10) == SIZE
    finally:
        kernels_ended.set()


def test_a_closed_device_keeps_no_descriptor_thread_or_mapping(open_device, gpus, peer, gpu):
    memory, before = gpus.new(pattern(SIZE)), None
    for _ in range(2):  # a real driver keeps what it opens the first time
        before = open_resources()
        with open_device("shm") as dev:
            connection, local = peer.connect(dev), dev.register(memory)
            connection.write(local, granted(peer, connection, local)).wait()
    assert open_resources() <= before


def test_a_write_to_a_killed_target_fails_and_harms_no_other(dev, gpus, peer, connection, local):
    with Peer() as doomed:
        broken = doomed.connect(dev)
        broken.write(local, descriptor := granted(doomed, broken, local)).wait()
    with pytest.raises(ConnectionBroken):
        broken.write(local, descriptor).wait()
    descriptor = granted(peer, connection, local)
    assert connection.write(local, descriptor).wait() == SIZE
    assert peer("gpus.contents(memory)") == pattern(SIZE)


if RUNTIME == "simulated":

    def test_closing_waits_for_no_queued_copy_and_that_copies_nothing(gpu, peer, connection, local, monkeypatch):
        descriptor, queues = granted(peer, connection, local), []
        before_the_next_copy(monkeypatch, gpu, lambda stream: (stream.stall(1e6), queues.append(stream._queue)))
        write = connection.write(local, descriptor)
        assert not write.done()
        connection.close()
        with pytest.raises(Closed):
            write.wait()
        queues[0][0] = 0.0  # the kernel in front ends
        eventually(lambda: not queues[0])
        assert peer("gpus.contents(memory)") == bytes(SIZE)
