"""Timing rivals side by side, and printing tables."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count

ROUNDS, SECONDS_A_TURN = 5, 0.1


def race(rivals: Mapping[str, Callable[[int], object]]) -> dict[str, float]:
    """Each rival's median milliseconds. They take turns, so that a drift in the machine's speed hits them alike.

    A rival is called with a rising number, by which it rotates its inputs.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    numbers = count()
    for rival in rivals.values():
        rival(next(numbers))
    for _ in range(ROUNDS):
        for name, rival in rivals.items():
            end = time.perf_counter() + SECONDS_A_TURN
            while (start := time.perf_counter()) < end:
                rival(next(numbers))
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells: object) -> None:
    texts = (
        f"{cell:.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}" if isinstance(cell, float) else cell
        for cell in cells
    )
    print(f"| {' | '.join(map(str, texts))} |", flush=True)
