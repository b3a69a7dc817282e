"""Evaluates a float32 program, with the bits that every kernel must give."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kgen.ir.program import Program, Step
from kgen.ir.quantize import expanded

_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype == np.float32 else (a - np.fmod(a, b)) // b,
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
    "abs": np.abs,
    "sqrt": np.sqrt,
    "shift_left": lambda a, b: a << (b & 63),
    "shift_right": lambda a, b: a >> (b & 63),
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "if_less": lambda a, b, p, q: np.where(a < b, p, q),
    "if_nan": lambda a, p, q: np.where(np.isnan(a), p, q),
    "exponent": lambda a: (a.view(np.uint32) << np.uint32(23)).view(np.float32),
}


def run_steps(program: Program, source: Callable[[Step], np.ndarray]) -> np.ndarray:
    """`source` gives the value of each step that has no arguments, in the program's type."""
    program = expanded(program)
    last_use = {argument: index for index, step in enumerate(program.steps) for argument in step.arguments}
    values: dict[int, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for index, step in enumerate(program.steps):
            if step.arguments:
                values[index] = _PRIMITIVES[step.primitive](*(values[argument] for argument in step.arguments))
            else:
                values[index] = source(step)
            for argument in set(step.arguments):
                if last_use[argument] == index:
                    del values[argument]
    return values[program.results[0]]
