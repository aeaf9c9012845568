"""Interfaces, routes and rules of this network namespace, from netlink messages."""

import array
import fcntl
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from ipaddress import ip_interface
from typing import Any

from netdev import DeviceError, Host, NetDevInfo
from netdev.backend import Inventory, find_nic
from netdev.model import Interface, InterfaceKind, Route, Rule
from netdev_socket.netlink import ask, listed

_IFF_UP, IFF_RUNNING = 0x1, 0x40
UNUSABLE_ADDRESS = 0x08 | 0x40  # IFA_F_DADFAILED, IFA_F_TENTATIVE: a socket cannot bind to it
_MAIN_TABLE, _LOCAL_TABLE = 254, 255
_UNICAST, _DROPPING = 1, {6, 7, 8}  # route types: blackhole, unreachable, prohibit
_EVERYWHERE = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}

_KIND_BY_HARDWARE = {1: InterfaceKind.ETHERNET, 32: InterfaceKind.INFINIBAND, 772: InterfaceKind.LOOPBACK}
_KIND_BY_DRIVER = {
    **dict.fromkeys(("bond", "team"), InterfaceKind.BOND),
    "vlan": InterfaceKind.VLAN,
    **dict.fromkeys(("macvlan", "macvtap", "ipvlan", "ipvtap"), InterfaceKind.MACVLAN),
    **dict.fromkeys(("veth", "netkit"), InterfaceKind.VETH),
    **dict.fromkeys(("bridge", "openvswitch", "vrf"), InterfaceKind.BRIDGE),
    "ipoib": InterfaceKind.INFINIBAND,
    "dsa": InterfaceKind.ETHERNET,
}


def inventory(machine: Host) -> Inventory:
    async def everything(route: Any) -> list[list[Any]]:
        found = [await listed(route.link("dump")), await listed(route.addr("dump")), [], []]
        for family in _EVERYWHERE:
            found[2] += await listed(route.route("dump", family=family))
            found[3] += await listed(route.rule("dump", family=family))
        return found

    links, addresses, routes, rules = ask(everything)
    names = {link["index"]: link.get_attr("IFLA_IFNAME") for link in links}
    return Inventory(
        interfaces=tuple(_interfaces(links, addresses, names, machine)),
        routes=tuple(route for message in routes for route in _routes(message, names)),
        rules=tuple(dict.fromkeys(rule for message in rules if (rule := _rule(message)))),
    )


def interface_of(info: NetDevInfo) -> tuple[str, int]:
    """Return the name and index of the working interface that holds the key's address."""
    names = dict(socket.if_nameindex())

    async def holder(route: Any) -> Any:
        held = []
        for message in await listed(route.addr("dump")):
            index, text = message["index"], address_in(message)
            if text and index in names:
                # All of 127.0.0.0/8 is the loopback's, though it lists one address.
                within = info.addr and info.addr.is_loopback and info.addr in ip_interface(text).network
                held.append((str(info.addr) if within else text, (names[index], str(index)), index))
        return (await route.link("get", index=find_nic(info, held)))[0]

    link = ask(holder)
    name = link.get_attr("IFLA_IFNAME")
    if not link["flags"] & _IFF_UP:
        raise DeviceError(f"{name} is down; bring it up with: ip link set {name} up")
    return name, link["index"]


def address_in(message: Any) -> str | None:
    if message["family"] not in _EVERYWHERE:
        return None
    # On a point-to-point link IFA_ADDRESS is the far end's.
    return f"{message.get_attr('IFA_LOCAL') or message.get_attr('IFA_ADDRESS')}/{message['prefixlen']}"


def _interfaces(links: list[Any], addresses: list[Any], names: dict[int, str], machine: Host) -> Iterator[Interface]:
    held = defaultdict(list)
    for message in addresses:
        if (text := address_in(message)) and not message["flags"] & UNUSABLE_ADDRESS:
            held[message["index"]].append(text)
    in_sysfs = {interface.name: interface for interface in machine.interfaces}
    functions = {function.address for function in machine.pci}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        for link in links:
            name, mac, kind = names[link["index"]], link.get_attr("IFLA_ADDRESS"), _kind(link)
            # sysfs shows the namespace that mounted it, which need not be this one.
            known = in_sysfs.get(name)
            known = known if known and mac and (known.mac or "").startswith(mac) else Interface(name=name)
            card = link.get_attr("IFLA_PARENT_DEV_NAME")
            stacked = kind is not InterfaceKind.VETH and link.get_attr("IFLA_LINK_NETNSID") is None
            yield Interface(
                name=name,
                kind=kind,
                up=bool(link["flags"] & IFF_RUNNING),
                mtu=link.get_attr("IFLA_MTU"),
                speed_mbps=known.speed_mbps or _speed_mbps(control, name),
                addresses=tuple(held[link["index"]]),
                pci=known.pci or (card if card in functions else None),
                master=names.get(link.get_attr("IFLA_MASTER")),
                parent=names.get(link.get_attr("IFLA_LINK")) if stacked else None,
                mac=known.mac or mac,
            )


def _kind(link: Any) -> InterfaceKind:
    # Any other virtual driver (tun, wireguard, vxlan, dummy, ...) has no wire of its own.
    driver = link.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND")
    if driver:
        return _KIND_BY_DRIVER.get(driver, InterfaceKind.TUNNEL)
    return _KIND_BY_HARDWARE.get(link["ifi_type"], InterfaceKind.TUNNEL)


def _speed_mbps(control: socket.socket, name: str) -> int | None:
    """Ask with ETHTOOL_GSET, which any user may, in any namespace. pyroute2's Ethtool is slow, and noisy if refused."""
    settings = array.array("B", struct.pack("I40x", 1))
    try:
        fcntl.ioctl(control, 0x8946, struct.pack("16sP16x", name.encode(), settings.buffer_info()[0]))
    except OSError:
        return None
    low, high = struct.unpack_from("12xH14xH", settings)
    speed: int = high << 16 | low
    return speed if speed not in (0, 0xFFFF, 0xFFFF_FFFF) else None


def _routes(message: Any, names: dict[int, str]) -> Iterator[Route]:
    table = message.get_attr("RTA_TABLE") or message["table"]
    if message["family"] not in _EVERYWHERE or table == _LOCAL_TABLE or message["type"] not in {_UNICAST, *_DROPPING}:
        return
    to = f"{message.get_attr('RTA_DST') or _EVERYWHERE[message['family']]}/{message['dst_len']}"
    hops = [(hop, hop["oif"]) for hop in message.get_attr("RTA_MULTIPATH") or ()]
    for hop, index in hops or [(message, message.get_attr("RTA_OIF"))]:
        yield Route(
            to=to,
            via=hop.get_attr("RTA_GATEWAY") or (hop.get_attr("RTA_VIA") or {}).get("addr"),
            interface=names.get(index) if message["type"] == _UNICAST else None,
            metric=message.get_attr("RTA_PRIORITY"),
            table=None if table == _MAIN_TABLE else table,
            src=message.get_attr("RTA_PREFSRC"),
        )


def _rule(message: Any) -> Rule | None:
    """Return a rule that looks a table up for this host's own, unmarked packets; None for any other."""
    table = message.get_attr("FRA_TABLE") or message["table"]
    inverted = message["flags"] & 0x2
    foreign = message.get_attr("FRA_FWMARK") or message.get_attr("FRA_IIFNAME") not in (None, "lo")
    if message["family"] not in _EVERYWHERE or message["action"] != 1 or table in (0, _LOCAL_TABLE):
        return None
    if inverted or foreign:
        return None
    source, target = message.get_attr("FRA_SRC"), message.get_attr("FRA_DST")
    return Rule(
        table=table,
        priority=message.get_attr("FRA_PRIORITY") or 0,
        src=source and f"{source}/{message['src_len']}",
        to=target and f"{target}/{message['dst_len']}",
        interface=message.get_attr("FRA_OIFNAME"),
    )
