"""The families of CUDA kernels: for each, its packing, its candidates and its launches."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from kgen.emitters.cuda.constants import pack_dense, pack_strided, strided_arrays
from kgen.emitters.cuda.fused_constants import pack_fused
from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.accuracy import rounding_tolerance
from kgen.emitters.cuda.schedule.attention.candidates import attention_candidates, built_attention_kernels, chosen_steps
from kgen.emitters.cuda.schedule.attention.operands import attention_tolerance
from kgen.emitters.cuda.schedule.attention.steps import AttentionCall
from kgen.emitters.cuda.schedule.builds import built_kernels
from kgen.emitters.cuda.schedule.candidates import candidates
from kgen.emitters.cuda.schedule.columns import with_gather
from kgen.emitters.cuda.schedule.launches import LaunchSequence
from kgen.emitters.cuda.schedule.machine import GpuMachine, usual_machine
from kgen.emitters.cuda.schedule.passes import FusedCall, PassFacts, fused_candidates, fused_steps, takes_whole
from kgen.emitters.cuda.schedule.problem import DenseCall, WeightFacts
from kgen.emitters.cuda.schedule.steps import steps_for
from kgen.emitters.cuda.schedule.strided import (
    StridedCall,
    strided_candidates,
    strided_steps,
    strided_tolerance,
    usual_strided_kernels,
)
from kgen.emitters.cuda.schedule.tiles import K_BYTES, RUN
from kgen.emitters.cuda.unpack import UnpackCall, unpack_steps
from kgen.emitters.offsets import Folding
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, Facts, Family, Packing
from kgen.ir.attention import AttentionProblem
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.ir.shapes import Dims

ScalarArgument = Callable[[np.ndarray], float]


class CudaFamily(Family, Protocol):
    def pack(self, op: Op, constants: Constants) -> Packing:
        """Its arrays may be the caller's own, since they are only copied to a GPU."""

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> Any:
        """The record that the family's schedule works on."""

    def candidates(self, call: Any, algorithms: int = 0) -> list[Choice]:
        """`algorithms` is how many cuBLASLt has for the call."""

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence: ...

    def by_value(self, scalar: np.ndarray) -> float:
        """As an argument of its kernels."""

    def tolerance(self, op: Op, machine: GpuMachine) -> float: ...


class DenseFamily:
    """Contiguous matrices: GEMMs by constant weights, and their decoding. It also runs what `family_for` gives it."""

    name = "dense"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        if op.is_gemm and op.x.dtype.is_fp8 and not (op.x.blocks or usual_machine(machine).has_fp8):
            return False
        return (op.is_gemm or op.is_decode) and op.w.name in constants and matrix_form(op) is not None

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return list(map(kernel_source, built_kernels(_form(op), machine, complete)))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return pack_dense(_form(op), constants.as_matrices(_form(op)))

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> DenseCall:
        assert problem.matrix is not None
        return dense_call(_form(problem.op), facts, problem.matrix, machine)

    def candidates(self, call: DenseCall, algorithms: int = 0) -> list[Choice]:
        return candidates(call, algorithms)

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        steps = steps_for(call := self.call(facts, problem, machine), choice)
        return with_gather(steps, call, problem.matrix.k) if problem.matrix and facts.get("sorted_k") else steps

    def by_value(self, scalar: np.ndarray) -> float:
        return float(scalar.item())

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return rounding_tolerance(op, machine)


def _form(op: Op) -> Op:
    """FP8 by FP8 in blocks keeps its plain weights."""
    form = matrix_form(op)
    assert form is not None
    if not (op.is_gemm and op.x.blocks and op.w.grid):
        return form
    w = replace(op.w, layout=form.w.layout, encoding=replace(op.w.grid, axes=form.w.layout))
    return replace(form, inputs=(form.x, w, *form.extras))


def dense_call(form: Op, facts: Facts, shape: MatrixShape, machine: GpuMachine) -> DenseCall:
    weights = WeightFacts(Folding(*facts.get("folding", ())), facts.get("fit_f16", True), facts.get("scales_fit", True))
    return DenseCall(form, shape._replace(k=facts.get("sorted_k") or shape.k), machine, weights)


def fuses(op: Op) -> bool:
    if op.is_fused:
        return takes_whole(op)
    if not op.x.blocks:
        return True
    assert op.w.grid is not None
    rows, columns = op.w.grid.block
    return op.w.dtype.is_fp8 and rows % RUN == 0 and columns % K_BYTES == 0


class FusedFamily:
    """Contractions with experts, several weights or a prologue, on the dense family's main loops."""

    name = "fused"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_fused

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return list(map(kernel_source, built_kernels(op, machine, complete)))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return pack_fused(op, constants)

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> FusedCall:
        return FusedCall(problem, machine, tuple(map(PassFacts.stored, facts["passes"])))

    def candidates(self, call: FusedCall, algorithms: int = 0) -> list[Choice]:
        return fused_candidates(call, algorithms)

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        return fused_steps(call := self.call(facts, problem, machine), call.choices(choice))

    def by_value(self, scalar: np.ndarray) -> float:
        return DENSE.by_value(scalar)

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return rounding_tolerance(op, machine)


class StridedFamily:
    """Any primitive op on plain tensors, with any strides."""

    name = "strided"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return not (op.format or op.is_fused or (op.is_gemm and op.w.blocks))

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        if not op.is_gemm and matrix_form(op):
            return DENSE.sources(op, machine, complete)
        return list(map(kernel_source, usual_strided_kernels(op, machine, complete)))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return pack_strided(op, constants)

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> StridedCall:
        return StridedCall(problem.op, problem, machine, facts["is_packed"], facts["wide_bias"])

    def candidates(self, call: StridedCall, algorithms: int = 0) -> list[Choice]:
        return strided_candidates(call)

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        return strided_steps(self.call(facts, problem, machine), choice)

    def by_value(self, scalar: np.ndarray) -> float:
        """Its bits."""
        return int(scalar.view(f"i{scalar.itemsize}" if scalar.itemsize == 8 else f"u{scalar.itemsize}").item())

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return strided_tolerance(op, machine)


class UnpackFamily:
    """Decodes blocks that were not packed: those of a call, of a batch, or the rows that a gather took."""

    name = "unpack"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_decode

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return list(map(kernel_source, unpack_steps(UnpackCall(op, 0, 0, machine)).kernels))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return dict(constants.arrays), {}

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> UnpackCall:
        assert problem.matrix is not None
        return UnpackCall(problem.op, problem.matrix.n, problem.matrix.k, machine.arch)

    def candidates(self, call: UnpackCall, algorithms: int = 0) -> list[Choice]:
        return [Choice("unpack")]

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        return unpack_steps(self.call(facts, problem, machine))

    def by_value(self, scalar: np.ndarray) -> float:
        raise AssertionError("a decode reads no scalar")

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return 0.0


class CudaAttentionFamily:
    """Dense and paged, on caches that are read where they lie."""

    name = "attention"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.kind == "attention"

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return list(map(kernel_source, built_attention_kernels(op, machine, complete)))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return strided_arrays(op, constants.arrays, ()), {}

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> AttentionCall:
        assert isinstance(problem, AttentionProblem)
        return AttentionCall(problem, machine)

    def candidates(self, call: AttentionCall, algorithms: int = 0) -> list[Choice]:
        return attention_candidates(call)

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        return chosen_steps(self.call(facts, problem, machine), choice)

    def by_value(self, scalar: np.ndarray) -> float:
        return STRIDED.by_value(scalar)

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return attention_tolerance(op)


DENSE, FUSED, STRIDED, UNPACK = DenseFamily(), FusedFamily(), StridedFamily(), UnpackFamily()
ATTENTION = CudaAttentionFamily()


def family_for(packer: CudaFamily, shapes: Mapping[str, Dims], problem: Problem) -> CudaFamily:
    """Elementwise ops pack alike for both families, so each call on contiguous matrices can take the dense kernels.

    `shapes` are those of the constants, which those kernels read only as scalars and as whole vectors along N.
    """
    if packer is not STRIDED or problem.op.is_gemm or problem.matrix is None:
        return packer
    slots = (slot for slot in _form(problem.op).input_slots if slot.layout and slot.name in shapes)
    fits = all(slot.layout == ("N",) and math.prod(shapes[slot.name]) == problem.matrix.n for slot in slots)
    return DENSE if fits else STRIDED
