"""Prints the microseconds that small operations take from Python, with lockstep or with torch."""

import importlib
import sys
import time
from typing import Any

COUNT = 100_000

library: Any = importlib.import_module(sys.argv[1])
one = library.ones(1)


def chained() -> float:
    """Each needs the one before. The time includes the wait for the last."""
    total = library.zeros(1)
    for _ in range(COUNT):
        total = total + one
    return float(total.item())


def awaited() -> float:
    return sum(float((one * one).item()) for _ in range(COUNT))


for measure in (chained, awaited):
    measure()
    start = time.perf_counter()
    if measure() != COUNT:
        sys.exit(f"{measure.__name__} gave a wrong result")
    print(measure.__name__, (time.perf_counter() - start) / COUNT * 1e6)
