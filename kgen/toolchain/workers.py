"""Spreads a build's steps over processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Self, TypeVar

from kgen.errors import TargetError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """The processes start with the first batch of work that is worth them."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def map(self, step: Callable[[Item], Result], items: Sequence[Item], fewest: int) -> Iterator[tuple[Item, Result]]:
        """Each item with its result, as they finish. Under `fewest` items are done in this process."""
        if self._count == 1 or len(items) < fewest:
            yield from ((item, step(item)) for item in items)
            return
        # A forked child would inherit locks that this process's other threads hold.
        self._pool = self._pool or ProcessPoolExecutor(self._count, multiprocessing.get_context("spawn"), _start)
        try:
            futures = {self._pool.submit(step, item): item for item in items}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        except BrokenProcessPool as error:
            raise TargetError("a build process died, perhaps for lack of memory. Try fewer with --jobs") from error


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports an interrupt, once
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
