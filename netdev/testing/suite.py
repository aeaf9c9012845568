"""Listing the checks that apply to a backend, and running one. No test framework is needed."""

import gc
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from netdev.backend.contract import Capabilities
from netdev.model.enums import JfcMode
from netdev.model.key import NetDevInfo
from netdev.probes.pair import Line, run_pair
from netdev.registry.connection import Connection
from netdev.registry.lease import Lease
from netdev.registry.manager import NetDevManager


@dataclass(frozen=True)
class Target:
    """A backend, and two keys on this host that can reach each other. They may name one NIC."""

    backend: str
    keys: tuple[NetDevInfo, NetDevInfo]
    options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 20.0  # for each wait

    def _manager(self) -> NetDevManager:
        timeouts: Any = dict.fromkeys(("connect", "accept", "request"), self.timeout)
        return NetDevManager([self.backend], options={self.backend: self.options}, timeouts=timeouts)

    def _open(self, manager: NetDevManager, end: int, mode: JfcMode) -> Lease:
        return manager.open(self.keys[end], mode)

    def _capabilities(self) -> Capabilities:
        with self._manager() as manager:
            return manager.backend(self.backend).capabilities


class End:
    """What a check's body gets. It runs at both ends at once; the one that ``leads`` usually acts first."""

    def __init__(self, line: Line, dev: Lease, timeout: float) -> None:
        self.leads = line.leads
        self.swap = line.swap
        self.dev = dev
        self.timeout = timeout

    def connect(self) -> Connection:
        if self.leads:
            connection = self.dev.connect(self.swap())
        else:
            with self.dev.listen() as listener:
                self.swap(listener.address)
                connection = listener.accept()
        self.swap()
        return connection


Body = Callable[[End], None]
Needs = Callable[[Capabilities], bool]
_BODIES: list[tuple[Body, Sequence[JfcMode], Needs]] = []


@dataclass(frozen=True)
class Check:
    """One promise of the contract, in one JFC mode, for one target."""

    target: Target
    mode: JfcMode
    _body: Body

    def __str__(self) -> str:
        return f"{self._body.__name__}-{self.mode.name}"

    def run(self) -> None:
        """Raise AssertionError, or the backend's own error, if the promise is broken or anything is left open.

        The second end is a forked process, or a thread where the backend cannot cross processes.
        """
        processes = self.target._capabilities().cross_process
        with self.target._manager() as manager:  # what a library opens once, on first use, is no leak
            self.target._open(manager, 0, self.mode)
        before = _held()
        run_pair(self._run_end, processes=processes, timeout_s=3 * self.target.timeout)
        if left := _held() - before:
            gc.collect()
            left &= _held()
        require(not left, f"left open after close: {sorted(left)}")

    def _run_end(self, line: Line) -> None:
        with self.target._manager() as manager:
            self._body(End(line, self.target._open(manager, not line.leads, self.mode), self.target.timeout))


def checks(target: Target) -> list[Check]:
    """Return the checks for a backend. One is left out only where the backend's capabilities say that it cannot."""
    capabilities = target._capabilities()
    return [Check(target, mode, body) for body, modes, needs in _BODIES if needs(capabilities) for mode in modes]


def check(*modes: JfcMode, needs: Needs = lambda _: True) -> Callable[[Body], Body]:
    """List a body, for these modes or else for all four."""

    def add(body: Body) -> Body:
        _BODIES.append((body, modes or tuple(JfcMode), needs))
        return body

    return add


def require(condition: object, broken: str) -> None:
    if not condition:  # not ``assert``, which python -O would drop
        raise AssertionError(broken)


@contextmanager
def raises(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds:
        return
    raise AssertionError(f"expected {' or '.join(kind.__name__ for kind in kinds)}, but nothing was raised")


def pattern(size: int, seed: int = 0) -> bytes:
    """Bytes that both ends can make, and in which a shifted or repeated block shows."""
    block = random.Random(seed).randbytes(min(size, 65_521))  # a prime
    return (block * (size // 65_521 + 1))[:size]


def _held() -> set[str]:
    held = {f"thread {thread.name} {thread.ident}" for thread in threading.enumerate()}
    with os.scandir("/proc/self/fd") as entries:
        links = {entry.name: os.path.realpath(entry) for entry in entries}
    return held | {f"descriptor {number} {link}" for number, link in links.items() if not link.endswith("/fd")}
