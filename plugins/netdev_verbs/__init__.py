"""The verbs backend: InfiniBand and RoCE through pyverbs. See docs/rdma.md."""

from netdev.backend import Backend, hookimpl
from netdev_verbs.backend import VerbsBackend

__all__: list[str] = []


@hookimpl
def netdev_backend() -> type[Backend]:
    return VerbsBackend
