"""What is benchmarked or tuned: ops on random weights, or on those of a model."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kgen.errors import KgenError, SpecError
from kgen.ir.op import Op
from kgen.ops.library import op_for_format
from kgen.runtime.gguf_file import read_gguf
from kgen.spec.format import Format
from kgen.tuning.shapes import OpShape, shapes_for
from kgen.tuning.workbench import Workbench, open_workbenches

_MODEL_FAMILIES = ("linear_F_a8", "linear_F")
_CHECKED_ROWS = 8


@dataclass(frozen=True)
class Case:
    """One op at some shapes. With `matrices`, a model's weights by name, the shapes differ only in M."""

    op: Op
    shapes: list[OpShape]
    matrices: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)

    def workbenches(self, target: str | None, dtype: str | None) -> Iterator[Workbench]:
        """One for each shape, on the first matrix: the others have the same speed."""
        return self._open(self.shapes, next(iter(self.matrices), None), target, dtype)

    def other_matrices(self, target: str | None, dtype: str | None) -> Iterator[Workbench]:
        """One with a few rows for each matrix after the first."""
        for name in list(self.matrices)[1:]:
            yield from self._open([self.shapes[0].with_rows(_CHECKED_ROWS)], name, target, dtype)

    def _open(
        self, shapes: list[OpShape], name: str | None, target: str | None, dtype: str | None
    ) -> Iterator[Workbench]:
        blocks = None
        if name is not None and self.op.format:
            blocks = self.op.format.check_arrays(name, {name: self.matrices[name]})[2]
        return open_workbenches(self.op, shapes, target, dtype, blocks)


def model_cases(path: str | os.PathLike[str], sizes: list[dict[str, int | str]]) -> tuple[list[Case], list[str]]:
    """The linear ops for each format and shape of a GGUF file's matrices, and the reason for each that is left out."""
    if any(axis.upper() != "M" for given in sizes for axis in given):
        raise KgenError(f"the tensors of {path} have their own N and K. Give only M, as in --shape M=1")
    groups: dict[tuple[Format, int, int], dict[str, dict[str, np.ndarray]]] = defaultdict(dict)
    left_out = []
    for tensor in read_gguf(path):
        if tensor.is_quantized and len(tensor.shape) > 1 and all(tensor.shape):
            try:
                weights, (n, k) = tensor.format, tensor.shape[-2:]
                if k % weights.weights:
                    raise SpecError(f"{tensor.name} has K = {k}, which is not whole blocks of {weights.name}")
                groups[weights, n, k] |= tensor.matrices()
            except SpecError as reason:
                left_out.append(str(reason))
    if not groups:
        raise KgenError(f"{path} has no quantized matrix to run" + (f": {left_out[0]}" if left_out else ""))
    cases = []
    for family in _MODEL_FAMILIES:
        for (weights, n, k), matrices in groups.items():
            op = op_for_format(family, weights)
            cases.append(Case(op, shapes_for(op, [given | {"N": n, "K": k} for given in sizes or [{}]]), matrices))
    return cases, left_out
