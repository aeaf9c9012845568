"""netdev snapshot"""

from pathlib import Path

import click

from netdev.cli.options import config_option, from_option
from netdev.config.values import Config
from netdev.discovery.hostfile import dump_host
from netdev.discovery.sources import host_from

host_option = click.option(
    "--host", "name", metavar="NAME", help="Which host, where --from gives several. By default the first."
)
skeleton_option = click.option(
    "--skeleton",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="A cloud vendor's NCCL XML, to lay over a flat VM's devices.",
)


@click.command()
@from_option
@host_option
@skeleton_option
@config_option
@click.option("--json", is_flag=True, expose_value=False, help="A snapshot is always JSON.")
def command(sources: tuple[Path, ...], name: str | None, skeleton: Path | None, config: Config) -> None:
    """Print this machine as a host file, for --from."""
    click.echo(dump_host(host_from(sources, config, name, skeleton)), nl=False)
