"""What the C backend asks of a family."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kgen.emitters.c.blocking import Processor
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.records import Job
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, Family, PackedLayer, Packing
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice


class JobCall(NamedTuple):
    job: Job
    sources: Mapping[str, Source]  # by the job's name for each function
    slots: Sequence[np.ndarray | str | None]  # a constant, the name of a call's tensor, or nothing


class Host(NamedTuple):
    """Where a generated packer runs."""

    threads: int
    run: Callable[[JobCall, Mapping[str, np.ndarray]], None]


class CFamily(Family, Protocol):
    def pack(self, op: Op, constants: Constants, isa: Isa, host: Host) -> Packing:
        """The arrays that it makes. The backend adds the constants other than the weights, as they are."""

    def candidates(self, op: Op, packed: PackedLayer, shape: Any, processor: Processor) -> Sequence[Choice]: ...

    def job_call(self, op: Op, packed: PackedLayer, shape: Any, choice: Choice, processor: Processor) -> JobCall:
        """Compiles nothing. If the columns were sorted, `shape` has the K that was packed."""


def isa_of(packed: PackedLayer) -> Isa:
    return ISAS[packed.machine.partition(":")[2]]


def bound(packed: PackedLayer, slots: Iterable[Slot]) -> list[np.ndarray | str]:
    return [packed.arrays.get(slot.name, slot.name) for slot in slots]
