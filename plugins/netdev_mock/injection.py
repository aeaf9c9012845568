"""Faults on demand."""

from collections.abc import Callable
from dataclasses import replace

from netdev import ConnectionBroken, InvalidArgument, NetDevInfo, NoSuchDevice, Protocol
from netdev.backend import Monitor, NicState
from netdev.model import parse_address
from netdev_mock.channel import FABRIC, Health
from netdev_mock.device import MockDevice, Nic
from netdev_mock.monitor import MockMonitor


class Faults:
    """Makes one manager's mock devices fail, by key. Get it from ``netdev_mock.faults(manager)``.

    Subscribers get the events that a real NIC would raise.
    """

    def __init__(self, nic_of: Callable[[NetDevInfo], Nic], nics: dict[str, NicState]) -> None:
        self._health: dict[NetDevInfo, Health] = {}
        self._nic_of = nic_of
        self._sound = nics  # each NIC as it is without faults
        self._nics = dict(nics)
        self._monitors: set[MockMonitor] = set()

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
            self._announce(info)

    def black_hole(self, info: NetDevInfo) -> None:
        """Let nothing through until ``link_up``, with no error and no event: requests wait, and connects time out."""
        self._of(info).silent = True

    def link_up(self, info: NetDevInfo) -> None:
        """Allow new connections again, and deliver what a black hole held. Broken connections stay broken."""
        with FABRIC:
            health = self._of(info)
            health.link_up, health.silent = True, False
            for channel in list(health.channels):
                channel.resume()
            FABRIC.notify_all()
            self._announce(info)

    def remove_address(self, info: NetDevInfo) -> None:
        """Take the key's address or GID off its NIC. That is as bad as a link down, until ``restore_address``."""
        with FABRIC:
            self._of(info).has_address = False
            self._break(info, "{} lost its address")
            self._announce(info)

    def restore_address(self, info: NetDevInfo) -> None:
        with FABRIC:
            self._of(info).has_address = True
            self._announce(info)

    def kill(self, info: NetDevInfo) -> None:
        """Act as if the process that opened the key died: its peers' connections break, and its device is invalid.

        To subscribers the device is removed, and added when it is next opened.
        """
        with FABRIC:
            device = self._of(info).device
            if not isinstance(device, MockDevice):
                raise InvalidArgument(f"{info} is not open")
            device.dead = True
            self._break(info, "{} died")
            self._announce(info)

    def _of(self, info: NetDevInfo) -> Health:
        return self._health.setdefault(info, Health())

    def _break(self, info: NetDevInfo, why: str) -> None:
        for channel in list(self._of(info).channels):
            channel.break_both(ConnectionBroken(why.format(info)))

    def _monitor(self) -> Monitor:
        with FABRIC:
            return MockMonitor(self._nics, self._monitors)

    def _announce(self, info: NetDevInfo) -> None:
        """Tell the monitors the state of the key's NIC."""
        try:
            name = self._nic_of(info).name
        except NoSuchDevice:
            return
        with FABRIC:
            health = self._of(info)
            if isinstance(health.device, MockDevice) and health.device.dead:
                self._nics.pop(name, None)
            else:
                self._nics[name] = _state(self._sound.get(name) or _invented(info), info, health)
            for monitor in self._monitors:
                monitor.tell(name, self._nics.get(name))


def _invented(info: NetDevInfo) -> NicState:
    held = [] if info.addr is None else [str(info.addr)]
    if info.protocol is Protocol.RDMA:
        return NicState(True, gids=frozenset(enumerate(held)))
    return NicState(True, frozenset(held))


def _state(sound: NicState, info: NetDevInfo, health: Health) -> NicState:
    def kept(text: str) -> bool:
        return health.has_address or info.addr is None or parse_address(text).packed != info.addr.packed

    return replace(
        sound,
        up=sound.up and health.link_up,
        addresses=frozenset(filter(kept, sound.addresses)),
        gids=frozenset(entry for entry in sound.gids if kept(entry[1])),
    )
