"""The families of CUDA kernels: for each, its packing, its candidates and its launches."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

from kgen.emitters.cuda.constants import pack_dense, pack_strided
from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, Facts, Family, Packing
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.packing.offsets import Folding
from kgen.schedule.cuda.accuracy import rounding_tolerance
from kgen.schedule.cuda.candidates import candidates, usual_kernels
from kgen.schedule.cuda.columns import with_gather
from kgen.schedule.cuda.launches import LaunchSequence
from kgen.schedule.cuda.machine import GpuMachine
from kgen.schedule.cuda.nests import StridedCall, nest_candidates, nest_steps, nest_tolerance, usual_nest_kernels
from kgen.schedule.cuda.problem import DenseCall
from kgen.schedule.cuda.steps import steps_for

ScalarArgument = Callable[[np.ndarray], float]


class CudaFamily(Family, Protocol):
    def pack(self, op: Op, constants: Constants) -> Packing:
        """Its arrays may be the caller's own, since they are only copied to a GPU."""

    def call(self, op: Op, facts: Facts, shape: Any, machine: GpuMachine) -> Any:
        """The record that the family's schedule works on."""

    def candidates(self, call: Any, algorithms: int = 0) -> list[Choice]:
        """`algorithms` is how many cuBLASLt has for the call."""

    def launches(self, op: Op, facts: Facts, shape: Any, machine: GpuMachine, choice: Choice) -> LaunchSequence: ...

    def by_value(self, scalar: np.ndarray) -> float:
        """As an argument of its kernels."""

    def tolerance(self, op: Op, machine: GpuMachine) -> float: ...


class DenseFamily:
    """Contiguous matrices: GEMMs by constant weights, their decoding, and elementwise ops."""

    name = "dense"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.yaml_kind

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return list(map(kernel_source, usual_kernels(op, machine)))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return pack_dense(op, constants)

    def call(self, op: Op, facts: Facts, shape: MatrixShape, machine: GpuMachine) -> DenseCall:
        shape = shape._replace(k=facts["sorted_k"] or shape.k)
        return DenseCall(op, shape, machine, Folding(*facts["folding"]), facts["fit_f16"])

    def candidates(self, call: DenseCall, algorithms: int = 0) -> list[Choice]:
        return candidates(call, algorithms)

    def launches(self, op: Op, facts: Facts, shape: MatrixShape, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        steps = steps_for(call := self.call(op, facts, shape, machine), choice)
        return with_gather(steps, call, shape.k) if facts["sorted_k"] else steps

    def by_value(self, scalar: np.ndarray) -> float:
        return float(scalar.item())

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return rounding_tolerance(op)


class StridedFamily:
    """Any primitive op on plain tensors, with any strides."""

    name = "strided"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return True

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return list(map(kernel_source, usual_nest_kernels(op, machine)))

    def pack(self, op: Op, constants: Constants) -> Packing:
        return pack_strided(op, constants)

    def call(self, op: Op, facts: Facts, shape: Problem, machine: GpuMachine) -> StridedCall:
        return StridedCall(op, shape, machine, facts["is_packed"], facts["wide_bias"])

    def candidates(self, call: StridedCall, algorithms: int = 0) -> list[Choice]:
        return nest_candidates(call)

    def launches(self, op: Op, facts: Facts, shape: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        return nest_steps(self.call(op, facts, shape, machine), choice)

    def by_value(self, scalar: np.ndarray) -> float:
        """Its bits."""
        return int(scalar.view(f"i{scalar.itemsize}" if scalar.itemsize == 8 else f"u{scalar.itemsize}").item())

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return nest_tolerance(op, machine)


DENSE, STRIDED = DenseFamily(), StridedFamily()
