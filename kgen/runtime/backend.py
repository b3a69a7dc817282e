"""What the dispatcher asks of a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from kgen.ir.attributes import Attributes
from kgen.ir.op import Op
from kgen.ir.problem import Choice
from kgen.spec.format_columns import Columns, sort_columns


@dataclass(frozen=True)
class Constants:
    """What `prepare` was given, checked, as host arrays. A backend copies what it keeps."""

    n: int | None  # None only for an elementwise op none of whose constants has that axis
    k: int
    arrays: Mapping[str, np.ndarray]  # by slot name: of the slot's type, in its layout, contiguous
    blocks: Mapping[str, np.ndarray]  # weights in a format, as Format.check_arrays gives them
    # Only a nest has these. Its `arrays` have the shapes that the caller gave, but for a product's weights, which are
    # [G, N, K] as `weight_matrices` makes them. Without those, `n` is None.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # as the caller gave them
    attributes: Attributes = field(default_factory=Attributes)

    def in_whole_blocks(self, op: Op) -> tuple["Constants", Columns | None]:
        """As kernels take them: with act-order columns sorted by group, and a short block filled up."""
        blocks, columns = sort_columns(op.format, dict(self.blocks)) if op.format else ({}, None)
        return replace(self, k=len(columns.sources), blocks=blocks) if columns else self, columns


class Launcher(Protocol):
    """One choice, ready for one shape in which M and N are not 0. It may be run from several threads at once."""

    workspace_bytes: int  # with room to align a buffer that starts anywhere

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        """Runs the op.

        `tensors` has every output slot, and every input slot that is not a constant. They are checked, in the
        slot's layout, contiguous, aligned to their element, and no output overlaps an input. `workspace` is None,
        to have the plan find its own, or is long enough. On the host they are all NumPy arrays.

        A nest's are flat, and its problem's views say where the elements lie. Gaps in an output are left as they are.
        """


class Backend(Protocol):
    """An op's constants, packed for one target. Each `op` below is that op, for one of the types of x.

    `shape` is a Problem if the op is a nest, and otherwise a Shape.
    """

    target: str  # in full, such as "c:avx2" or "cuda:sm_90a"
    packed_bytes: int

    def tuning_key(self, op: Op) -> str:
        """A text that changes with the device, thread count, compiler, library, or any kernel's source."""

    def candidates(self, op: Op, shape: Any) -> Sequence[Choice]:
        """Every legal choice, the cost model's default first. Compiles nothing."""

    def plan(self, op: Op, shape: Any, choice: Choice) -> Launcher:
        """Compiles or loads what the choice needs. Raises Unusable to give way to the next candidate."""


class Unusable(Exception):
    """A candidate that turned out not to work here."""
