"""How many threads this process may use, and the caches that each has."""

import math
import os
import platform
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from kgen.emitters.c.planner_records import Processor
from kgen.emitters.c.records import MOST_THREADS
from kgen.errors import TargetError
from kgen.toolchain.features import sysctl, sysctl_number


def this_processor() -> Processor:
    return Processor(thread_count(), _cache_bytes(1, 32 << 10), _cache_bytes(2, 512 << 10))


def thread_count() -> int:
    """KGEN_NUM_THREADS, or else the lesser of the affinity mask and the control group's quota.

    On macOS, the performance cores.
    """
    if text := os.environ.get("KGEN_NUM_THREADS", "").strip():
        if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
            raise TargetError(f"KGEN_NUM_THREADS is {text[:40]!r}; expected a whole number from 1 up")
        return min(int(text), MOST_THREADS)
    if sys.platform == "darwin":  # a job would wait for whatever ran on an efficiency core
        return min(sysctl_number("hw.perflevel0.physicalcpu") or sysctl_number("hw.activecpu") or 1, MOST_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, quota(), MOST_THREADS)


@cache
def quota(root: Path = Path("/")) -> int:
    """The processors' worth of time that this process's control group and those above it allow, rounded up."""
    shares = [float(MOST_THREADS)]
    for folder in _control_groups(root):
        words = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        match words.split():
            case [allowed, period] if allowed.isdigit() and period.isdigit() and int(period):
                shares.append(int(allowed) / int(period))
    return max(1, math.ceil(min(shares)))


def _control_groups(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


@cache
def _cache_bytes(level: int, otherwise: int) -> int:
    if sys.platform == "darwin":  # on Arm, a cluster of cores shares the second level
        name, sharers = ("l1dcachesize", 1) if level == 1 else ("l2cachesize", sysctl_number("hw.perflevel0.cpusperl2"))
        return (sysctl_number(f"hw.perflevel0.{name}") or sysctl_number(f"hw.{name}")) // (sharers or 1) or otherwise
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        size = _read(folder / "size").removesuffix("K")
        if _read(folder / "level") == str(level) and _read(folder / "type") != "Instruction" and size.isdigit():
            return int(size) << 10
    return otherwise


@cache
def model() -> str:
    """What tells this kind of processor from others."""
    if sys.platform == "darwin":
        return " ".join([platform.machine(), sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")])
    first = _read(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    facts = (line.partition(":")[2].strip() for line in first if line.startswith(("model", "cpu family", "CPU part")))
    return " ".join([platform.machine(), *facts])
