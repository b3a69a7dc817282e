"""Ops with sample tensors, as a caller gives them."""

import numpy as np

from kgen.ops.library import load_op
from kgen.reference.cases import run_reference
from kgen.reference.samples import sample_inputs
from kgen.runtime import prepare
from kgen.tuning.workbench import as_given


class Sample:
    def __init__(self, op, shape=(6, 20, 64)):
        self.op = load_op(op)
        arrays = sample_inputs(self.op, shape)
        self.constants, self.tensors = as_given(self.op, arrays)
        self.expected = run_reference(self.op, arrays)[self.op.output.name]

    @property
    def x(self):
        return self.tensors["x"]

    def prepare(self, target="c", **changed):
        return prepare(self.op, self.constants | changed, target=target)


def misaligned(array):
    """The same values, one byte past an aligned address."""
    view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view
