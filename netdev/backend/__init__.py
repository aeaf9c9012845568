"""The contract between netdev and a backend. See docs/backends.md."""

from netdev.backend.batch import Block
from netdev.backend.contract import Acceptor, Backend, Capabilities, Channel, Device, Inventory, Registration
from netdev.backend.hooks import hookimpl
from netdev.backend.matching import find_nic
from netdev.backend.memory import Memory, address_of
from netdev.backend.monitor import Monitor
from netdev.backend.queue import CompletionQueue, CompletionSource
from netdev.backend.work import Driver, Flow, Work
from netdev.model.events import NicState, Traffic

__all__ = [
    "Acceptor",
    "Backend",
    "Block",
    "Capabilities",
    "Channel",
    "CompletionQueue",
    "CompletionSource",
    "Device",
    "Driver",
    "Flow",
    "Inventory",
    "Memory",
    "Monitor",
    "NicState",
    "Registration",
    "Traffic",
    "Work",
    "address_of",
    "find_nic",
    "hookimpl",
]
