"""Merges the configuration: arguments override the environment, which overrides the file."""

import json
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from netdev._util.stray_text import refuse_leading_text
from netdev.config.files import STDIN, as_path, parse_text, read_text
from netdev.config.schema import Origin, key_of, keys_of, updated
from netdev.config.values import Config, Timeouts
from netdev.model.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)
T = TypeVar("T")
ConfigLike = Config | str | os.PathLike[str] | None
_SET_BY_VARIABLES = ("backends", "nics", "jfc_mode")
MAX_FILE_BYTES = 16 << 20


def load_config(source: ConfigLike = None, **arguments: Any) -> Config:
    """Return the configuration in force, from a file, the environment and the arguments.

    ``source`` is a file, by default NETDEV_CONFIG's, or a Config, in which case the environment is not read. Each
    keyword argument is a key of the file, and is ignored if None.

    Raises:
        InputError: The file cannot be read, or a key or value is wrong. The message names the file or variable.
        InvalidArgument: ``source`` is neither a Config nor a path.
    """
    config, keys, in_call = Config(), keys_of(Config), Origin("")
    given = {key_of(key, keys, in_call): value for key, value in arguments.items() if value is not None}
    if isinstance(source, Config):  # a dataclass accepts any value, so its values are checked like arguments
        own = {key: value for key in keys if (value := getattr(source, key)) != getattr(config, key)}
        return updated(Config(source=source.source), own | given, in_call)
    if path := source or os.environ.get("NETDEV_CONFIG", "").strip():
        config = _read_file(as_path(path, "the configuration must be a Config or a path"))
    _warn_of_typos("NETDEV_", ("config", *_SET_BY_VARIABLES, *(f"timeout_{key}" for key in keys_of(Timeouts))))
    config = _with_environment(config, "NETDEV_", _SET_BY_VARIABLES)
    config = replace(config, timeouts=_with_environment(config.timeouts, "NETDEV_TIMEOUT_", keys_of(Timeouts)))
    return updated(config, given, in_call)


def backend_options(kind: type[T], name: str, config: Config, by_argument: Mapping[str, Mapping[str, Any]]) -> T:
    """Return a backend's options: those given by argument, else NETDEV_<BACKEND>_<OPTION>, else the file's table."""
    in_file = Origin(str(config.source), folder=_folder_of(config.source)) if config.source else Origin("")
    options = updated(kind(), _options_of(name, config.options), in_file / "options" / name)
    _warn_of_typos(prefix := f"NETDEV_{name.upper().replace('-', '_')}_", tuple(keys_of(kind)))
    options = _with_environment(options, prefix, keys_of(kind))
    return updated(options, _options_of(name, by_argument), Origin("") / "options" / name)


def _warn_of_typos(prefix: str, known: tuple[str, ...]) -> None:
    """Warn of a variable that is close to a known one. An unknown name is no error, since a backend may use it."""
    for name in os.environ:
        if name.startswith(prefix):
            _warn_if_mistyped(name, prefix, known)


@cache  # so that it warns once
def _warn_if_mistyped(name: str, prefix: str, known: tuple[str, ...]) -> None:
    typed = name.removeprefix(prefix).lower()
    if typed not in known and (meant := get_close_matches(typed, known, n=1, cutoff=0.8)):
        log.warning("%s is ignored; did you mean %s%s?", name, prefix, meant[0].upper())


def _options_of(name: str, tables: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    return next((table for key, table in tables.items() if key.lower() == name), {})


def _folder_of(source: Path) -> Path:
    """Return the folder that a configuration's relative paths start from."""
    return Path() if source == STDIN else source.parent


def _read_file(path: Path) -> Config:
    if (suffix := path.suffix.lower()) not in (".toml", ".json") and path != STDIN:
        raise InputError(f"{path}: the name of a configuration file must end in .toml or .json")
    text = read_text(path, MAX_FILE_BYTES)
    if path == STDIN:
        if not text.strip():  # the command before the pipe has probably failed
            raise InputError(f"{path}: the configuration is empty")
        suffix = ".json" if re.search(r"\A\s*\{|^\{", text, re.MULTILINE) else ".toml"
    if suffix == ".json":
        refuse_leading_text(text, path)
    parse = tomllib.loads if suffix == ".toml" else partial(json.loads, object_pairs_hook=_without_duplicates)
    table = parse_text(parse, text, path, suffix[1:].upper())
    config = updated(Config(source=path), table, Origin(str(path), folder=_folder_of(path)))
    log.info("read the configuration from %s", path)
    return config


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def _with_environment(values: T, prefix: str, keys: Iterable[str]) -> T:
    for key in keys:
        if text := os.environ.get(name := prefix + key.upper(), "").strip():
            values = updated(values, {key: text}, Origin(name))
    return values
