"""The built-in rules. docs/findings.md has a row for each code."""

from collections.abc import Callable, Iterable

from netdev.backend.hooks import hookimpl
from netdev.planning.doctor import cluster, pcie, ports, variables
from netdev.planning.doctor.checkup import Checkup
from netdev.planning.doctor.findings import Finding


@hookimpl
def netdev_rules() -> list[Callable[[Checkup], Iterable[Finding]]]:
    return [
        ports.no_usable_nic,
        ports.unusable_ports,
        ports.rdma_inaccessible,
        ports.gid_index_differs,
        ports.memlock_low,
        ports.shared_subnet,
        pcie.pcie_degraded,
        pcie.acs_enabled,
        pcie.no_gpudirect,
        pcie.locality_unknown,
        cluster.transport_mismatch,
        cluster.rail_mismatch,
        cluster.control_mismatch,
        cluster.duplicate_address,
        cluster.mtu_mismatch,
        cluster.host_differs,
        variables.env_conflict,
    ]
