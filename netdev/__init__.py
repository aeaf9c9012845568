"""Find a machine's NICs, pick one for each rank, open it and move bytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
from netdev.model.events import Event, EventKind
from netdev.model.host import Host
from netdev.model.key import NetDevInfo
from netdev.registry.connection import Connection, Listener
from netdev.registry.events import Subscription
from netdev.registry.inner import Counters, InnerNetDev
from netdev.registry.lease import Lease
from netdev.registry.manager import NetDevManager
from netdev.registry.rails.values import Rail
from netdev.registry.region import Region, RegionSlice

if TYPE_CHECKING:
    from netdev.cluster.errors import JobFailed, RanksMissing
    from netdev.cluster.job import Job, join
    from netdev.cluster.mesh import Mesh
    from netdev.cluster.ray_store import RayStore
    from netdev.cluster.records import RankInfo
    from netdev.cluster.rendezvous import Rendezvous
    from netdev.cluster.wire import JobHandle
    from netdev.discovery.files import load_host, load_hosts
    from netdev.discovery.hostfile import dump_host
    from netdev.discovery.live import discover
    from netdev.discovery.skeleton import overlay
    from netdev.planning.api import plan, select
    from netdev.planning.doctor.api import doctor
    from netdev.planning.doctor.findings import DoctorReport, Finding, Severity
    from netdev.planning.exports.api import env
    from netdev.planning.nics import Fabric
    from netdev.planning.paths.cluster import Cluster
    from netdev.planning.paths.values import ClusterPath, Transport
    from netdev.planning.ranktable.reader import load_rank_table
    from netdev.planning.ranktable.table import RankTable
    from netdev.planning.ranktable.writer import dump_rank_table
    from netdev.planning.values import Choice, HostPlan, Plan
    from netdev.probes.check.report import CheckReport
    from netdev.probes.check.run import check
    from netdev.topology.engine import Topology

# Imported at first use, so that a program pays only for the layers that it calls.
_LATE = {
    "cluster.errors": ("JobFailed", "RanksMissing"),
    "cluster.job": ("Job", "join"),
    "cluster.mesh": ("Mesh",),
    "cluster.ray_store": ("RayStore",),
    "cluster.records": ("RankInfo",),
    "cluster.rendezvous": ("Rendezvous",),
    "cluster.wire": ("JobHandle",),
    "discovery.files": ("load_host", "load_hosts"),
    "discovery.hostfile": ("dump_host",),
    "discovery.live": ("discover",),
    "discovery.skeleton": ("overlay",),
    "planning.api": ("plan", "select"),
    "planning.doctor.api": ("doctor",),
    "planning.doctor.findings": ("Finding", "DoctorReport", "Severity"),
    "planning.exports.api": ("env",),
    "planning.nics": ("Fabric",),
    "planning.paths.cluster": ("Cluster",),
    "planning.paths.values": ("ClusterPath", "Transport"),
    "planning.ranktable.reader": ("load_rank_table",),
    "planning.ranktable.table": ("RankTable",),
    "planning.ranktable.writer": ("dump_rank_table",),
    "planning.values": ("Choice", "HostPlan", "Plan"),
    "probes.check.report": ("CheckReport",),
    "probes.check.run": ("check",),
    "topology.engine": ("Topology",),
}

__all__ = [
    "Access",
    "AccessDenied",
    "BackendUnavailable",
    "CheckReport",
    "Choice",
    "Closed",
    "Cluster",
    "ClusterPath",
    "Config",
    "ConnectFailed",
    "Connection",
    "ConnectionBroken",
    "Counters",
    "DeadlineExceeded",
    "DeviceError",
    "DoctorReport",
    "Event",
    "EventKind",
    "Fabric",
    "Finding",
    "Host",
    "HostPlan",
    "InnerNetDev",
    "InputError",
    "InvalidArgument",
    "JfcMode",
    "Job",
    "JobFailed",
    "JobHandle",
    "Lease",
    "Listener",
    "Mesh",
    "MessageTooLong",
    "NetDevError",
    "NetDevInfo",
    "NetDevManager",
    "NetworkMode",
    "NoSuchDevice",
    "Plan",
    "PlanError",
    "PortType",
    "Protocol",
    "QueueFull",
    "Rail",
    "RankInfo",
    "RankTable",
    "RanksMissing",
    "RayStore",
    "Region",
    "RegionSlice",
    "Rendezvous",
    "Request",
    "Severity",
    "Subscription",
    "Timeouts",
    "Topology",
    "Transport",
    "Unsupported",
    "check",
    "discover",
    "doctor",
    "dump_host",
    "dump_rank_table",
    "env",
    "join",
    "load_config",
    "load_host",
    "load_hosts",
    "load_rank_table",
    "overlay",
    "plan",
    "select",
]


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _LATE.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"netdev.{module}"), name))
        if name == "collectives":
            return import_module("netdev.collectives")
        raise AttributeError(f"module 'netdev' has no attribute {name!r}")
