"""Checks that are made once on each machine."""

from collections.abc import Callable, Iterable

from kgen.toolchain import cache

_verdicts: dict[str, str | None] = {}


def fault_once(subject: Iterable[str], find_fault: Callable[[], str | None]) -> str | None:
    """What `find_fault` says. `subject` has all that could change that. Only a pass outlives the process."""
    key = cache.checksum(" ".join(subject).encode())[:32]
    if key not in _verdicts:
        mark = cache.cache_folder() / "probes" / key
        _verdicts[key] = None if mark.exists() else find_fault()
        if _verdicts[key] is None and not mark.exists():
            cache.write_if_possible(mark, b"")
    return _verdicts[key]
