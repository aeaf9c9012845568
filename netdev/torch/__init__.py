"""``import netdev.torch`` adds the backend "netdev" to torch.distributed, for CPU tensors."""

import torch.distributed as dist

from netdev.torch.group import NAME, ProcessGroupNetDev

__all__ = ["register"]


def register() -> None:
    """Make ``init_process_group("netdev")`` work. Importing this package does so, and torch's entry point names it."""
    dist.Backend.register_backend(NAME, ProcessGroupNetDev, devices=["cpu"])


register()
