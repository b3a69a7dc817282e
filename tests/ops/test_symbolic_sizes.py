"""An op that is bound once, for all sizes, must address what it would if it were bound for each."""

import random

import numpy as np
import pytest
from op_cases import CASES

from kgen.errors import TensorError
from kgen.ir.attributes import NO_ATTRIBUTES, read_attributes
from kgen.ir.binding import bind, output_shapes, summed_last
from kgen.ir.dims import assuming, maximum, minimum, shape_of, size_of, symbol
from kgen.ir.problem import Strided
from kgen.ir.shapes import pattern_of
from kgen.ops.library import load_op
from kgen.reference.samples import sample_shape
from kgen.tuning.workbench import constant_names


def shapes_at(op, sizes, attributes):
    return {slot.name: sample_shape(op, op.owner(slot), slot, sizes, attributes) for slot in op.input_slots}


def bound(op, shapes, attributes, constants):
    def laid(slot, shape):
        return Strided.stored(shape, summed_last(op, slot, Strided.dense(shape)) or range(len(shape)))

    return bind(op, {slot.name: laid(slot, shapes[slot.name]) for slot in op.input_slots}, attributes, constants)


def addresses(problems):
    """The elements of all slots that meet in each step of the loops, whatever the loops are."""
    steps = []
    for problem in (problem for problem in problems if not problem.is_empty):
        indices = np.indices(problem.sizes).reshape(len(problem.sizes), -1)
        steps += zip(*((view.offset + view.strides @ indices).tolist() for _, view in problem.views), strict=True)
    return sorted(steps)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_symbolic_problems_address_the_same_elements(case):
    op, attributes, rng = case.op, read_attributes(case.op, case.attributes), random.Random(str(case))
    constants = frozenset(constant_names(op) - {op.x.name} if op.is_gemm else ())

    def small(size):
        return tuple(map(small, size)) if isinstance(size, tuple) else min(size, 4)

    is_fixed = op.w.layout if op.kind == "convolution" else [axis for t in op.tensors for axis in t.blocks]
    sizes = {axis: size if axis in is_fixed else small(size) for axis, size in case.sizes.items()}
    first = shapes_at(op, sizes, attributes)
    given = {name: shape for name, shape in first.items() if name not in constants}
    pattern = pattern_of(op, given, {name: first[name] for name in constants})
    with assuming() as assumed:
        symbolic = bound(op, first | pattern.shapes, attributes, constants)
        outputs = output_shapes(op, first | pattern.shapes, attributes)
    for grown in (0, 1, 13):
        axis = rng.choice([axis for axis in pattern.symbols if axis in sizes] or [None])
        shapes = shapes_at(op, sizes | ({axis: sizes[axis] + grown} if axis else {}), attributes)
        values = dict(zip(pattern.symbols, pattern.match(shapes), strict=True))
        assert all(assumption.holds(values) for assumption in assumed)
        assert {name: shape_of(shape, values) for name, shape in outputs.items()} == output_shapes(
            op, shapes, attributes
        )
        found, expected = [problem.at(values) for problem in symbolic], bound(op, shapes, attributes, constants)
        if op.kind == "map":
            assert addresses(found) == addresses(expected)
        else:
            assert tuple(problem for problem in found if not problem.is_empty) == expected


def test_a_pattern_refuses_shapes_that_do_not_fit():
    pattern = pattern_of(load_op("matmul_f32"), {"x": (3, 1, 8), "w": (3, 8, 5)}, {})
    assert pattern.match({"x": (4, 1, 9), "w": (4, 9, 6)}) == (4, 9, 6)
    for x in ((4, 2, 9), (4, 1, 8), (1, 9)):
        assert pattern.match({"x": x, "w": (4, 9, 6)}) is None


def test_limits_are_assumed_of_symbols_and_checked_of_numbers():
    op = load_op("broadcast_add_u8")
    with assuming() as assumed:
        output_shapes(op, {"a": (symbol("n"),), "b": (symbol("m"),)}, NO_ATTRIBUTES)
    fits = [all(a.holds({"n": n, "m": m}) for a in assumed) for n, m in ((5, 5), (5, 6), (2**31, 2**31))]
    assert fits == [True, False, False]
    with pytest.raises(TensorError, match="the limit is"):
        output_shapes(op, {"a": (2**31,), "b": (1,)}, NO_ATTRIBUTES)


def test_minimum_and_maximum_assume_nothing():
    n = symbol("n")
    with assuming() as assumed:
        sizes = minimum(n % 4, 1), maximum(n - 3, 0), maximum(n, 0)
    assert not assumed and sizes[2] == n
    assert [[size_of(size, {"n": value}) for size in sizes] for value in (0, 2, 8)] == [[0, 0, 0], [1, 0, 2], [0, 5, 8]]
