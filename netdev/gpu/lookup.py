"""Finds the GPU behind an address. A runtime is loaded only when memory of its kind turns up."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import cast

from netdev.gpu.contract import Gpu
from netdev.model.errors import InvalidArgument, Unsupported

# Each has ``ordinal_of(address)`` and ``gpu(ordinal)``.
_MODULES = {"simulated": "netdev.gpu.simulated", "cuda": "netdev.gpu.cuda", "rocm": "netdev.gpu.hip"}


def gpu_at(address: int, kind: str | None = None) -> Gpu:
    """Return the GPU that holds an address. ``kind`` is that of ``Memory.gpu``, if it is known.

    Raises:
        InvalidArgument: No GPU of this process has memory there.
        Unsupported: The driver of that kind cannot be loaded.
    """
    if kind is None:
        for each, module in _MODULES.items():
            if each != "simulated" or module in sys.modules:
                with suppress(InvalidArgument, Unsupported):
                    return gpu_at(address, each)
    elif (ordinal := (runtime := import_module(_MODULES[kind])).ordinal_of(address)) is not None:
        found: Gpu = runtime.gpu(ordinal)
        return found
    raise InvalidArgument(f"no GPU of this process has memory at {address:#x}")


def gpu_numbered(ordinal: int) -> Gpu:
    """Return the real GPU that has this number in this process.

    Raises:
        Unsupported: No driver can be loaded.
    """
    try:
        found = import_module(_MODULES["cuda"]).gpu(ordinal)
    except Unsupported as no_cuda:
        try:
            found = import_module(_MODULES["rocm"]).gpu(ordinal)
        except Unsupported as no_rocm:
            raise Unsupported(f"{no_cuda}; nor can ROCm be used: {no_rocm.__cause__ or no_rocm}") from None
    return cast(Gpu, found)
