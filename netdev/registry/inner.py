"""InnerNetDev: the one opened device behind a key."""

import threading
from dataclasses import dataclass

from netdev.backend.contract import Capabilities, Device
from netdev.backend.queue import CompletionQueue
from netdev.backend.work import Tally
from netdev.config.values import Config
from netdev.model.enums import JfcMode, NetworkMode
from netdev.model.errors import Closed
from netdev.model.key import NetDevInfo
from netdev.registry.guard import guarded, release_all
from netdev.registry.tokens import TokenManager


@dataclass(frozen=True)
class Counters:
    """The requests that have ended on a device since it was opened. Accesses that peers make are theirs to count."""

    bytes_out: int  # sent and written
    bytes_in: int  # received and read
    requests: int
    errors: int  # of those requests, how many failed


class InnerNetDev:
    """Shared by all leases of a key, and closed with the last. Only a NetDevManager makes one."""

    def __init__(self, info: NetDevInfo, backend: str, device: Device, config: Config) -> None:
        self.info = info
        self.backend = backend
        self.rdma_handle = device
        self.name: str = device.name
        self.capabilities: Capabilities = device.capabilities
        self.network_mode: NetworkMode = info.network_mode
        self.die_id = device.die_id
        self.func_id = device.func_id
        self.token_id = device.token_id
        self.jfc_mode = config.jfc_mode  # for leases that name none
        self.token_manager = TokenManager(device) if device.capabilities.shared_tokens else None
        self._timeouts = config.timeouts
        self._tallies = {kind: Tally() for kind in ("send", "recv", "write", "read")}
        self._lock = threading.Lock()
        self._queues: dict[JfcMode, CompletionQueue] = {}
        self._closed = False

    def __repr__(self) -> str:
        return f"<InnerNetDev {self.name} by {self.backend}: {self.info}{'' if self.is_valid else ', invalid'}>"

    @property
    def is_valid(self) -> bool:
        """False once it is closed, or its hardware is gone."""
        return not self._closed and self.rdma_handle.is_valid

    @property
    def is_up(self) -> bool:
        """Whether it can carry traffic now: it is valid, its link is up, and it still has the key's address."""
        return self.is_valid and guarded(self.name, lambda: self.rdma_handle.is_up)

    @property
    def counters(self) -> Counters:
        """The bytes, requests and errors so far, of all its leases together."""
        tallies = self._tallies
        return Counters(
            bytes_out=tallies["send"].bytes + tallies["write"].bytes,
            bytes_in=tallies["recv"].bytes + tallies["read"].bytes,
            requests=sum(tally.requests for tally in tallies.values()),
            errors=sum(tally.errors for tally in tallies.values()),
        )

    def jfc(self, mode: JfcMode | str | None = None) -> CompletionQueue:
        """Return the completion queue of a mode, made on first use."""
        mode = self.jfc_mode if mode is None else JfcMode.parse(mode)
        with self._lock:
            if self._closed:
                raise Closed(f"{self.info} is closed")
            if mode not in self._queues:
                self._queues[mode] = guarded(f"{self.name}: making a completion queue", self._make_queue, mode)
            return self._queues[mode]

    def _make_queue(self, mode: JfcMode) -> CompletionQueue:
        return CompletionQueue(mode, self.rdma_handle.completion_source(mode), self._timeouts.request)

    def _close(self) -> None:
        with self._lock:
            self._closed = True
        steps = [queue._close for queue in self._queues.values()]
        if self.token_manager is not None:
            steps.append(self.token_manager._close)
        release_all(self.name, [*steps, self.rdma_handle.close])

    def _abandon(self) -> None:
        self._lock = threading.Lock()
        self._closed = True
        for queue in self._queues.values():
            queue._abandon()
        self.rdma_handle.abandon()
