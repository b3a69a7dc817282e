"""Checks kernels against the reference, once on each kind of device, before they first run for a caller."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from kgen.emitters.cuda.constants import pack_dense
from kgen.emitters.cuda.families import DENSE, FUSED, UNPACK, dense_call
from kgen.emitters.cuda.fused_constants import pack_fused
from kgen.emitters.cuda.packing.weight_tiles import DEPTH
from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.accuracy import rounding_tolerance
from kgen.emitters.cuda.schedule.builds import fused_sizes, problem_at, whole_blocks
from kgen.emitters.cuda.schedule.launches import Gemm, LaunchSequence, round_up
from kgen.emitters.cuda.schedule.passes import FusedCall, fused_steps
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.steps import steps_for
from kgen.emitters.cuda.unpack import UnpackCall, unpack_steps
from kgen.emitters.target import Constants
from kgen.ir.axes import matrix_form
from kgen.ir.blocks import stored_parts
from kgen.ir.epilogue import epilogue
from kgen.ir.fused import widths, x_slots
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.ir.scaled_blocks import as_blocks, scaled_weights
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.evaluate import Arrays
from kgen.reference.samples import sample_inputs
from kgen.runtime.backend import Unusable
from kgen.runtime.cuda import buffers, cublaslt
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.resident import Resident
from kgen.toolchain.binaries import digest
from kgen.toolchain.verdicts import fault_once

_ROWS, _COLUMNS, _DEPTH = 80, 80, 1024
_TOKENS, _SLOTS, _EXPERTS = 16, 2, 3


def check_once(device: Device, steps: LaunchSequence, find_fault: Callable[[], str | None]) -> None:
    """Raises Unusable if `find_fault` finds one."""
    if fault := fault_once([device.identity, *_what_runs(steps)], find_fault):
        raise Unusable(f"on {device.name} it fails a check against the reference: {fault}")


def run_once(device: Device, plan: CudaPlan, inputs: Arrays, outputs: Arrays) -> dict[str, np.ndarray]:
    """The outputs after a run on copies of these host arrays, with a poisoned workspace."""
    tensors = {name: buffers.upload(device, array) for name, array in {**inputs, **outputs}.items()}
    plan.run(tensors, buffers.upload(device, poisoned((plan.workspace_bytes,), np.dtype(np.uint8))))
    return {name: buffers.read(device, tensors[name], device.own_stream) for name in outputs}


def _what_runs(steps: LaunchSequence) -> list[str]:
    return [
        f"cuBLASLt {cublaslt.version()} {step.problem.x_type} {step.problem.out_type} {step.problem.vector_scales}"
        if isinstance(step, Gemm)
        else f"{digest(kernel_source(step.kernel))} {step.cluster > 1}"
        for step in steps.steps
    ]


def _cut(size: int, most: int, unit: int = 16) -> int:
    """By whole tiles, so that what was ragged stays so and the same kernels run."""
    return min(size, max(most // unit, 1) * unit + size % unit)


def _cut_k(op: Op, k: int) -> int:
    return _cut(k, _DEPTH, math.lcm(DEPTH, whole_blocks(op)))


def _small_shape(problem: DenseCall) -> MatrixShape:
    (m, n, k), rows = problem.shape, problem.op.w.blocks.get("N", 0)  # more than one scale's rows
    return MatrixShape(_cut(m, _ROWS), _cut(n, _COLUMNS + min(rows, 256)), _cut_k(problem.op, k))


def _with_any_algorithm(device: Device, call: DenseCall | None, choice: Choice) -> Choice | None:
    """None if cuBLASLt has none for the small problem."""
    if choice.kernel != "cublaslt":
        return choice
    assert call and call.gemm
    return Choice.of("cublaslt", algorithm=0) if cublaslt.algorithms(device, call.gemm) else None


def dense_fault(device: Device, problem: DenseCall, constants: Collection[str], choice: Choice) -> str | None:
    op, shape = problem.op, _small_shape(problem)
    sampled = sample_inputs(op, shape)
    arrays = dict(sampled)
    blocks = arrays.pop(op.w.name) if op.format else {}
    if op.w.blocks and op.w.scale and (form := matrix_form(op)) and form.format:
        blocks = as_blocks(op.w, form.format, arrays.pop(op.w.name), arrays.pop(op.w.scale.name))
    given = set(constants) & set(arrays)
    if problem.folding.wide_bias and (bias := epilogue(op).bias):
        given -= {bias.name}
    packed, facts = pack_dense(op, Constants(shape.n, shape.k, {name: arrays[name] for name in given}, blocks))
    small = dense_call(op, facts | {"fit_f16": True}, shape, problem.machine)
    if not (own := _with_any_algorithm(device, small, choice)):
        return None
    plan = CudaPlan(device, op, Resident(device, packed), steps_for(small, own), DENSE.by_value)
    sizes = dict(zip("MNK", shape, strict=True))
    outputs = {s.name: poisoned(tuple(sizes[axis] for axis in s.layout), s.dtype.numpy) for s in op.output_slots}
    got = run_once(device, plan, {name: array for name, array in arrays.items() if name not in given}, outputs)
    return mismatch(op, sampled, got, tolerance=rounding_tolerance(op, problem.machine))


def fused_fault(device: Device, call: FusedCall, constants: Collection[str], choice: Choice) -> str | None:
    op, (tokens, slots, _, k) = call.problem.op, call.problem.sizes
    rows = _cut(tokens, _TOKENS if op.index else _ROWS), min(slots, _SLOTS), x_slots(call.problem)
    k = round_up(k, whole_blocks(op))  # as samples are
    sizes = fused_sizes(op, rows, _EXPERTS, [_cut(n, _COLUMNS // 2) for n in widths(call.problem)], _cut_k(op, k))
    problem, sampled = problem_at(op, sizes), sample_inputs(op, sizes)
    shapes, arrays = dict(problem.shapes), dict(sampled)
    formatted = {
        w.name: {key: part.reshape(-1, part.shape[-1]) for key, part in arrays.pop(w.name).items()}
        for w in op.formatted
    } | scaled_weights(op, arrays)
    wide = (epilogue(each.op).bias for each in call.passes if each.folding.wide_bias)
    given = {name: arrays.pop(name) for name in set(constants) & set(arrays) - {bias.name for bias in wide if bias}}
    packed, facts = pack_fused(op, Constants(None, 0, given, {}, shapes, formatted=formatted), call.facts)
    small = FUSED.call(facts, problem, call.machine)
    small = replace(small, facts=tuple(own._replace(weights=own.weights._replace(fit_f16=True)) for own in small.facts))
    # Each GEMM keeps its choice, whatever the small sizes would make it.
    pairs = [(each, own) for each, (_, own) in zip(small.passes, call.choices(choice), strict=True)]
    usable = [(each, own) for each, wanted in pairs if (own := _with_any_algorithm(device, each, wanted))]
    if len(usable) < len(pairs):
        return None
    plan = CudaPlan(device, op, Resident(device, packed), fused_steps(small, usable), FUSED.by_value)
    outputs = {slot.name: poisoned(shapes[slot.name], slot.dtype.numpy) for slot in op.output_slots}
    got = run_once(device, plan, arrays, outputs)
    return mismatch(op, sampled, got, tolerance=rounding_tolerance(op, call.machine))


def unpack_fault(device: Device, call: UnpackCall) -> str | None:
    op = matrix_form(call.op)
    assert op is not None and op.format is not None
    n, k = 3, 2 * op.format.weights
    arrays = sample_inputs(op, MatrixShape(1, n, k))
    plan = CudaPlan(device, op, Resident(device, {}), unpack_steps(UnpackCall(op, n, k, call.arch)), UNPACK.by_value)
    outputs = {op.output.name: poisoned((n, k), op.output.dtype.numpy)}
    return mismatch(op, arrays, run_once(device, plan, stored_parts(op.w, (n, k), arrays[op.w.name]), outputs))
