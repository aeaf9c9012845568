"""Find a machine's NICs, pick one for each rank, open it and move bytes."""

from netdev.backend.work import Request
from netdev.cluster.errors import JobFailed, RanksMissing
from netdev.cluster.job import Job, join
from netdev.cluster.ray_store import RayStore
from netdev.cluster.records import RankInfo
from netdev.cluster.rendezvous import Rendezvous
from netdev.cluster.wire import JobHandle
from netdev.config.loading import load_config
from netdev.config.values import Config, Timeouts
from netdev.discovery.files import load_host, load_hosts
from netdev.discovery.hostfile import dump_host
from netdev.discovery.live import discover
from netdev.discovery.skeleton import overlay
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
from netdev.registry.connection import Connection, Listener
from netdev.registry.inner import InnerNetDev
from netdev.registry.lease import Lease
from netdev.registry.manager import NetDevManager
from netdev.registry.region import Region, RegionSlice
from netdev.topology.engine import Topology

__all__ = [
    "Access",
    "AccessDenied",
    "BackendUnavailable",
    "Closed",
    "Config",
    "ConnectFailed",
    "Connection",
    "ConnectionBroken",
    "DeadlineExceeded",
    "DeviceError",
    "Host",
    "InnerNetDev",
    "InputError",
    "InvalidArgument",
    "JfcMode",
    "Job",
    "JobFailed",
    "JobHandle",
    "Lease",
    "Listener",
    "MessageTooLong",
    "NetDevError",
    "NetDevInfo",
    "NetDevManager",
    "NetworkMode",
    "NoSuchDevice",
    "PlanError",
    "PortType",
    "Protocol",
    "QueueFull",
    "RankInfo",
    "RanksMissing",
    "RayStore",
    "Region",
    "RegionSlice",
    "Rendezvous",
    "Request",
    "Timeouts",
    "Topology",
    "Unsupported",
    "discover",
    "dump_host",
    "join",
    "load_config",
    "load_host",
    "load_hosts",
    "overlay",
]
