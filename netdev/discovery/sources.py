"""The hosts that a command works on."""

from collections.abc import Sequence

from netdev.config.files import nearest
from netdev.config.loading import ConfigLike
from netdev.discovery.files import MAX_FILE_BYTES, PathLike, load_host, load_hosts
from netdev.discovery.live import discover, log
from netdev.discovery.skeleton import overlay
from netdev.model.errors import InvalidArgument
from netdev.model.host import Host

__all__ = ["MAX_FILE_BYTES", "PathLike", "host_from", "hosts_from", "load_host", "load_hosts"]


def hosts_from(paths: Sequence[PathLike], config: ConfigLike) -> list[Host]:
    """Return the hosts of a command's --from, or this machine, and log what their readers warned of."""
    if not paths:
        return [discover(config)]
    hosts = load_hosts(*paths)
    warned: dict[str, list[str]] = {}
    for host in hosts:
        for warning in host.warnings:
            warned.setdefault(warning, []).append(host.hostname)
    for warning, (first, *others) in warned.items():
        log.warning("%s%s: %s", first, f" and {len(others)} more" if others else "", warning)
    return hosts


def host_from(paths: Sequence[PathLike], config: ConfigLike, name: str | None, skeleton: PathLike | None) -> Host:
    """Return the one host of a command that shows one: the named or else the first, with a skeleton laid over it."""
    hosts = hosts_from(paths, config)
    names = [host.hostname for host in hosts]
    if name is None and len(hosts) > 1:
        log.warning("--from gives %d hosts, and this is the first, %s; --host names another", len(hosts), names[0])
    if name is not None and name not in names:
        raise InvalidArgument(f"--host: there is no host {name!r}; {nearest(name, names)}")
    host = hosts[0 if name is None else names.index(name)]
    if skeleton is None:
        return host
    laid = overlay(host, load_host(skeleton))
    for warning in laid.warnings[len(host.warnings) :]:
        log.warning("%s", warning)
    return laid
