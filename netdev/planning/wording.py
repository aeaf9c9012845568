"""Lists and counts in messages."""

from collections.abc import Iterable


def listed(items: Iterable[object], most: int = 4) -> str:
    """Return "a, b, c, d and 3 more", each item once."""
    names = list(dict.fromkeys(map(str, items)))
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def speed_text(mbps: int | None) -> str:
    return f"{mbps / 1000:g} Gb/s" if mbps else "unknown speed"
