"""Copies between two processes that are under way, on a real GPU, as one end closes, stops or dies."""

import random
import time
from contextlib import nullcontext

import pytest
import torch

from netdev import ConnectionBroken
from netdev.testing.one_sided import BOTH
from tests.gpu.peer import Peer
from tests.support import eventually

SIZE = 3 << 30  # several launches, of about a millisecond in all
ONES = f"region := dev.register(memory := __import__('torch').ones({SIZE} // 8, dtype=int, device='cuda'), BOTH)"


@pytest.fixture
def dev(open_device):
    return open_device("shm")


def start_writing(peer, descriptor, count=200):
    peer(f"connection.write(region, {descriptor!r}).wait()")
    peer.do(f"writes := [connection.write(region, {descriptor!r}) for _ in range({count})]")


def stays_zero(memory):
    memory.zero_()
    torch.cuda.synchronize()
    time.sleep(0.02)
    return not memory.any()


def test_nothing_lands_after_a_close_even_if_the_initiator_has_stopped(dev, caplog):
    memory, pauses = torch.zeros(SIZE // 8, dtype=int, device="cuda"), random.Random(0)
    with Peer() as peer:
        peer.do(ONES)
        for turn in range(40):
            with peer.connect(dev) as connection, dev.register(memory, BOTH) as region:
                start_writing(peer, region.descriptor)
                assert stays_zero(memory) is False
                time.sleep(pauses.random() / 200)
                with peer.stopped() if turn % 2 else nullcontext():
                    (region if turn % 4 < 2 else connection).close()
                    memory.zero_()
                    torch.cuda.synchronize()
                time.sleep(0.02)
                assert not memory.any()
    assert "has not ended" not in caplog.text


def test_nothing_lands_once_a_killed_initiator_is_noticed(dev):
    region = dev.register(memory := torch.zeros(SIZE // 8, dtype=int, device="cuda"), BOTH)
    with Peer() as peer:
        peer.do(ONES)
        connection = peer.connect(dev)
        start_writing(peer, region.descriptor, 2000)
        peer.process.kill()
        eventually(lambda: connection.error)
        assert stays_zero(memory)


def test_a_target_killed_under_a_copy_leaves_the_gpu_usable(dev):
    region = dev.register(memory := torch.zeros(SIZE // 8, dtype=int, device="cuda"))
    with Peer() as peer:
        peer.do(ONES)
        connection, descriptor = peer.connect(dev), peer("region.descriptor")
        connection.read(region, descriptor).wait()
        requests = [post(region, descriptor) for _ in range(2000) for post in (connection.read, connection.write)]
        requests[10].wait()
        peer.process.kill()
        with pytest.raises(ConnectionBroken):
            requests[-1].wait()
    assert bool((memory == 1).all())


def test_host_transfers_go_on_while_an_unmapping_waits_for_the_programs_kernel(dev, gpus):
    local, busy = dev.register(gpus.new(b"data")), gpus.new(b"x")
    with Peer() as peer:
        connection, kept = peer.connect(dev), peer.register("bytes(4)")
        peer.do("first := region")
        for descriptor in (kept, *[peer.register("bytes(4)")] * 2):
            connection.write(local, descriptor).wait()
        with gpus.side_stream() as stream:
            gpus.fill_late(busy, b"y", 2.0)
        peer.do("region.close(), (region := None)")
        time.sleep(0.1)
        peer.do("connection.send(b'host').wait()")
        assert connection.write(b"host", kept).wait() == connection.recv(bytearray(4)).wait() == 4
        assert not stream.query()
        stream.synchronize()
