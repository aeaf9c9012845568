"""Medians with their spread, and the ratios that netdev aims at."""

import statistics

Samples = dict[str, dict[str, list[float]]]  # row -> column -> a value for each round

COLUMNS = {
    "rtt": "64 B round trip, us",
    "p99": "p99, us",
    "64K": "64 KiB, GB/s",
    "1M": "1 MiB, GB/s",
    "64M": "64 MiB, GB/s",
    "batch": "4,096 x 16 KiB, GB/s",
}
# Ours, theirs, column, and the ratio aimed at: a ceiling for a time, a floor for a bandwidth.
TARGETS = [
    ("netdev", "plain sockets", "rtt", 1.6),
    ("netdev CCU_POLL", "plain sockets", "rtt", 0.9),
    ("netdev CCU_POLL", "nixl write", "rtt", 1),
    ("netdev", "plain sockets", "64K", 0.75),
    ("netdev", "plain sockets", "1M", 0.95),
    ("netdev", "plain sockets", "64M", 0.95),
    *(
        (f"netdev {op}", f"mooncake {op}", size, 1.3)
        for op in ("write", "read")
        for size in ("64K", "1M", "64M", "batch")
    ),
    *(("netdev", "plain sockets, Reno", size, floor) for size, floor in (("64K", 0.75), ("1M", 0.95), ("64M", 0.95))),
    *(("netdev read", "nixl read", size, 1) for size in ("64K", "1M", "64M")),
]


def spread(values: list[float] | None, digits: int) -> str:
    if not values:
        return "-"
    numbers = (statistics.median(values), min(values), max(values))
    return "{} ({}-{})".format(*(f"{number:.{digits}f}" for number in numbers))


def ratios(samples: Samples):
    """Yield each target that was measured, with its ratio in each round."""
    for ours, theirs, column, target in TARGETS:
        pairs = zip(samples.get(ours, {}).get(column, ()), samples.get(theirs, {}).get(column, ()), strict=False)
        if values := [mine / other for mine, other in pairs]:
            yield ours, theirs, column, target, values


def print_tables(samples: Samples) -> None:
    print(f"| median (min-max) | {' | '.join(COLUMNS.values())} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for name, row in samples.items():
        if name != "idle":
            cells = (spread(row.get(column), 0 if column in ("rtt", "p99") else 2) for column in COLUMNS)
            print(f"| {name} | {' | '.join(cells)} |")
    print("\n| Ours | Over | Work | Ratio | Aim | Met |\n|---|---|---|---|---|---|")
    for ours, theirs, column, target, values in ratios(samples):
        ceiling = column == "rtt"
        met = statistics.median(values) <= target if ceiling else statistics.median(values) >= target
        work, aim = COLUMNS[column].rpartition(",")[0], f"{'at most' if ceiling else 'at least'} {target}"
        print(f"| {ours} | {theirs} | {work} | {spread(values, 2)} | {aim} | {'yes' if met else 'no'} |")
    if idle := samples.get("idle"):
        print("\n1,000 idle connections:", ", ".join(f"{key} {spread(values, 2)}" for key, values in idle.items()))
