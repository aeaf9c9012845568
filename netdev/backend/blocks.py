"""The blocks of a batch as one array, so that no Python needs to run for each.

numpy is imported by the first batch: it takes a tenth of a second and starts threads, which ``import netdev`` must not.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any, overload

from netdev.model.errors import InvalidArgument

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Block = tuple[int, int, int]
"""One range of a batch: the offset in the local buffer, the offset in the peer's region, and the size."""
MAX_BLOCKS = 1_048_576
"""The most blocks that one batch may have."""
_TRIPLE = struct.Struct("3q")


class Blocks(Sequence[Block]):
    """The blocks of a batch: an immutable sequence of triples, which are also the rows of ``array``."""

    __slots__ = ("array", "total")

    def __init__(self, array: "NDArray[numpy.int64]") -> None:
        """Take over an N x 3 array, and make it read-only. Nothing is checked or copied."""
        array.flags.writeable = False
        self.array = array
        self.total = array.item(2) if len(array) == 1 else int(array[:, 2].sum())  # of the sizes

    @classmethod
    def of(cls, blocks: Iterable[Block] | Any) -> "Blocks":
        """Copy triples, or an N x 3 array or host tensor of integers. A Blocks is returned as it is.

        Raises:
            InvalidArgument: A block is not three integers of 64 bits, or there are over MAX_BLOCKS.
        """
        if isinstance(blocks, Blocks):
            return blocks
        try:
            array = _as_array(blocks)
        except (TypeError, ValueError, RuntimeError, struct.error) as error:
            raise InvalidArgument(
                f"a block must be three integers of 64 bits: local offset, remote offset, size ({error})"
            ) from error
        if len(array) > MAX_BLOCKS:
            raise InvalidArgument(f"a batch may have at most {MAX_BLOCKS:,} blocks")
        return cls(array)

    def check(self, buffer_size: int) -> None:
        """Internal: raise InvalidArgument if a block is negative or outside the local buffer."""
        if len(self.array) == 1 and min(block := self[0]) >= 0 and block[0] + block[2] <= buffer_size:
            return
        starts, sizes = self.array[:, 0], self.array[:, 2]
        if len(self) and (self.array.min() < 0 or (sizes > buffer_size - starts).any()):
            first = int(((self.array < 0).any(axis=1) | (sizes > buffer_size - starts)).argmax())
            raise InvalidArgument(f"block {self[first]} is negative, or outside the {buffer_size} local bytes")

    def overlap(self, *, remote: bool) -> bool:
        """Return whether two blocks share a byte of the peer's region, or else of the local buffer."""
        from netdev._util.blocks import LOCAL, REMOTE, overlap

        return len(self.array) > 1 and overlap(self.array[:, REMOTE if remote else LOCAL])

    def split(self, limit: int) -> "NDArray[numpy.int64]":
        """Return the same ranges in the same order, as rows of 1 to ``limit`` bytes."""
        from netdev._util.blocks import no_larger_than

        return no_larger_than(self.array, limit)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Block]:
        return zip(*self.array.T.tolist(), strict=True)

    @overload
    def __getitem__(self, index: int) -> Block: ...
    @overload
    def __getitem__(self, index: slice) -> "Blocks": ...
    def __getitem__(self, index: int | slice) -> "Block | Blocks":
        rows = self.array[index]
        return Blocks(rows) if isinstance(index, slice) else tuple(rows.tolist())


def _as_array(blocks: Any) -> "NDArray[numpy.int64]":
    import numpy

    if hasattr(blocks, "__array__"):
        blocks = numpy.asarray(blocks)
        if blocks.dtype.kind in "iu" and blocks.shape[1:] == (3,):
            return numpy.array(blocks[: MAX_BLOCKS + 1], numpy.int64, order="C")
        if blocks.size and blocks.dtype.kind not in "OV":  # those may still hold triples
            raise ValueError(f"this array has shape {blocks.shape} and dtype {blocks.dtype}, not N x 3 integers")
    packed = b"".join(starmap(_TRIPLE.pack, islice(blocks, MAX_BLOCKS + 1)))
    return numpy.frombuffer(packed, numpy.int64).reshape(-1, 3)
