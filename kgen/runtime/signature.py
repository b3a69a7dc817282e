"""What the types and shapes of a call's tensors imply. It is worked out once for each signature."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op, Slot
from kgen.ir.problem import MatrixShape
from kgen.runtime import checks
from kgen.runtime.tensors import Array
from kgen.spec.dtypes import BY_NUMPY


class Input(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]  # as the plan sees it
    transposed: bool
    by_value: bool  # a small host array, whose values are checked and converted on every call


class Output(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]  # as the plan sees it
    caller_shape: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    op: Op  # for this type of x
    shape: Any  # a MatrixShape, or a nest's Problem
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]


def read_signature(op: Op, constants: Collection[str], n: int | None, k: int, given: Mapping[str, Array]) -> Signature:
    checks.check_call_names(op, constants, given)
    if op.is_decode:
        assert n is not None
        return Signature(op, MatrixShape(1, n, k), (), (Output(op.output.slot, (n, k), (n, k)),))

    transposed = {name for name in given if checks.is_transposed(op, name)}
    given = {name: array.T if name in transposed else array for name, array in given.items()}
    op = matrix_form(op) or op
    x = given[op.x.name]
    if op.x.choices and (dtype := BY_NUMPY.get(x.dtype)) != op.x.dtype:
        if dtype not in op.x.choices:
            choices = " or ".join(map(str, op.x.choices))
            raise TensorError(f"{op.x.name} is {checks.described(x)}; expected {choices}")
        op = op.with_x_dtype(dtype)
    if not x.shape or (op.x.name in transposed and len(x.shape) != 2):
        raise TensorError(f"{op.x.name} is {checks.described(x)}; expected [{', '.join(op.x.layout)}]")
    rows = x.shape[:-1]
    shape = MatrixShape(math.prod(rows), x.shape[-1] if n is None else n, k)
    checks.check_sizes(op, *shape)

    inputs = []
    for slot in op.input_slots:
        if slot.name in given:
            array = given[slot.name]
            is_converted = slot.layout == ("N",) and array.dtype != slot.dtype.numpy  # as `prepare` would convert it
            by_value = isinstance(array, np.ndarray) and (slot.role != "data" or not slot.layout or is_converted)
            if array.dtype != slot.dtype.numpy and not by_value:
                raise checks.wrong_type(slot, array)
            fitted = checks.fit_shape(slot, array, rows, shape.n, k)
            inputs.append(Input(slot, fitted, slot.name in transposed, by_value))
    y, *scales = op.output_slots
    outputs = [Output(y, shape[:2], (*rows, shape.n)), *(Output(slot, (shape.m,), rows) for slot in scales)]
    return Signature(op, shape, tuple(inputs), tuple(outputs))
