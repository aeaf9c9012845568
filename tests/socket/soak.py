"""Long-running work that must leave nothing behind. benchmarks/soak.py runs it at full length."""

import gc
import os
import sys
import threading
from pathlib import Path

from netdev import Access, JfcMode, NetDevInfo
from tests.support import connected

KEY = NetDevInfo(0, "HOST_NET", "TCP", 0, "127.0.0.1")
BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE
MODES = list(JfcMode)


def footprint():
    gc.collect()
    return {
        "resident KiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024,
        "Python blocks": sys.getallocatedblocks(),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "threads": threading.active_count(),
    }


def exchange(near, far, region, count):
    """Post ``count`` requests, of all four kinds, 64 in flight."""
    for _ in range(-(-count // 64)):
        requests = []
        for at in range(0, 4096, 256):
            part = region[at : at + 256]
            requests += [far.recv(part), near.send(part), near.write(part, region.descriptor, 4096)]
            requests.append(far.read(part, region.descriptor, 8192))
        for request in requests:
            request.wait()


def open_and_close(manager, count):
    """Open the device, connect, move bytes, and close with a receive in flight, in each mode by turns."""
    for number in range(count):
        with manager.open(KEY, MODES[number % len(MODES)]) as dev:
            near, far = connected(dev)
            far.recv(bytearray(1))
            near.write(b"x", dev.register(bytearray(1), BOTH).descriptor).wait()
