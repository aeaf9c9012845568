"""Lists and counts in messages."""

from collections.abc import Iterable
from itertools import groupby


def listed(items: Iterable[object], most: int = 4) -> str:
    """Return "a, b, c, d and 3 more", each item once."""
    names = list(dict.fromkeys(map(str, items)))
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names)


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """Return the numbers in order, cut where one is skipped."""
    pairs = enumerate(sorted(set(numbers)))
    return [[number for _, number in run] for _, run in groupby(pairs, lambda pair: pair[1] - pair[0])]


def ranks_text(ranks: Iterable[int], most: int = 32) -> str:
    """Return "rank 3", or "ranks 3, 8-15"."""
    spans = runs(ranks)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in spans[:most]]
    more = sum(map(len, spans[most:]))
    return f"rank{'' if sum(map(len, spans)) == 1 else 's'} {', '.join(words)}{f' and {more} more' if more else ''}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def speed_text(mbps: int | None) -> str:
    return f"{mbps / 1000:g} Gb/s" if mbps else "unknown speed"
