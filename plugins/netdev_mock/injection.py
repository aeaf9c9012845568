"""Faults on demand."""

from netdev import ConnectionBroken, InvalidArgument, NetDevInfo
from netdev_mock.channel import FABRIC, Health
from netdev_mock.device import MockDevice


class Faults:
    """Makes one manager's mock devices fail, by key. Get it from ``netdev_mock.faults(manager)``."""

    def __init__(self) -> None:
        self._health: dict[NetDevInfo, Health] = {}

    def fail_open(self, info: NetDevInfo, times: int = 1) -> None:
        """Fail the key's next first opens with DeviceError."""
        self._of(info).failing_opens = times

    def queue_full(self, info: NetDevInfo, times: int = 1) -> None:
        """Refuse the next posts on the key's connections with QueueFull. The connections stay sound."""
        self._of(info).refused_posts = times

    def link_down(self, info: NetDevInfo) -> None:
        """Break the key's connections at both ends, and fail new ones until ``link_up``."""
        with FABRIC:
            self._of(info).link_up = False
            self._break(info, "the link of {} is down")

    def link_up(self, info: NetDevInfo) -> None:
        """Allow new connections again. Broken ones stay broken."""
        self._of(info).link_up = True

    def kill(self, info: NetDevInfo) -> None:
        """Act as if the process that opened the key died: its peers' connections break, and its device is invalid."""
        with FABRIC:
            device = self._of(info).device
            if not isinstance(device, MockDevice):
                raise InvalidArgument(f"{info} is not open")
            device.dead = True
            self._break(info, "{} died")

    def _of(self, info: NetDevInfo) -> Health:
        return self._health.setdefault(info, Health())

    def _break(self, info: NetDevInfo, why: str) -> None:
        for channel in list(self._of(info).channels):
            channel.break_both(ConnectionBroken(why.format(info)))
