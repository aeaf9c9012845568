"""The netdev command. It parses and prints; the logic is in the layers below."""

import logging
from importlib import import_module
from typing import Any

import click

from netdev.cli.output import printable, warn
from netdev.model.errors import InvalidArgument, NetDevError

# Each is the ``command`` of the module of its name, imported only when it is asked for.
COMMANDS = (
    "show",
    "backends",
    "snapshot",
    "topo",
    "plan",
    "env",
    "exec",
    "doctor",
    "paths",
    "check",
    "verify",
    "bench",
    "watch",
)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"netdev.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("netdev"), _Warnings(logging.WARNING)
        log.addHandler(handler)
        ctx.call_on_close(lambda: log.removeHandler(handler))
        try:
            return super().invoke(ctx)
        except NetDevError as error:
            click.echo(f"netdev: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InvalidArgument) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="netdev-manager")
@click.option("--config", metavar="FILE", help="A configuration, in TOML or JSON.")
def main(config: str | None) -> None:
    """Find this machine's NICs, pick one for each rank, and say why.

    Exit status: 0 fine, 1 a fault was found or the request cannot be met, 2 bad input.
    """
