"""The socket backend: TCP over IPv4 and IPv6, with one-sided access. See docs/socket.md."""

from netdev.backend import Backend, hookimpl
from netdev_socket.backend import SocketBackend

__all__: list[str] = []


@hookimpl
def netdev_backend() -> type[Backend]:
    return SocketBackend
