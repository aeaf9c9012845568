"""The enumerations of keys and leases. Members and numbers are HCCL's."""

from enum import Enum, Flag
from typing import Self

from netdev.model.errors import InvalidArgument


class _Named(Enum):
    @classmethod
    def parse(cls, value: object) -> Self:
        """Return the member itself, or the one that has this name in any letter case."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and (name := value.strip().upper().replace("-", "_")) in cls.__members__:
            return cls[name]
        raise InvalidArgument(f"{value!r} is no {cls.__name__}; use one of {', '.join(cls.__members__)}")


class PortType(_Named):
    """Where a port sits: a direct link between accelerators, a NIC on one, or a NIC on the host."""

    P2P = 0
    DEV_NET = 1
    HOST_NET = 2


class Protocol(_Named):
    """What a device speaks. HCCS_PCIE and UB are Ascend's."""

    HCCS_PCIE = 0
    TCP = 1
    RDMA = 2
    UB = 3


class NetworkMode(_Named):
    """Whether the host drives a NIC itself (PEER) or through the accelerator (HDC)."""

    PEER = 0
    HDC = 1


class JfcMode(_Named):
    """Who consumes completions. A JFC is UB's name for a completion queue."""

    NORMAL = 0  # the waiter, asleep until an event wakes it
    STARS_POLL = 1  # a progress thread
    CCU_POLL = 2  # the waiter, spinning
    USER_CTL = 3  # the application, through Lease.poll


class Access(Flag):
    """What peers may do to a region. Its owner can always use it."""

    LOCAL = 0
    REMOTE_READ = 1
    REMOTE_WRITE = 2
