"""The options that commands share."""

from pathlib import Path
from typing import Any

import click

from netdev.config.loading import load_config


def _load(context: click.Context, _option: click.Parameter, path: str | None) -> Any:
    # The option may also stand before the command's name.
    return None if context.resilient_parsing else load_config(path or context.find_root().params.get("config"))


config_option = click.option("--config", metavar="FILE", callback=_load, help="A configuration, in TOML or JSON.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
from_option = click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="PATH",
    type=click.Path(path_type=Path, readable=False),
    help="In place of this machine: a host file, a folder of them, a sysfs tree, or NCCL, RCCL or hwloc XML.",
)
