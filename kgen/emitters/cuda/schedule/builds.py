"""The kernels that a build holds for an op on dense matrices: a usual layer's, or all that any shape can pick."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kgen.emitters.cuda.schedule.candidates import candidates, generated_choices
from kgen.emitters.cuda.schedule.columns import with_gather
from kgen.emitters.cuda.schedule.launches import CudaKernel, LaunchSequence, round_up
from kgen.emitters.cuda.schedule.machine import GpuMachine, usual_machine
from kgen.emitters.cuda.schedule.passes import FusedCall, PassFacts, flat_form, fused_candidates, fused_steps, merged
from kgen.emitters.cuda.schedule.problem import DenseCall, WeightFacts
from kgen.emitters.cuda.schedule.steps import steps_for
from kgen.emitters.offsets import usual_folding
from kgen.ir.attributes import NO_ATTRIBUTES
from kgen.ir.fused import fused_problem
from kgen.ir.op import REST, Op
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.reference.samples import sample_shape
from kgen.spec.dtypes import BF16

_SIDE = 4096
_NARROW = 128  # columns, with which K may be split even on many rows
_SLOTS, _EXPERTS = 2, 8


def built_kernels(op: Op, arch: str, complete: bool) -> list[CudaKernel]:
    """`op` is fused, or in its matrix form. A usual layer is 4096 by 4096, on one row or with plain weights on many."""
    types = op.x.choices if complete else [dtype for dtype in op.x.choices if dtype == BF16]
    block = whole_blocks(op)
    k, machine = round_up(_SIDE, block) if op.is_gemm or op.is_decode else 1, usual_machine(arch)
    if complete and op.is_gemm:  # rows of x that are not aligned need a copy
        shapes = [MatrixShape(m, _NARROW, k + more) for m, more in ((1, 0), (_SIDE, 0), (_SIDE, block))]
    else:
        shapes = [MatrixShape(m, _SIDE, k) for m in ((1, _SIDE) if op.is_gemm and not op.format else (1,))]
    sequences = _fused if op.is_fused else _plain
    ops = [op.with_x_dtype(dtype) for dtype in types] or [op]
    found = (steps for each in ops for shape in shapes for steps in sequences(each, shape, machine, complete))
    return list(dict.fromkeys(kernel for steps in found for kernel in steps.kernels))


def whole_blocks(op: Op) -> int:
    """The least K that is whole blocks of all its weights."""
    ops = [gemm.op for gemm in flat_form(op).gemms] if op.is_fused else [op]
    return math.lcm(*(each.format.weights for each in ops if each.format))


def _usual_facts(op: Op) -> WeightFacts:
    return WeightFacts(usual_folding(op)) if op.is_gemm and op.x.dtype.is_integer else WeightFacts()


def _tilings(call: DenseCall) -> list[Choice]:
    """Each with its largest split, whose kernels include those of the others."""
    return list({(c.kernel, c.settings[:-1]): c for c in generated_choices(call)}.values())


def _plain(op: Op, shape: MatrixShape, machine: GpuMachine, complete: bool) -> Iterator[LaunchSequence]:
    call = DenseCall(op, shape, machine, _usual_facts(op))
    for choice in _tilings(call) if complete and op.is_gemm else candidates(call)[:1]:
        steps = steps_for(call, choice)
        may_sort = complete and op.w.places is not None
        yield with_gather(steps, call, shape.k) if may_sort else steps


def _fused(op: Op, shape: MatrixShape, machine: GpuMachine, complete: bool) -> Iterator[LaunchSequence]:
    form = flat_form(op)
    sizes = fused_sizes(op, (shape.m, _SLOTS, 1), _EXPERTS, [shape.n] * len(form.gemms), shape.k)
    problem = problem_at(op, sizes)
    for sorted_k in (0, shape.k) if complete and any(gemm.op.w.places for gemm in form.gemms) else (0,):
        groups = merged(form, [0] * len(form.gemms))
        facts = (PassFacts(outputs, _usual_facts(form.gemms[outputs[0][0]].op), sorted_k) for outputs in groups)
        call = FusedCall(problem, machine, tuple(facts))
        if complete:
            yield from (fused_steps(call, call.choices(c, lead)) for lead in call.passes for c in _tilings(lead))
        else:
            yield fused_steps(call, call.choices(fused_candidates(call)[0]))


def fused_sizes(op: Op, rows: tuple[int, int, int], experts: int, widths: Sequence[int], k: int) -> dict[str, Any]:
    """For `sample_inputs`. `rows` are the tokens, the slots of each, and the rows of x for each."""
    form, (tokens, slots, x_slots), sizes = flat_form(op), rows, dict[str, Any]()
    for axes, count in ((form.tokens, tokens), (form.slots, slots)):
        for place, axis in enumerate(axes):
            size = 1 if place else count
            sizes[axis] = (size,) if axis == REST else size
    if REST in form.slots and x_slots == 1:
        sizes[op.x.name] = ()
    for gemm, width in zip(form.gemms, widths, strict=True):
        layout = next(w.layout for w in op.weights if w.name == gemm.op.w.name)
        sizes |= zip(layout[::-1], (k, width, experts), strict=False)
    return sizes


def problem_at(op: Op, sizes: dict[str, Any]) -> Problem:
    """Of a fused contraction, with the sizes that `fused_sizes` gives."""
    slots = ((tensor, slot) for tensor in op.tensors for slot in (tensor.slot, *tensor.grid_slots))
    shapes = {slot.name: sample_shape(op, tensor, slot, sizes, NO_ATTRIBUTES) for tensor, slot in slots}
    return fused_problem(op, shapes, frozenset())
