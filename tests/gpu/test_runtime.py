"""The runtime interface, and that the simulated runtime catches the mistakes that it is there to catch."""

import mmap
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from netdev import DeviceError, InvalidArgument, Unsupported
from netdev._util.blocks import no_larger_than
from netdev.backend import address_of, gpu_at
from netdev.gpu.contract import GUARD, GuardState
from netdev.testing.gpu_buffers import SimulatedGpus
from netdev.testing.suite import pattern
from tests.support import ROOT

OPENER = """
import sys
from netdev.backend import gpu_at
from tests.gpu.support import new_gpus

gpus = new_gpus()
source = gpus.address(ours := gpus.new(b"from afar"))
gpu = gpu_at(source)
base = gpu.open(handle := bytes.fromhex(sys.argv[1]))
assert gpu.open(handle) == base and gpu.uuid.hex() == sys.argv[3]
gpu.close(base)
stream = gpu.stream()
stream.copy(base + int(sys.argv[2]), source, 9)
stream.close()
gpu.close(base)
"""


def scattered(size, count, align):
    """Disjoint blocks of many sizes, in no order."""
    random = np.random.default_rng(count)
    slot = size // count // align * align
    starts = [random.permutation(count) * slot + random.integers(0, 3, count) * align for _ in range(2)]
    return np.stack([*starts, random.integers(0, slot - 2 * align, count)], 1)


@pytest.mark.parametrize(("count", "align"), [(1, 1), (3, 16), (3, 1), (500, 16), (500, 1), (40_000, 16)])
def test_blocks_go_to_pinned_memory_and_back(gpus, count, align):
    size = 4 << 20
    source, target, blocks = gpus.new(pattern(size)), gpus.new(bytes(size)), scattered(size, count, align)
    gpu, host = gpu_at(gpus.address(source)), memoryview(mmap.mmap(-1, size))
    gpu.pin(address_of(host), size)
    with closing(gpu.stream()) as stream:
        stream.copy_blocks(address_of(host), gpus.address(source), blocks)
        stream.copy_blocks(gpus.address(target), address_of(host), blocks[:, [1, 1, 2]])
    gpu.unpin(address_of(host))
    expected, content = bytearray(size), pattern(size)
    for start, offset, length in blocks.tolist():
        expected[offset : offset + length] = content[start : start + length]
    assert host == expected
    assert gpus.contents(target) == expected


@pytest.mark.parametrize(("count", "align"), [(1, 1), (1, 16), (500, 1), (40_000, 16)])
def test_a_guarded_copy_is_made_only_in_its_epoch(gpus, count, align):
    size = 4 << 20
    source, target, blocks = gpus.new(pattern(size)), gpus.new(bytes(size)), scattered(size, count, align)
    gpu, guard = gpu_at(gpus.address(source)), memoryview(mmap.mmap(-1, mmap.PAGESIZE))
    gpu.pin(address_of(guard), len(guard))
    expected, content = bytearray(size), pattern(size)
    for start, offset, length in blocks.tolist():
        expected[offset : offset + length] = content[start : start + length]
    GUARD.pack_into(guard, 0, 7, GuardState.COPIED)
    with closing(gpu.stream()) as stream:
        for epoch, state, after in [(6, GuardState.SKIPPED, bytes(size)), (7, GuardState.COPIED, expected)]:
            stream.copy_guarded(gpus.address(target), gpus.address(source), blocks, address_of(guard), epoch)
            stream.synchronize()
            assert GUARD.unpack_from(guard) == (7, state)
            assert gpus.contents(target) == after
    gpu.unpin(address_of(guard))


def test_an_event_follows_the_current_stream(gpus):
    buffer = gpus.new(bytes(4))
    gpu = gpu_at(gpus.address(buffer))
    with gpus.side_stream():
        gpus.fill_late(buffer, b"late", 0.2)
        events = [gpu.record(stream) for stream in gpu.current_streams()]
    assert not all(event.done() or event.done() for event in events)
    deadline = time.monotonic() + 20
    while not all(event.done() for event in events) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert gpus.contents(buffer) == b"late"


@pytest.mark.slow
def test_another_process_opens_an_export_and_this_one_cannot(gpus):
    address = gpus.address(buffer := gpus.new(bytes(12))) + 2
    gpu = gpu_at(address)
    export = gpu.export(address)
    with pytest.raises(Unsupported):
        gpu.open(export.handle)
    arguments = export.handle.hex(), str(address - export.base), gpu.uuid.hex()
    subprocess.run([sys.executable, "-c", OPENER, *arguments], cwd=ROOT, check=True, timeout=100)
    assert gpus.contents(buffer) == b"\0\0from afar\0"


def test_host_memory_is_on_no_gpu(gpus):
    gpus.new(b"x")
    with pytest.raises(InvalidArgument, match="no GPU of this process has memory at"):
        gpu_at(address_of(memoryview(bytearray(8))))


def test_cutting_blocks_keeps_their_bytes_and_order():
    cut = no_larger_than(np.array([[0, 100, 9], [50, 7, 0], [20, 0, 4]]), 4)
    assert cut.tolist() == [[0, 100, 4], [4, 104, 4], [8, 108, 1], [20, 0, 4]]


def test_a_simulated_copy_happens_only_when_it_is_awaited():
    buffer, host = SimulatedGpus().new(b"data"), memoryview(bytearray(4))
    stream = gpu_at(buffer.address).stream()
    stream.copy(address_of(host), buffer.address, 4)
    assert not stream.record().done()
    assert host == bytes(4)
    stream.synchronize()
    assert host == b"data"


def test_a_simulated_gpu_refuses_what_a_real_one_would_corrupt():
    near, far, host = SimulatedGpus().new(bytes(8)), SimulatedGpus().new(bytes(8), gpu=1), memoryview(bytearray(8))
    stream = gpu_at(near.address).stream()
    for source, size, why in [(near.address, 9, "leaves"), (address_of(host), 8, "pinned"), (far.address, 8, "GPU 1")]:
        stream.copy_blocks(near.address, source, np.array([[0, 0, size]]))
        with pytest.raises(DeviceError, match=why):
            stream.synchronize()


def test_the_host_cannot_read_simulated_memory():
    code = "import ctypes, netdev.gpu.simulated as s; ctypes.string_at(s.gpu(0).allocate(8), 8)"
    reader = subprocess.run(["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-c", code], timeout=60)
    assert reader.returncode == -signal.SIGSEGV
