"""The parts of a ``netdev.Host``, for programs and backends that read or build one."""

from netdev.model.host import (
    Cpu,
    Gid,
    GidType,
    Gpu,
    Host,
    Interface,
    InterfaceKind,
    LinkLayer,
    PciFunction,
    PortState,
    RdmaPort,
    Route,
    Rule,
    UbPort,
)
from netdev.model.key import Address, parse_address

__all__ = [
    "Address",
    "Cpu",
    "Gid",
    "GidType",
    "Gpu",
    "Host",
    "Interface",
    "InterfaceKind",
    "LinkLayer",
    "PciFunction",
    "PortState",
    "RdmaPort",
    "Route",
    "Rule",
    "UbPort",
    "parse_address",
]
