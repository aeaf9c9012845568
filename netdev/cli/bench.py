"""netdev bench"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import click

from netdev.cli.options import config_option, json_option
from netdev.cli.output import console, print_json, print_table
from netdev.cli.sizes import Seconds, parse_sizes, size_text
from netdev.config.loading import load_config
from netdev.config.values import Config
from netdev.model.enums import JfcMode, PortType, Protocol
from netdev.model.errors import InvalidArgument
from netdev.model.key import NetDevInfo
from netdev.probes.bench import OPERATIONS, Bench


@click.command("bench")
@click.option(
    "--op", type=click.Choice([*OPERATIONS, "allreduce"], case_sensitive=False), default="send", show_default=True
)
@click.option(
    "--sizes",
    default="64,4K,64K,1M,16M",
    show_default=True,
    callback=parse_sizes,
    metavar="LIST",
    help="In bytes, K, M or G.",
)
@click.option("--protocol", type=click.Choice(Protocol, case_sensitive=False), default="TCP", show_default=True)
@click.option("--addr", metavar="ADDR", help="The device's IP address or GID.  [default: loopback]")
@click.option("--peer-addr", metavar="ADDR", help="The other end's device, on this host too.  [default: the same]")
@click.option("--jfc-mode", type=click.Choice(JfcMode, case_sensitive=False), help="Who consumes completions.")
@click.option("--seconds", type=Seconds(0.001, 3600), default=0.5, show_default=True, help="For each figure.")
@click.option(
    "--ranks",
    type=click.IntRange(1, 256),
    metavar="N",
    help="For allreduce, on loopback.  [default: the launcher's, or 2]",
)
@click.option("--algorithm", metavar="NAME", help="For allreduce, as in netdev verify.  [default: auto]")
@config_option
@json_option
def command(
    op: str,
    sizes: tuple[int, ...],
    protocol: Protocol,
    addr: str | None,
    peer_addr: str | None,
    jfc_mode: JfcMode | None,
    seconds: float,
    ranks: int | None,
    algorithm: str | None,
    config: Config,
    as_json: bool,
) -> None:
    """Measure two processes' transfers, or an all-reduce.

    Both processes are on this host. Under a launcher, an all-reduce runs across the job's ranks.
    The data is checked. A send's latency is the round trip; a write's or a read's is the time until it has ended.
    """
    if op == "allreduce":
        if addr or peer_addr or protocol is not Protocol.TCP:
            raise InvalidArgument(
                "an all-reduce takes its devices from the job's plan, and no --addr, --peer-addr or --protocol"
            )
        from netdev.cli.bench_allreduce import bench_allreduce  # late: it loads numpy

        config = load_config(config, jfc_mode=jfc_mode)
        bench_allreduce(ranks, algorithm or "auto", sizes, seconds, config, as_json, _progress(sizes))
        return
    if ranks or algorithm:
        raise InvalidArgument("--ranks and --algorithm are for --op allreduce")
    if addr is None and protocol in (Protocol.RDMA, Protocol.UB):
        raise InvalidArgument(f"--protocol {protocol.name} needs --addr; `netdev show` lists the addresses")
    port_type = PortType.P2P if protocol is Protocol.HCCS_PCIE else PortType.HOST_NET
    addr = addr or "127.0.0.1"
    keys = [NetDevInfo(rank, port_type, protocol, 0, place) for rank, place in enumerate((addr, peer_addr or addr))]
    with _progress(sizes) as on_size:
        report = Bench(op, sizes, seconds, on_size).on_this_host(keys, load_config(config, jfc_mode=jfc_mode))
    if as_json:
        print_json(asdict(report))
        return
    print_table(
        ("size", "round trip us" if op == "send" else "latency us", "p99 us", "GB/s"),
        (
            (
                size_text(row.size_bytes),
                f"{row.latency_us:.1f}",
                f"{row.latency_p99_us:.1f}",
                f"{row.bandwidth_gb_s:.3f}",
            )
            for row in report.rows
        ),
        f"{op} from {keys[0].addr} to {keys[1].addr}: {report.backend} on {report.device}, {report.jfc_mode} mode",
    )


@contextmanager
def _progress(sizes: Sequence[int]) -> Iterator[Callable[[int], None]]:
    """Show a bar in a terminal, and a line for each size elsewhere. No thread redraws it, to spoil the timings."""
    from rich.progress import Progress

    errors = console(stderr=True)
    with Progress(console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("starting", total=len(sizes), completed=-1)

        def on_size(size: int) -> None:
            bar.update(task, description=size_text(size), advance=1, refresh=True)
            if bar.disable:
                errors.print(f"measuring {size_text(size)}")

        yield on_size
