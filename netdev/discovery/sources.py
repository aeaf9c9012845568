"""The hosts that a command works on."""

from collections import Counter
from collections.abc import Sequence

from netdev.config.files import nearest
from netdev.config.loading import ConfigLike
from netdev.discovery.files import PathLike, load_host, load_hosts
from netdev.discovery.live import discover, log
from netdev.discovery.skeleton import overlay
from netdev.model.errors import InvalidArgument
from netdev.model.host import Host


def host_names(hosts: Sequence[Host]) -> list[str]:
    """Return what messages call each host. Those that share a hostname add their place, from 1: ``localhost#3``."""
    counts = Counter(host.hostname for host in hosts)
    return [host.hostname + (f"#{at}" if counts[host.hostname] > 1 else "") for at, host in enumerate(hosts, 1)]


def place_of(name: str, hosts: Sequence[Host]) -> int:
    """Return the index of the host that a user names."""
    names = host_names(hosts)
    if name in names:
        return names.index(name)
    if alike := [own for own, host in zip(names, hosts, strict=True) if host.hostname == name]:
        raise InvalidArgument(f"{len(alike)} hosts are called {name!r}; say which, as in {alike[-1]!r}")
    raise InvalidArgument(f"there is no host {name!r}; {nearest(name, names)}")


def hosts_from(paths: Sequence[PathLike], config: ConfigLike) -> list[Host]:
    """Return the hosts of a command's --from, or this machine, and log what their readers warned of."""
    if not paths:
        return [discover(config)]
    hosts = load_hosts(*paths)
    warned: dict[str, list[str]] = {}
    for host, name in zip(hosts, host_names(hosts), strict=True):
        for warning in host.warnings:
            warned.setdefault(warning, []).append(name)
    for warning, (first, *others) in warned.items():
        log.warning("%s%s: %s", first, f" and {len(others)} more" if others else "", warning)
    return hosts


def warn_of_first(hosts: Sequence[Host], name: str | None) -> None:
    if name is None and len(hosts) > 1:
        first = hosts[0].hostname
        log.warning("--from gives %d hosts, and this is the first, %s; --host names another", len(hosts), first)


def host_from(paths: Sequence[PathLike], config: ConfigLike, name: str | None, skeleton: PathLike | None) -> Host:
    """Return the one host of a command that shows one: the named or else the first, with a skeleton laid over it."""
    hosts = hosts_from(paths, config)
    names = [host.hostname for host in hosts]
    warn_of_first(hosts, name)
    place = 0 if name is None else names.index(name) if name in names else place_of(name, hosts)
    if name is not None and names.count(name) > 1:
        log.warning("%d hosts are called %s, and this is %s", names.count(name), name, host_names(hosts)[place])
    host = hosts[place]
    if skeleton is None:
        return host
    laid = overlay(host, load_host(skeleton))
    for warning in laid.warnings[len(host.warnings) :]:
        log.warning("%s", warning)
    return laid
