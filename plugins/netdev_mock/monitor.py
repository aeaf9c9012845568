"""The events that faults raise."""

import os
from collections import deque
from collections.abc import Mapping

from netdev import Event
from netdev.backend import Monitor, NicState
from netdev_mock.channel import FABRIC


class MockMonitor(Monitor):
    def __init__(self, nics: Mapping[str, NicState], monitors: set["MockMonitor"]) -> None:
        super().__init__(nics)
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        self._news: deque[tuple[str, NicState | None]] = deque()
        self._monitors = monitors
        monitors.add(self)

    def tell(self, name: str, state: NicState | None) -> None:
        self._news.append((name, state))
        os.eventfd_write(self._bell, 1)

    def fileno(self) -> int:
        return self._bell

    def read(self) -> list[Event]:
        os.eventfd_read(self._bell)
        return self.saw(*self._news.popleft())

    def close(self) -> None:
        with FABRIC:
            self.abandon()

    def abandon(self) -> None:
        self._monitors.remove(self)
        os.close(self._bell)
