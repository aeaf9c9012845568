"""A soak leaves memory flat, a peer that is killed in mid-copy breaks only its own connection, and rails fail over."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from netdev import ConnectionBroken
from netdev.gpu import simulated
from netdev.staging import pool
from netdev.staging.ranges import GpuRange
from netdev.testing.one_sided import BOTH
from netdev.testing.suite import open_resources, pattern
from tests.gpu.peer import Peer
from tests.gpu.support import RUNTIME
from tests.multirail.support import Pair
from tests.support import ROOT, connected, eventually

pytestmark = pytest.mark.slow
SIZE = 4 << 20
ROUNDS = 20 if RUNTIME == "simulated" else 300
# It writes without end, and its process is killed as it copies its tenth piece to or from its GPU.
PEER = f"""
import itertools, signal, sys
from netdev import Access, NetDevManager
from netdev.staging.ranges import GpuRange
from tests.gpu.support import TARGETS, new_gpus

copies, copy = itertools.count(), GpuRange._scratch
GpuRange._scratch = lambda *a, **k: signal.raise_signal(signal.SIGKILL) if next(copies) == 10 else copy(*a, **k)
dev = NetDevManager().open(TARGETS["socket"].keys[1])
region = dev.register(new_gpus().new(bytes({SIZE})), Access.REMOTE_WRITE)
connection = dev.connect(bytes.fromhex(sys.argv[1]))
connection.send(region.descriptor).wait()
for _ in range(1000 if sys.argv[3] == "writes" else 0):
    connection.write(region, bytes.fromhex(sys.argv[2])).wait()
connection.recv(bytearray(1)).wait()
"""


def gpu_bytes():
    gc.collect()
    if RUNTIME == "simulated":
        return simulated.allocated_bytes()
    free, total = sys.modules["torch"].cuda.mem_get_info()
    return total - free


def host_bytes():
    """Return the resident memory, less the pinned pool, which has a bound of its own."""
    resident, shared = Path("/proc/self/statm").read_text().split()[1:3]
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def test_a_soak_leaves_memory_flat(open_device, gpus):
    near_dev, far_dev, pinned = open_device(), open_device(), len(pool._buffers)
    content, pages = pattern(SIZE), [(at, at, 30_000) for at in range(0, SIZE, 1 << 15)]

    def soak(rounds):
        for _ in range(rounds):
            source, target = gpus.new(content), gpus.new(bytes(SIZE))
            near, far = connected(near_dev, far_dev)
            with near, far, far_dev.register(target, BOTH) as region:
                requests = [near.write_batch(source, region.descriptor, pages), near.read(source, region.descriptor)]
                assert [each.wait() for each in (*requests, far.recv(target), near.send(source))][1:] == [SIZE] * 3

    soak(ROUNDS // 4)
    eventually(lambda: not any("gpu-serve" in each for each in open_resources()))
    before = gpu_bytes(), host_bytes(), len(open_resources())
    soak(ROUNDS)
    eventually(lambda: len(open_resources()) <= before[2])
    # A real GPU gives each new stream a table, from a block of 2 MiB. A leak would be 8 MiB in each round.
    assert gpu_bytes() - before[0] <= (0 if RUNTIME == "simulated" else 8 << 20)
    assert host_bytes() - before[1] < 12 * SIZE
    assert len(pool._buffers) - pinned < pool.MAX_CHUNKS // 2


def test_a_soak_between_two_processes_leaves_no_mapping(open_device, gpus):
    dev, pages = open_device("shm"), [(at, at, 30_000) for at in range(0, SIZE, 1 << 15)]
    local = dev.register(gpus.new(pattern(SIZE)))

    def soak(rounds):
        for _ in range(rounds):
            with peer.connect(dev) as connection:
                descriptor = peer.register(f"bytes({8 * SIZE})")
                for post in (connection.write_batch, connection.read_batch) * 2:
                    post(local, descriptor, pages).wait()
            peer.do("connection.close(), region.close(), (region := None), (memory := None)")
            if RUNTIME != "simulated":  # so that only a mapping could keep the peer's memory
                peer.do("__import__('torch').cuda.empty_cache()")
        eventually(lambda: not any("shm-copy" in each for each in open_resources()))

    with Peer() as peer:
        soak(2)
        before = gpu_bytes(), simulated.pinned_bytes(), len(open_resources())
        soak(ROUNDS // 3)
        assert gpu_bytes() - before[0] < 8 * SIZE
        assert simulated.pinned_bytes() <= before[1]
        assert len(open_resources()) <= before[2]


@pytest.mark.parametrize("role", ["writes", "is written to"])
def test_a_peer_killed_in_mid_copy_breaks_only_its_own_connection(dev, gpus, role):
    (near, _), source, target = connected(dev), gpus.new(pattern(SIZE)), gpus.new(bytes(SIZE))
    region, listener = dev.register(target, BOTH), dev.listen()
    command = [sys.executable, "-c", PEER, listener.address.hex(), region.descriptor.hex(), role]
    with subprocess.Popen(command, cwd=ROOT) as peer:
        try:
            doomed = listener.accept(100)
            descriptor = bytes((inbox := bytearray(1000))[: doomed.recv(inbox).wait()])
            writes = [doomed.write(source, descriptor) for _ in range(0 if role == "writes" else 20)]
            for request in (doomed.recv(inbox), *writes[-1:]):
                with pytest.raises(ConnectionBroken):
                    request.wait()
            assert peer.wait(30) == -9
        finally:
            peer.kill()
    assert near.write(source, region.descriptor).wait() == SIZE
    assert gpus.contents(target) == pattern(SIZE)
    assert near.error is None


def test_a_staged_write_survives_the_loss_of_a_rail(gpus, monkeypatch):
    with Pair(rail_timeout=0.3) as pair:
        source, target, gather = gpus.new(pattern(SIZE)), gpus.new(bytes(SIZE)), GpuRange.gather
        descriptor = pair.far_dev.register(target, BOTH).descriptor
        monkeypatch.setattr(GpuRange, "gather", lambda *args: pair.faults.link_down(pair.keys[0][0]) or gather(*args))
        assert pair.near.write(source, descriptor).wait() == SIZE
        assert gpus.contents(target) == pattern(SIZE)
        pair.await_rails(False, True)
