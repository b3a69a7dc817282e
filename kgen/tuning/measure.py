"""The error and the speed of an op, run as the dispatcher would run it."""

import math
from typing import NamedTuple

from kgen.errors import TargetError
from kgen.ir.attention import AttentionProblem
from kgen.ir.problem import Choice
from kgen.reference.attention import score_count
from kgen.tuning.workbench import Workbench


class Measurement(NamedTuple):
    choice: Choice
    error: float
    seconds: float
    operations: int  # multiplications and additions; 0 unless the op is a GEMM or attention
    traffic: int  # the bytes that a call must read or write


def checked_error(bench: Workbench) -> float:
    """Raises if the kernel does not agree with the reference: a wrong answer has no speed worth showing."""
    choice = _choice(bench)
    outputs = bench.run(choice)
    if fault := bench.fault(outputs):
        where = f"{bench.op.name} at {bench.shape} on {bench.layer.target} ({choice})"
        raise TargetError(f"{where} does not agree with the reference: {fault}")
    return bench.error(outputs)


def measure(bench: Workbench) -> Measurement:
    choice, error = _choice(bench), checked_error(bench)
    outputs = bench.layer.signature(bench.tensors).outputs
    written = sum(math.prod(output.shape) * output.slot.dtype.size for output in outputs)
    given = [a for t in bench.tensors.values() for a in (t.values() if isinstance(t, dict) else [t])]
    picked, experts = bench.experts
    traffic = bench.layer.packed_bytes * picked // experts + sum(array.nbytes for array in given) + written
    shape = bench.planned
    operations = 2 * shape.m * shape.n * shape.k if bench.op.is_gemm else 0
    if isinstance(shape, AttentionProblem):
        operations = 2 * score_count(shape, bench.arrays) * (shape.shape.head_size + shape.shape.value_size)
    return Measurement(choice, error, bench.seconds(choice), operations, traffic)


def _choice(bench: Workbench) -> Choice:
    choice = bench.layer.choice(bench.tensors)
    assert choice is not None, "a workbench is never empty"
    return choice
