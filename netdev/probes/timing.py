"""What the benchmarks of a connection and of an all-reduce share."""

from dataclasses import dataclass
from typing import Generic, TypeVar

R = TypeVar("R")
_LONGEST_BATCH = 1_000_000


@dataclass(frozen=True)
class Report(Generic[R]):
    backend: str
    device: str
    jfc_mode: str
    op: str
    rows: tuple[R, ...]


def next_batch(count: int, each_s: float, budget_s: float) -> tuple[int, bool]:
    """Return the size of the batch to follow one of ``count``, and whether that is the one to measure.

    Batches grow, which also warms up, until one is long enough to tell how many fill the budget.
    """
    fitting = max(2, min(int(budget_s / each_s), _LONGEST_BATCH))
    return (fitting, True) if count * 8 >= fitting else (count * 4, False)
