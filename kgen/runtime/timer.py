"""Times calls. This is the host's way; a GPU's backend has its own."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_ROUNDS = 5
_ROUND_SECONDS = 0.01
_ENOUGH_SECONDS = 0.5  # calls this slow need no further rounds


class Timer(NamedTuple):
    put: Callable[[np.ndarray], Any]  # onto the device
    get: Callable[[Any], np.ndarray]
    time_calls: Callable[[Sequence[Callable[[], object]]], float]
    cache_bytes: int  # of the last level


def host_timer() -> Timer:
    return Timer(np.asarray, np.asarray, time_calls, last_level_cache_bytes())


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """The median seconds of a call, taking `calls` in turn."""
    turns = itertools.cycle(calls)
    next(turns)()
    rounds: list[float] = []
    while len(rounds) < _ROUNDS and sum(rounds) < _ENOUGH_SECONDS:
        count, spent, start = 0, 0.0, time.perf_counter()
        while spent < _ROUND_SECONDS:
            next(turns)()
            count, spent = count + 1, time.perf_counter() - start
        rounds.append(spent / count)
    return statistics.median(rounds)


@cache
def last_level_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().removesuffix("K")) << 10 for path in sizes), default=32 << 20)
