"""What torchrun, MPI and Slurm tell a process of its place in the job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from netdev.model.errors import InputError, InvalidArgument
from netdev.model.key import Address
from netdev.planning.addresses import parse_peer

# The local rank, the ranks on this host, and the rank. The innermost launcher comes first: srun often starts torchrun.
_LAUNCHERS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_RANK"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_RANKID"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID"),
)


@dataclass(frozen=True)
class Launch:
    local_rank: int | None = None
    local_size: int | None = None
    rank: int | None = None
    root: Address | None = None  # MASTER_ADDR, unless it is a name


def read_launch(environ: Mapping[str, str]) -> Launch:
    root = _root(environ)
    for local_rank, local_size, rank in _LAUNCHERS:
        local = _number(environ, local_rank)
        if local is None:
            continue
        if local_rank != "SLURM_LOCALID":
            return Launch(local, _number(environ, local_size), _number(environ, rank), root)
        # A batch script has SLURM_LOCALID=0 too, but it is no task of a step.
        if local or "SLURM_STEP_ID" in environ or "SLURM_JOB_ID" not in environ:
            return Launch(local, _slurm_tasks(environ, local_size), _number(environ, rank), root)
    return Launch(root=root)


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    if text in ("", "-1"):  # training scripts use -1 for "not distributed"
        return None
    if not re.fullmatch("[0-9]{1,9}", text):
        raise InputError(f"{name}: expected a whole number from 0, got {text!r:.60}")
    return int(text)


def _slurm_tasks(environ: Mapping[str, str], name: str) -> int | None:
    """Read this node's count from a list such as ``8(x3),4``."""
    node = _number(environ, "SLURM_NODEID") or 0
    for tasks, repeats in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", environ.get(name, "")):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def _root(environ: Mapping[str, str]) -> Address | None:
    try:
        return parse_peer(environ.get("MASTER_ADDR", ""))
    except InvalidArgument:
        return None


def bind_to(cpus: str | None) -> str | None:
    """Keep this process on a list of CPUs, within those that it was given. Returns why not, if it cannot be."""
    ranges = [(int(low), int(high or low)) for low, high in re.findall("([0-9]+)(?:-([0-9]+))?", cpus or "")]
    allowed = {cpu for cpu in os.sched_getaffinity(0) if any(low <= cpu <= high for low, high in ranges)}
    if not allowed:
        return f"not bound: this process may use none of CPUs {cpus}" if cpus else "not bound: no rank's CPUs are known"
    os.sched_setaffinity(0, allowed)
    return None
