"""Find a machine's NICs, pick one for each rank, open it and move bytes."""

from netdev.backend.work import Request
from netdev.config.loading import load_config
from netdev.config.values import Config, Timeouts
from netdev.model.enums import Access, JfcMode, NetworkMode, PortType, Protocol
from netdev.model.errors import (
    AccessDenied,
    BackendUnavailable,
    Closed,
    ConnectFailed,
    ConnectionBroken,
    DeadlineExceeded,
    DeviceError,
    InputError,
    InvalidArgument,
    MessageTooLong,
    NetDevError,
    NoSuchDevice,
    PlanError,
    QueueFull,
    Unsupported,
)
from netdev.model.host import Host
from netdev.model.key import NetDevInfo

__all__ = [
    "Access",
    "AccessDenied",
    "BackendUnavailable",
    "Closed",
    "Config",
    "ConnectFailed",
    "ConnectionBroken",
    "DeadlineExceeded",
    "DeviceError",
    "Host",
    "InputError",
    "InvalidArgument",
    "JfcMode",
    "MessageTooLong",
    "NetDevError",
    "NetDevInfo",
    "NetworkMode",
    "NoSuchDevice",
    "PlanError",
    "PortType",
    "Protocol",
    "QueueFull",
    "Request",
    "Timeouts",
    "Unsupported",
    "load_config",
]
