"""One rank's side of the probes: it opens its ports, answers on them, and sends data that the far end verifies."""

import random
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from statistics import median_low
from time import monotonic, perf_counter, sleep
from typing import Any

from msgspec import Struct

from netdev.model.errors import DeadlineExceeded, NetDevError
from netdev.probes.check.schedule import Port, Probe
from netdev.registry.connection import Connection, Listener
from netdev.registry.lease import Lease
from netdev.registry.manager import NetDevManager

SMALL_BYTES = 64
LARGE_BYTES = 4 << 20
# On either side of the MTUs that switches and tunnels are usually left at.
_LADDER = (SMALL_BYTES, 512, 1024, 1300, 1600, 2048, 4096, 8192)
_RAMP = (64 << 10, 512 << 10, LARGE_BYTES)
_RAMP_STEP_S = 0.25  # a link that needs this long for one step is given no larger one
_MBPS_PER_MESSAGE, _MOST_MESSAGES = 12_500, 64  # a faster link is timed over more messages
_RECHECK_S, _RECHECK_PAUSE_S = 1.5, 0.03
_ORDER = struct.Struct("!III")  # where in the pattern the message starts, its size, and how often it comes
_SHIFTS = 1 << 16
_INTACT = b"y"


class Outcome(Struct, array_like=True):
    """What became of a probe. Sizes are in bytes."""

    error: str | None = None
    timed_out: bool = False
    passed: int = 0  # the largest message that arrived intact
    failed: int = 0  # the one that did not; 0 if there was no connection
    corrupt: bool = False
    round_trip_us: float | None = None
    rate: float | None = None  # bytes a second; after a timeout, the most that it can be


@cache
def _pattern() -> bytes:
    return random.Random(0).randbytes(LARGE_BYTES + _SHIFTS)


class _Corrupt(NetDevError):
    pass


class Prober:
    def __init__(self, manager: NetDevManager, ports: Sequence[Port], rank: int, timeout_s: float) -> None:
        self.doors: dict[int, bytes] = {}  # listeners' addresses: this rank's at first, then everyone's
        self.unopened: dict[int, str] = {}
        self._manager, self._ports, self._timeout_s = manager, ports, timeout_s
        self._leases: dict[int, Lease] = {}
        self._threads: list[threading.Thread] = []
        _pattern()
        for at, port in enumerate(ports):
            if port.rank == rank:
                try:
                    self._leases[at] = lease = manager.open(port.info)
                    listener = lease.listen()
                except NetDevError as error:
                    self.unopened[at] = str(error)
                else:
                    self.doors[at] = listener.address
                    self._start(self._accept, lease, listener)

    def close(self) -> None:
        try:
            self._manager.close()
        finally:
            for thread in self._threads:  # the list may still grow
                thread.join(self._timeout_s)

    def reach(self, probe: Probe) -> Outcome:
        """Send ever longer messages, up to one that fills a packet of the larger MTU."""
        mtu = min(max(self._ports[at].mtu or 1500 for at in (probe.source, probe.target)), LARGE_BYTES)
        with self._attempt(probe) as sender:
            for size in (*(size for size in _LADDER if size < mtu), mtu) if sender.connection else ():
                sender.transfer(size)
        return sender.outcome

    def measure(self, probe: Probe) -> Outcome:
        """Time large messages, and keep the best rate."""
        with self._attempt(probe) as sender:
            for size in (*_RAMP, LARGE_BYTES) if sender.connection else ():
                if sender.transfer(size, self._burst(probe, size)) > _RAMP_STEP_S:
                    break
            sender.outcome.rate = max(sender.rates, default=None)
        return sender.outcome

    def recheck(self, probe: Probe, goals: Mapping[Probe, float | None]) -> Outcome:
        """Keep timing for a while. Give the best rate, stopping at the probe's goal; with no goal, the median."""
        enough = goals[probe]
        with self._attempt(probe) as sender:
            until, rates = monotonic() + _RECHECK_S, sender.rates
            while sender.connection and (len(rates) < 2 or monotonic() < until):
                sender.transfer(LARGE_BYTES, self._burst(probe, LARGE_BYTES))
                if enough is not None and rates[-1] >= enough:
                    break
                sleep(_RECHECK_PAUSE_S)
        if sender.rates:
            sender.outcome.rate = median_low(sender.rates) if enough is None else max(sender.rates)
        return sender.outcome

    def _burst(self, probe: Probe, size: int) -> int:
        speed_mbps = min(self._ports[at].speed_mbps or 0 for at in (probe.source, probe.target))
        return max(1, min(speed_mbps // _MBPS_PER_MESSAGE, _MOST_MESSAGES)) if size == LARGE_BYTES else 1

    @contextmanager
    def _attempt(self, probe: Probe) -> Iterator["_Sender"]:
        """An error in the block, or in connecting, ends up in the sender's outcome."""
        lease = self._leases[probe.source]
        sender = _Sender(lease, self._timeout_s)
        try:
            sender.connection = lease.connect(self.doors[probe.target], self._timeout_s)
        except NetDevError as error:
            sender.note(error)
        try:
            yield sender
        except NetDevError as error:
            sender.note(error)
        finally:
            with suppress(NetDevError):
                if sender.connection:
                    sender.connection.close()

    def _start(self, body: Any, *arguments: object) -> None:
        thread = threading.Thread(target=body, args=arguments, name="netdev-probe", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self, lease: Lease, listener: Listener) -> None:
        with suppress(NetDevError):
            while True:
                with suppress(DeadlineExceeded):
                    self._start(self._answer, lease, listener.accept())

    def _answer(self, lease: Lease, connection: Connection) -> None:
        patience_s = 4 * self._timeout_s  # the sender gives up first, and reports
        with suppress(NetDevError), connection:
            order = bytearray(_ORDER.size)
            while connection.recv(order).wait(patience_s):
                start, size, count = _ORDER.unpack(order)
                if size > LARGE_BYTES or count > _MOST_MESSAGES:
                    return
                data = bytearray(size)
                with _pinned(lease, data) as into:
                    receives = [connection.recv(into) for _ in range(count)]
                    connection.send(b"r").wait(patience_s)
                    sizes = {receive.wait(patience_s) for receive in receives}
                    connection.send(b"a").wait(patience_s)  # before comparing, which the clock leaves out
                intact = sizes == {size} and _pattern().startswith(data, start)
                connection.send(_INTACT if intact else b"n").wait(patience_s)


class _Sender:
    def __init__(self, lease: Lease, timeout_s: float) -> None:
        self.connection: Connection | None = None
        self.outcome = Outcome()
        self.rates: list[float] = []
        self._lease, self._timeout_s = lease, timeout_s
        self._in_flight = 0

    def transfer(self, size: int, count: int = 1) -> float:
        """Send a message ``count`` times, have it verified, and return the seconds until the last had arrived."""
        connection, outcome, timeout_s = self.connection, self.outcome, self._timeout_s
        assert connection is not None
        start, verdict = random.randrange(_SHIFTS), bytearray(1)
        outcome.failed, self._in_flight = size, size * count
        ready, arrived, judged = (connection.recv(into) for into in (bytearray(1), bytearray(1), verdict))
        with _pinned(self._lease, memoryview(_pattern())[start : start + size]) as data:
            began = perf_counter()
            connection.send(_ORDER.pack(start, size, count)).wait(timeout_s)
            ready.wait(timeout_s)
            round_trip_us, began = (perf_counter() - began) * 1e6, perf_counter()
            for request in (*[connection.send(data) for _ in range(count)], arrived):
                request.wait(max(began + timeout_s - perf_counter(), 0))
            seconds = perf_counter() - began
        judged.wait(timeout_s)
        if verdict != _INTACT:
            raise _Corrupt(f"a message of {size} bytes arrived with other data than was sent")
        outcome.passed, outcome.failed = size, 0
        outcome.round_trip_us = round(min(outcome.round_trip_us or round_trip_us, round_trip_us), 1)
        self.rates.append(size * count / seconds)
        return seconds

    def note(self, error: NetDevError) -> None:
        outcome = self.outcome
        outcome.error, outcome.corrupt = str(error)[:300], isinstance(error, _Corrupt)
        outcome.timed_out = isinstance(error, DeadlineExceeded)
        if outcome.timed_out and outcome.failed >= _RAMP[0]:
            outcome.rate = self._in_flight / self._timeout_s


@contextmanager
def _pinned(lease: Lease, buffer: Any) -> Iterator[Any]:
    """Register a large buffer beforehand, so that the clock sees the link alone."""
    with ExitStack() as stack:
        large = len(buffer) >= _RAMP[0] and lease.inner.capabilities.one_sided
        yield stack.enter_context(lease.register(buffer))[:] if large else buffer
