"""Cuts an access into pieces that each fit a chunk. No I/O, and no Python for each block.

A table's rows are a local offset, a remote offset and a size. The rows of *spans* are one offset and a size.
"""

from collections.abc import Iterator

import numpy as np

from netdev._util.blocks import Table

MAX_SPANS = 16_384  # in one piece
_LAST_OFFSET = (1 << 63) - 1


def cut(table: Table, limit: int) -> Iterator[Table]:
    """Yield the blocks in order, as at least one piece of at most ``limit`` bytes. Empty blocks are left out."""
    table = table[table[:, 2] > 0]
    if not len(table):
        yield table
        return
    ends, first, start = np.cumsum(table[:, 2]), 0, 0
    while first < len(table):
        stop = min(start + limit, ends.item(min(first + MAX_SPANS, len(table)) - 1))
        last = int(ends.searchsorted(stop))
        piece = table[first : last + 1].copy()
        done, left = start - (ends.item(first) - piece.item(2)), ends.item(last) - stop
        if done or left:
            piece[0] += done, done, -done
            piece[-1, 2] -= left
        yield piece
        first, start = last + (not left), stop


def end_of(spans: Table) -> int:
    """Return the offset after the last byte. If that overflows, return one that no region has either."""
    offsets, sizes = spans.view(np.uint64).T
    return min(int((offsets + sizes).max(initial=0)), _LAST_OFFSET)


def size_of(spans: Table) -> int:
    return spans.item(1) if len(spans) == 1 else int(spans[:, 1].sum())


def packed(spans: Table, *, as_source: bool = True) -> Table:
    """Return the table of a copy between the spans and a buffer that has them in a row."""
    # Adjoining spans stay apart: they may be in two allocations, which one copy of a GPU's driver cannot cross.
    if len(spans) == 1:
        offset, size = spans[0].tolist()
        return np.array([[0, offset, size] if as_source else [offset, 0, size]])
    table = np.empty((len(spans), 3), np.int64)
    table[:, int(as_source)], table[:, 2] = spans[:, 0], spans[:, 1]
    table[:, int(not as_source)] = spans[:, 1].cumsum() - spans[:, 1]
    return table
