"""netdev snapshot"""

from pathlib import Path

import click

from netdev.cli.options import config_option, from_option
from netdev.config.values import Config
from netdev.discovery.hostfile import dump_host
from netdev.discovery.sources import hosts_from
from netdev.model.errors import InvalidArgument


@click.command()
@from_option
@config_option
@click.option("--json", is_flag=True, expose_value=False, help="A snapshot is always JSON.")
def command(sources: tuple[Path, ...], config: Config) -> None:
    """Print this machine as a host file, for --from."""
    hosts = hosts_from(sources, config)
    if len(hosts) > 1:
        raise InvalidArgument(f"a host file holds one host, and --from gives {len(hosts)}")
    click.echo(dump_host(hosts[0]), nl=False)
