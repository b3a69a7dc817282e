"""Times calls on the host."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

import threadpoolctl

_ROUNDS = 5
_ROUND_SECONDS = 0.01
_ENOUGH_SECONDS = 0.5  # calls this slow need no further rounds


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


def quiet_blas() -> AbstractContextManager:
    """For the reference's products: BLAS threads spin long after their work, on cores that are about to be timed."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


@cache
def last_level_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().removesuffix("K")) << 10 for path in sizes), default=32 << 20)
