"""Tensors as arrays that share their memory, and torch's reductions in terms of ours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from netdev.collectives.arrays import as_bytes, dtype_of
from netdev.collectives.communicator import Reduction
from netdev.collectives.kinds import DataType
from netdev.model.errors import InvalidArgument, Unsupported

Array = NDArray[Any]
_Kind = dist.ReduceOp.RedOpType
_REDUCTIONS: dict[Any, Reduction] = {
    _Kind.SUM: "sum",
    _Kind.AVG: "sum",
    _Kind.PRODUCT: "prod",
    _Kind.MAX: "max",
    _Kind.MIN: "min",
    _Kind.BAND: np.bitwise_and,
    _Kind.BOR: np.bitwise_or,
    _Kind.BXOR: np.bitwise_xor,
}
_ON_BOOLS: dict[Reduction, Reduction] = {"sum": "max", "prod": "min"}  # so that they stay 0 or 1
_NOT_IN_NUMPY = {
    torch.bfloat16: DataType.BFP16,
    torch.float8_e4m3fn: DataType.FP8E4M3,
    torch.float8_e5m2: DataType.FP8E5M2,
}


def check(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise Unsupported(f"the netdev backend takes dense CPU tensors, not {tensor.layout} on {tensor.device}")


def only(things: Sequence[Any]) -> Any:
    if len(things) != 1:
        raise InvalidArgument(f"the netdev backend takes one tensor, or one list of them, a call; not {len(things)}")
    return things[0]


def read(tensor: torch.Tensor) -> Array:
    """Return the elements in order, flat. Unless the tensor is contiguous, that is a copy."""
    if tensor.requires_grad or not tensor.is_contiguous() or tensor.is_conj():
        tensor = tensor.detach().resolve_conj().contiguous()
    try:
        array: Array = tensor.numpy().reshape(-1)
    except TypeError:
        raw: Array = tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
        kind = _NOT_IN_NUMPY.get(tensor.dtype)
        return raw.view(dtype_of(kind) if kind else f"V{tensor.element_size()}")
    return array.view(np.uint8) if tensor.dtype is torch.bool else array


@contextmanager
def written(tensor: torch.Tensor) -> Iterator[Array]:
    dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    yield read(dense)
    if dense is not tensor:
        tensor.data.copy_(dense)


def joined(tensors: Sequence[torch.Tensor]) -> Array:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise InvalidArgument("the tensors of one list must have one dtype")
    return np.concatenate([read(tensor) for tensor in tensors])


def room_for(tensors: Sequence[torch.Tensor]) -> Array:
    return np.empty(sum(tensor.nbytes for tensor in tensors), np.uint8)


def spread(whole: Array, tensors: Sequence[torch.Tensor]) -> None:
    start, data = 0, as_bytes(whole)
    for tensor in tensors:
        with written(tensor) as array:
            as_bytes(array)[:] = data[start : start + array.nbytes]
            start += array.nbytes


def reduction(op: dist.ReduceOp, tensor: torch.Tensor, ranks: int) -> tuple[Reduction, Callable[[torch.Tensor], Any]]:
    """Return our operator, and what is then to be done to the result."""
    kind = op.op
    if (ours := _REDUCTIONS.get(kind)) is None:
        raise Unsupported(f"the netdev backend has no {kind.name} reduction")
    if kind == _Kind.AVG:
        rounding = None if tensor.is_floating_point() else "trunc"
        return ours, lambda result: result.data.div_(ranks, rounding_mode=rounding)
    return _ON_BOOLS.get(ours, ours) if tensor.dtype is torch.bool else ours, _as_it_is


def _as_it_is(_result: torch.Tensor) -> None:
    pass
