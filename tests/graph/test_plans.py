"""Size programs, the arena and execution plans, at sizes other than those they were made with."""

import itertools

import numpy as np
import pytest

from kgen.ir import dims
from kgen.ir.arena import ALIGNMENT, Lifetime, live_bytes, plan_arena
from kgen.ir.dims import Assumption, size_of
from kgen.ir.plan import span
from kgen.ir.problem import Strided
from kgen.ir.size_program import SizeProgram

A, B = dims.symbol("a"), dims.symbol("b")


def test_a_size_program_agrees_with_its_sizes():
    sizes = [3, A, A * B + 5, (A - 7) // 2, (A * A - B) // (B + 1), dims.minimum(A, B - 3), dims.maximum(2 - A, B) % 3]
    program = SizeProgram("ab")
    registers = list(map(program.register, sizes))
    for a, b in itertools.product(range(9), repeat=2):
        values = program.evaluate((a, b))
        assert [values[register] for register in registers] == [size_of(size, {"a": a, "b": b}) for size in sizes]


@pytest.mark.parametrize(("relation", "kept"), [("==", [2]), ("!=", [0, 1, 3]), (">=", [2, 3])])
def test_a_size_program_refuses_what_its_assumptions_do(relation, kept):
    program = SizeProgram("a")
    program.require(Assumption(A - 2, relation))
    assert [a for a in range(4) if program.evaluate([a])] == kept


def test_a_size_program_refuses_an_overflow_and_a_divisor_of_zero():
    program = SizeProgram("ab")
    program.register(A * A * A // B)
    assert [bool(program.evaluate(sizes)) for sizes in [(2**20, 1), (2**21, 1), (1, 0)]] == [True, False, False]


@pytest.mark.parametrize("factors", [[1], [1, A, A * B, B * B]], ids=["fixed", "symbolic"])
def test_buffers_that_are_alive_together_never_overlap(factors):
    rng, program = np.random.default_rng(0), SizeProgram("ab")
    buffers = [
        Lifetime(int(rng.integers(5000)) * factors[rng.integers(len(factors))], first, first + int(rng.integers(6)))
        for first in range(200)
    ]
    arena = plan_arena(buffers, program)
    for a, b in [(0, 3), (1, 1), (5, 300), (2000, 2), (1024, 1024)]:
        registers = program.evaluate((a, b))
        sized = [buffer._replace(bytes=size_of(buffer.bytes, {"a": a, "b": b})) for buffer in buffers]
        placed = [(buffer, registers[offset]) for buffer, offset in zip(sized, arena.offsets, strict=True)]
        for (one, start), (other, other_start) in itertools.combinations(placed, 2):
            assert one.last < other.first or start + one.bytes <= other_start or other_start + other.bytes <= start
        assert all(start % ALIGNMENT == 0 and start + one.bytes <= registers[arena.bytes] for one, start in placed)
    assert live_bytes(sized) <= registers[arena.bytes] <= 1.2 * live_bytes(sized)


def test_a_span_never_rests_on_a_wrong_guess_of_a_strides_sign():
    width = A - 2 * B  # below 0 at the nominal sizes
    assert span(Strided.dense((3, width))) == (0, 3 * width)
    with dims.assuming() as assumptions:
        span(Strided((width, 3), (1, width)))
    assert Assumption(-width, ">=") in assumptions
