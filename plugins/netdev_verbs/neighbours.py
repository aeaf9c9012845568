"""Learning a RoCE peer's MAC address while other threads run.

The kernel looks it up inside the verbs call that makes an address handle. If nobody answers, that call blocks for a
second, and pyverbs holds the GIL all the while. So an ordinary datagram goes first and sets off the same lookup.
"""

import fcntl
import os
import socket
import termios
import time
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

from netdev import ConnectFailed, DeadlineExceeded

_DISCARD_PORT = 9
_SO_TIMESTAMPING = 37
_STAMP_ON_LEAVING = 1 << 8 | 1 << 11  # SOF_TIMESTAMPING_TX_SCHED and SOF_TIMESTAMPING_OPT_TSONLY


def resolve(source: IPv4Address | IPv6Address, interface: str, peer: IPv4Address | IPv6Address, until: float) -> None:
    """Return once the next hop is known, or if this process cannot tell. Otherwise raise."""
    answered = True
    family = socket.AF_INET if peer.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as probe:
        probe.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, _STAMP_ON_LEAVING)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(interface))
        probe.bind((str(source), 0))
        probe.sendto(b"", (str(peer), _DISCARD_PORT))
        answered = _leaves(probe, until)
    if not answered:
        kind = DeadlineExceeded if time.monotonic() >= until else ConnectFailed
        raise kind(f"{peer} cannot be reached through {interface}: nobody answers for its address")


def _leaves(probe: socket.socket, until: float) -> bool:
    """A datagram counts as unsent while it awaits the lookup. Then it leaves with a time stamp, or is dropped."""
    started, pause_s = time.monotonic(), 0.0001
    while True:
        waiting = any(fcntl.ioctl(probe, termios.TIOCOUTQ, bytes(4)))
        with suppress(BlockingIOError):
            probe.recvmsg(0, 0, socket.MSG_ERRQUEUE)
            return True
        if not waiting or time.monotonic() >= until:
            return not waiting and time.monotonic() - started < 1  # too soon for a lookup to have failed
        time.sleep(pause_s := min(2 * pause_s, 0.05))
