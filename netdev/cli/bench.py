"""The ``netdev bench`` command."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

import click
from click.core import ParameterSource

from netdev._util.text import counted
from netdev.backend.blocks import MAX_BLOCKS
from netdev.cli.options import config_for_ranks, config_option, json_option
from netdev.cli.output import console, print_json, print_table
from netdev.cli.sizes import Seconds, parse_sizes, size_text
from netdev.config.launcher import read_rank_env
from netdev.config.loading import load_config
from netdev.config.values import Config
from netdev.model.enums import JfcMode, PortType, Protocol
from netdev.model.errors import InvalidArgument
from netdev.model.key import NetDevInfo
from netdev.probes.bench import OPERATIONS, OnSize, measure_pair

log = logging.getLogger(__name__)
_PROTOCOLS = click.Choice(Protocol, case_sensitive=False)
_OPS = click.Choice([*OPERATIONS, "allreduce"], case_sensitive=False)


def _parse_page(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if len(sizes := parse_sizes(context, option, text)) > 1 or not sizes[0]:
        raise click.BadParameter(f"{text!r} is not one size above 0, such as 32K")
    return sizes[0]


@click.command("bench")
@click.option("--op", type=_OPS, default="send", show_default=True, help="What to measure.")
@click.option(
    "--sizes",
    default="64,4K,64K,1M,16M",
    show_default=True,
    callback=parse_sizes,
    metavar="LIST",
    help="Message sizes, in bytes or with K, M or G.",
)
@click.option("--protocol", type=_PROTOCOLS, default="TCP", show_default=True, help="RDMA and UB need --addr.")
@click.option(
    "--addr", metavar="LIST", help="The device's IP address or GID, or one for each rail.  [default for TCP: loopback]"
)
@click.option("--peer-addr", metavar="LIST", help="The peer's devices, also on this host.  [default: --addr]")
@click.option("--rails", type=click.IntRange(1, 16), metavar="N", help="Rails at each end.  [default: as in --addr]")
@click.option("--page-size", callback=_parse_page, metavar="SIZE", help="Write or read each size as a batch of pages.")
@click.option("--gpu", is_flag=True, help="Keep both buffers on the first visible GPU.")
@click.option("--jfc-mode", type=click.Choice(JfcMode, case_sensitive=False), help="Which thread consumes completions.")
@click.option("--seconds", type=Seconds(0.001, 3600), default=0.5, show_default=True, help="Time for each measurement.")
@click.option(
    "--ranks",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Ranks to start on loopback for allreduce.  [default: from the launcher, or 2]",
)
@click.option("--algorithm", metavar="NAME", help="The allreduce algorithm, as in netdev verify.  [default: auto]")
@config_option
@json_option
def command(
    op: str,
    sizes: tuple[int, ...],
    protocol: Protocol,
    addr: str | None,
    peer_addr: str | None,
    rails: int | None,
    page_size: int | None,
    gpu: bool,
    jfc_mode: JfcMode | None,
    seconds: float,
    ranks: int | None,
    algorithm: str | None,
    config: Config,
    as_json: bool,
) -> None:
    """Measure point-to-point transfers, or an all-reduce.

    Both processes are on this host. Under a launcher, an all-reduce runs across the job's ranks. It takes none
    of the options that choose a device, rails, pages or a GPU.
    The data is checked. A send's latency is the round trip; a write's or a read's is the time to completion.
    """
    config = load_config(config, jfc_mode=jfc_mode)
    if op == "allreduce":
        if addr or peer_addr or protocol is not Protocol.TCP:
            raise InvalidArgument("--op allreduce takes no --addr, --peer-addr or --protocol: it uses the job's plan")
        if rails or page_size or gpu:
            raise InvalidArgument("--rails, --page-size and --gpu do not apply to --op allreduce")
        if click.get_current_context().get_parameter_source("protocol") is not ParameterSource.DEFAULT:
            log.warning("--op allreduce ignores --protocol; to keep it off shm, set NETDEV_BACKENDS=socket")
        _allreduce(ranks, algorithm or "auto", sizes, seconds, config, as_json)
        return
    if ranks or algorithm:
        raise InvalidArgument("--ranks and --algorithm apply only to --op allreduce")
    if page_size and op == "send":
        raise InvalidArgument("--page-size needs --op write or --op read")
    if page_size and max(sizes) > page_size * MAX_BLOCKS:
        raise InvalidArgument(f"{size_text(max(sizes))} is over {MAX_BLOCKS:,} pages of {size_text(page_size)}")
    ours, theirs = _keys(protocol, addr, peer_addr, rails)
    with _progress(sizes) as on_size:
        report = measure_pair(ours + theirs, config, op, sizes, seconds, on_size, page_bytes=page_size, gpu=gpu)
    if as_json:
        print_json(asdict(report) | {"page_bytes": page_size, "gpu": gpu})
        return
    rows = (
        (size_text(row.size_bytes), f"{row.latency_us:.1f}", f"{row.latency_p99_us:.1f}", f"{row.bandwidth_gb_s:.3f}")
        for row in report.rows
    )
    what = op + (f" of {size_text(page_size)} pages" if page_size else "") + (" in GPU memory" if gpu else "")
    if ours[0].addr:
        what += " from {} to {}".format(*(",".join(str(key.addr) for key in end) for end in (ours, theirs)))
    title = f"{what}: {report.backend} on {report.device}, {report.jfc_mode} mode"
    print_table(("size", "round trip us" if op == "send" else "latency us", "p99 us", "GB/s"), rows, title)


def _keys(protocol: Protocol, addr: str | None, peer_addr: str | None, rails: int | None) -> list[list[NetDevInfo]]:
    """Return the keys of each end, one for each rail."""
    if protocol is Protocol.SHM:
        if addr or peer_addr or (rails or 1) > 1:
            raise InvalidArgument("--protocol SHM takes no --addr, --peer-addr or --rails")
        return [[NetDevInfo(rank, PortType.P2P, protocol)] for rank in (0, 1)]
    if addr is None and protocol in (Protocol.RDMA, Protocol.UB):
        raise InvalidArgument(f"--protocol {protocol.name} needs --addr; `netdev show` lists the addresses")
    ours = addr.split(",") if addr else [f"127.0.0.{rail + 1}" for rail in range(rails or 1)]
    theirs = peer_addr.split(",") if peer_addr else ours
    if not len(ours) == len(theirs) == (count := rails or len(ours)):
        raise InvalidArgument(f"--addr and --peer-addr need one address a rail, for {counted(count, 'rail')}")
    port_type = PortType.P2P if protocol is Protocol.HCCS_PCIE else PortType.HOST_NET
    return [
        [NetDevInfo(rank, port_type, protocol, rail, place.strip()) for rail, place in enumerate(end)]
        for rank, end in enumerate((ours, theirs))
    ]


def _allreduce(
    ranks: int | None, algorithm: str, sizes: Sequence[int], seconds: float, config: Config, as_json: bool
) -> None:
    """Run as one rank of the launcher's job, or else start ``ranks`` ranks on loopback."""
    # Imported here because they load numpy and the planner, which the other operations do not need.
    from netdev.collectives import Algorithm
    from netdev.job.job import join
    from netdev.probes.allreduce import measure
    from netdev.probes.spawn import spawned

    algorithm = Algorithm.parse(algorithm).value
    with ExitStack() as stack:
        if ranks is None and read_rank_env(os.environ).launcher:
            job = stack.enter_context(join(config=config))
        else:
            options: dict[str, object] = {"op": "allreduce", "algorithm": algorithm, "jfc_mode": config.jfc_mode.name}
            options |= {"sizes": ",".join(map(str, sizes)), "seconds": seconds, "config": config_for_ranks(config)}
            root = stack.enter_context(spawned(ranks or 2, "bench", options))
            job = stack.enter_context(join(0, ranks or 2, root, config=config))
        on_size = (lambda _: None) if job.rank else stack.enter_context(_progress(sizes))
        report = measure(job, sizes, seconds, algorithm, on_size)
    if job.rank:
        return
    if as_json:
        print_json(asdict(report))
        return
    rows = []
    for row in report.rows:
        figures = f"{row.time_us:.1f}", f"{row.algbw_gb_s:.3f}", f"{row.busbw_gb_s:.3f}"
        rows.append((size_text(row.size_bytes), "in" if row.in_place else "out", *figures))
    title = f"allreduce ({algorithm}) of fp32, {counted(report.ranks, 'rank')}: {report.backend} on {report.device}"
    print_table(("size", "place", "time us", "algbw GB/s", "busbw GB/s"), rows, title)


@contextmanager
def _progress(sizes: Sequence[int]) -> Iterator[OnSize]:
    """Show a bar in a terminal, or else a line for each size. It has no redraw thread, which would skew timings."""
    from rich.progress import Progress

    errors = console(stderr=True)
    with Progress(console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("starting", total=len(sizes), completed=-1)

        def on_size(size: int) -> None:
            bar.update(task, description=size_text(size), advance=1, refresh=True)
            if bar.disable:
                errors.print(f"measuring {size_text(size)}")

        yield on_size
