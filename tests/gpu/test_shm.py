"""GPU memory between two processes of a host."""

import ctypes
import itertools
import mmap
import time

import numpy as np
import pytest

import netdev
from netdev.staging.ranges import GpuRange
from netdev.testing.one_sided import BOTH
from netdev.testing.suite import pattern
from netdev_shm import gpu as shm_gpu
from tests.endpoint.support import PAGE, layers, other_process
from tests.gpu.peer import Peer
from tests.gpu.support import RUNTIME
from tests.support import connected, eventually

SIZE = 3 << 20
LOW_ADDRESSES = itertools.count(1 << 32, 1 << 30)


@pytest.mark.slow
def test_two_gpus_regions_are_copied_through_a_mapping_that_ends_with_the_region(open_device, gpus, monkeypatch):
    for name in ("_gather", "_scatter"):
        monkeypatch.setattr(shm_gpu, name, None)  # so that staging would fail
    dev, pages = open_device("shm"), np.array([(at, SIZE - 4096 - at, 4096) for at in range(0, SIZE, 4096)])
    with Peer() as peer:
        connection, descriptor = peer.connect(dev), peer.register(f"pattern({SIZE})")
        region, zeros = dev.register(local := gpus.new(bytes(SIZE))), dev.register(gpus.new(bytes(SIZE)))
        assert connection.read_batch(region, descriptor, pages).wait() == SIZE
        assert gpus.contents(local) == np.frombuffer(pattern(SIZE), np.uint8).reshape(-1, 4096)[::-1].tobytes()
        assert connection.read(region[5:105], descriptor, 7).wait() == 100
        assert gpus.contents(local)[5:105] == pattern(SIZE)[7:107]
        assert connection.write(zeros, descriptor).wait() == SIZE
        mapped = connection._channel._striping._gpu.mappings
        assert len(mapped) == 1
        assert peer(f"gpus.contents(memory) == bytes({SIZE})")
        peer.do("region.close(), (region := None)")
        eventually(lambda: not mapped)


def test_requests_behind_a_refused_mapping_keep_their_order(open_device, gpus, caplog):
    near_dev, far_dev = open_device("shm"), open_device("shm")  # a process cannot map its own memory
    near, far = connected(near_dev, far_dev)
    region = far_dev.register(target := gpus.new(bytes(SIZE)), BOTH)
    sources = [near_dev.register(gpus.new(bytes([value]) * SIZE)) for value in (1, 2, 3)]
    with far._channel._striping._lock:  # so that all are announced before the first is declined
        requests = [near.write(source[: SIZE >> at], region.descriptor) for at, source in enumerate(sources)]
        requests.append(near.write(b"\4" * (SIZE // 8), region.descriptor))
        requests[-1].done()
    assert [request.wait() for request in requests] == [SIZE >> at for at in range(4)]
    eighth = SIZE // 8
    assert gpus.contents(target) == b"\4" * eighth + b"\3" * eighth + b"\2" * 2 * eighth + b"\1" * 4 * eighth
    assert "transfers between GPUs from process" in caplog.text


def test_a_write_does_not_overtake_a_message_that_is_being_copied_to_the_gpu(open_device, gpus, monkeypatch):
    near_dev, far_dev = open_device("shm"), open_device("shm")
    (near, far), scatter, writes = connected(near_dev, far_dev), GpuRange.scatter, []
    region = far_dev.register(memory := gpus.new(bytes(4)), BOTH)

    def land_late(*arguments):
        monkeypatch.undo()
        writes.append(near.write(b"last", region.descriptor))
        time.sleep(0.1)
        scatter(*arguments)

    monkeypatch.setattr(GpuRange, "scatter", land_late)
    near.send(b"sent")
    assert far.recv(region).wait() == writes[0].wait() == 4
    assert gpus.contents(memory) == b"last"


if RUNTIME == "simulated":

    def test_memory_that_cannot_be_exported_is_staged_with_a_warning(open_device, gpus, caplog):
        near_dev, far_dev = open_device("shm"), open_device("shm")
        near, _ = connected(near_dev, far_dev)
        region = far_dev.register(target := gpus.new(bytes(SIZE), exportable=False), BOTH)
        assert near.write(near_dev.register(gpus.new(pattern(SIZE))), region.descriptor).wait() == SIZE
        assert gpus.contents(target) == pattern(SIZE)
        assert "stages a GPU region through host memory" in caplog.text


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_endpoints_move_pages_between_gpu_pools_and_refuse_the_gaps(gpus, transport):
    options = {"addr": "127.0.0.1", "transports": [transport]}
    with netdev.Endpoint("a", **options) as here, netdev.Endpoint("b", **options) as there:
        pool, peer = here.register("kv", ours := [gpus.new(bytes(8)) for _ in range(2)], 4), here.connect(there.address)
        there.register("mixed", [gpus.new(b"abcdefgh"), bytearray(b"ABCDEFGH")], 4)
        there.register("kv", [gpus.new(b"ijklmnop"), gpus.new(b"IJKLMNOP")], 4)
        assert [peer.read(pool, [page], name, [1]).wait() for page, name in enumerate(["mixed", "kv"])] == [8, 8]
        assert [gpus.contents(layer) for layer in ours] == [b"efghmnop", b"EFGHMNOP"]
        (descriptor,) = peer._session.remote_pool("kv")[1].descriptors
        with pytest.raises(netdev.AccessDenied):
            peer._session.data.read(bytearray(9), descriptor).wait()


@pytest.mark.slow
def test_a_pool_of_several_allocations_is_mapped(gpus, monkeypatch):
    monkeypatch.setattr(shm_gpu, "_scatter", None)
    body = "from tests.gpu.support import new_gpus\n"
    body += (
        "here.register('gpu', [new_gpus().new(each.tobytes()) for each in layers(2)], PAGE); print(flush=True); input()"
    )
    with other_process("there", "shm", body) as (process, address), netdev.Endpoint("here", transports=["shm"]) as here:
        process.stdout.readline()
        pool = here.register("gpu", ours := [gpus.new(bytes(2 * PAGE)) for _ in range(3)], PAGE)
        here.connect(address).read(pool, [1, 0], "gpu", [3, 30]).wait()
        assert [gpus.contents(each) for each in ours] == [each[[30, 3]].tobytes() for each in layers(2)]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_host_buffers_that_lie_far_apart_are_filled_from_a_gpu(gpus, transport):
    options, page = {"addr": "127.0.0.1", "transports": [transport]}, 1 << 17
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    near = libc.mmap(ctypes.c_void_p(next(LOW_ADDRESSES)), 4 * page, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    ours = [(ctypes.c_char * (4 * page)).from_address(near), mmap.mmap(-1, 4 * page)]
    with netdev.Endpoint("a", **options) as here, netdev.Endpoint("b", **options) as there:
        there.register("kv", [gpus.new(pattern(4 * page)) for _ in ours], page)
        here.connect(there.address).read(here.register("kv", ours, page), [0, 2], "kv", [0, 2]).wait()
    assert [bytes(each)[2 * page : 3 * page] for each in ours] == [pattern(4 * page)[2 * page : 3 * page]] * 2
