"""What the dispatcher asks of a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kgen.schedule.choice import Choice, Shape
from kgen.spec.op import Op


@dataclass(frozen=True)
class Constants:
    """What `prepare` was given, checked, as host arrays. A backend copies what it keeps."""

    n: int | None  # None only for an elementwise op none of whose constants has that axis
    k: int
    arrays: Mapping[str, np.ndarray]  # by slot name: of the slot's type, in its layout, contiguous
    blocks: Mapping[str, np.ndarray]  # weights in a format, as Format.check_arrays gives them


class Plan(Protocol):
    """One choice, ready for one shape in which M and N are not 0. It may be run from several threads at once."""

    workspace_bytes: int  # with room to align a buffer that starts anywhere

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        """Runs the op.

        `tensors` has every output slot, and every input slot that is not a constant. They are checked, in the
        slot's layout, contiguous, aligned to their element, and no output overlaps an input. `workspace` is None,
        to have the plan find its own, or is long enough. On the host they are all NumPy arrays.
        """


class Backend(Protocol):
    """An op's constants, packed for one target. Each `op` below is that op, for one of the types of x."""

    target: str  # in full, such as "c:avx2" or "cuda:sm_90a"
    packed_bytes: int

    def tuning_key(self, op: Op) -> str:
        """A text that changes with the device, thread count, compiler, library, or any kernel's source."""

    def candidates(self, op: Op, shape: Shape) -> Sequence[Choice]:
        """Every legal choice, the cost model's favourite first. Compiles nothing."""

    def plan(self, op: Op, shape: Shape, choice: Choice) -> Plan:
        """Compiles or loads what the choice needs. Raises Unusable to give way to the next candidate."""


class Unusable(Exception):
    """A candidate that turned out not to work here."""
