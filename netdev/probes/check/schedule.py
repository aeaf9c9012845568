"""Who probes whom. Every NIC sends and receives in every round, and the rounds number the logarithm of the hosts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from netdev.model.enums import PortType, Protocol
from netdev.model.key import NetDevInfo

NicId = tuple[int, str]  # a host's number, and the NIC's label


class Port(Struct, frozen=True, kw_only=True, array_like=True):
    """One rank's use of one NIC."""

    rank: int
    host: int
    nic: str
    label: str
    protocol: Protocol
    port_type: PortType
    dev_id: int
    addr: str | None
    mtu: int | None
    speed_mbps: int | None
    rail: int

    @property
    def nic_id(self) -> NicId:
        return self.host, self.label

    @property
    def info(self) -> NetDevInfo:
        return NetDevInfo(self.rank, self.port_type, self.protocol, self.dev_id, self.addr)


class Probe(Struct, frozen=True, array_like=True):
    """From one port to another, by their places in the list of ports."""

    source: int
    target: int
    round: int


def schedule(ports: Sequence[Port], should_meet: Callable[[int, int], bool]) -> list[Probe]:
    """In round k each host sends to the one 2^k further along its rail. A last round goes to the next rail.

    ``should_meet`` says whether two ports of different rails are meant to reach each other.
    """
    one_host = len({port.host for port in ports}) == 1
    rails: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, port in enumerate(ports):  # within one host, its ranks stand in for hosts
        rails[port.rail][port.rank if one_host else port.host].append(at)
    rows = [rails[rail] for rail in sorted(rails)]
    probes = []
    for row in rows:
        groups = list(row.values())
        for number in range(max((len(groups) - 1).bit_length(), one_host)):
            for at, group in enumerate(groups):
                probes += [Probe(*pair, number) for pair in _paired(group, groups[(at + (1 << number)) % len(groups)])]
    last = 1 + max((probe.round for probe in probes), default=-1)
    for row, onward in zip(rows, rows[1:] + rows[:1], strict=True) if len(rows) > 1 else ():
        names = list(onward)
        places = {name: at for at, name in enumerate(names)}
        for at, (name, group) in enumerate(row.items()):
            other = names[(places.get(name, at) + 1) % len(names)]
            if one_host or other != name:
                probes += [Probe(*pair, last) for pair in _paired(group, onward[other]) if should_meet(*pair)]
    return probes


def _paired(sources: list[int], targets: list[int]) -> Iterator[tuple[int, int]]:
    return ((sources[at % len(sources)], targets[at % len(targets)]) for at in range(max(len(sources), len(targets))))
