"""Which work is known to follow which. All of it runs at once here, so a race must be reasoned out, not observed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..codes import Status
from ..state import report_fault


class Use(NamedTuple):
    """From the first byte to the last that some work read, or wrote, in one allocation."""

    begin: int
    end: int
    writes: bool


Moment = dict["Timeline", int]  # how much of each timeline's work it follows
History = dict[tuple["Timeline", Use], int]  # an allocation's uses, and the latest work that made each


@dataclass(eq=False)
class Timeline:
    """One stream's work, numbered from 1."""

    handle: int = 0
    latest: int = 0
    finished: int = 0  # as far as the host has seen
    follows: Moment = field(default_factory=dict)
    # By allocation, the reads and the writes of kernels that a programmatic launch may overlap.
    in_use: dict[int, dict[bool, Use]] = field(default_factory=dict)

    def now(self) -> Moment:
        return {line: work for line, work in (self.follows | {self: self.latest}).items() if work > line.finished}

    def follow(self, moment: Moment) -> None:
        for line, work in moment.items():
            self.follows[line] = max(work, self.follows.get(line, 0))

    def record(self, history: History, use: Use, what: str) -> None:
        """Notes a use by the latest work, and faults if another stream's may collide with it."""
        for (line, other), work in list(history.items()):
            if work <= line.finished:
                del history[line, other]
            elif line is not self and work > self.follows.get(line, 0) and _collide(use, other):
                mine, theirs = ("writes" if x.writes else "reads" for x in (use, other))
                message = f"{what} in stream {self.handle:#x} {mine} memory that stream {line.handle:#x} {theirs}"
                report_fault(Status.LAUNCH_FAILED, f"{message}, with no event or synchronization between")
        history[self, use] = self.latest

    def keep_in_use(self, base: int, use: Use) -> None:
        uses = self.in_use.setdefault(base, {})
        earlier = uses.get(use.writes, use)
        uses[use.writes] = Use(min(earlier.begin, use.begin), max(earlier.end, use.end), use.writes)


def _collide(a: Use, b: Use) -> bool:
    return (a.writes or b.writes) and a.begin < b.end and b.begin < a.end


def wait_on_host(moment: Moment) -> None:
    for line, work in moment.items():
        line.finished = max(line.finished, work)
        if line.finished == line.latest:
            line.in_use = {}
