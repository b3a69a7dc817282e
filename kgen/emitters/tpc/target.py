"""The target "tpc"."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from kgen.emitters.source import Source
from kgen.emitters.target import Constants, Packing, Target
from kgen.emitters.tpc.kernels import kernel_source
from kgen.emitters.tpc.packing import pack
from kgen.emitters.tpc.schedule import describe, describe_routes
from kgen.emitters.tpc.schedule.routes import kernels, routes, tensors, variants
from kgen.errors import TargetError
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op

CHIP = "gaudi2"


class GaudiFamily:
    """The only one. `routes` raises TargetError, with the reason, for an op that the chip has no kernels for."""

    name = "gaudi"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return True

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        found = kernels(route for variant in variants(op) for route in routes(variant))
        return [Source(kernel.guid, "tpc", machine, kernel_source(kernel)) for kernel in found]

    def pack(self, op: Op, constants: Constants) -> Packing:
        needed = {value.name for value in tensors(routes(op)) if value.role == "input"}
        op = matrix_form(op) or op
        if has_weights(op) and constants.n is None:
            raise TargetError(f"its kernels need {op.w.name} packed by prepare")
        constants = constants.as_matrices(op)
        if op.is_gemm and not constants.k:
            constants = _one_block_of_zeros(op, constants)
        arrays = {name: array.copy() for name, array in constants.arrays.items() if name in needed}
        if constants.n and constants.k:
            arrays[op.w.name] = np.frombuffer(pack(op, constants.arrays, constants.blocks), np.uint8)
        return arrays, {"k": constants.k}


def has_weights(op: Op) -> bool:
    return op.is_gemm or op.is_decode


def _one_block_of_zeros(op: Op, constants: Constants) -> Constants:
    """A card has no empty tensors. These weights, by activations of 0, give the same sums of 0."""
    n = constants.n or 0
    if op.format:
        return replace(constants, k=op.format.weights, blocks=op.format.zero_blocks(n, op.format.weights))
    w = np.zeros((n, 1), op.w.dtype.numpy)
    if op.w.zero_point:
        w[:, 0] = constants.arrays[op.w.zero_point.name]
    return replace(constants, k=1, arrays={**constants.arrays, op.w.name: w})


def _describe_op(op: Op) -> list[str]:
    lines = []
    for variant in variants(op):
        lines += ["", "Routes on Gaudi2" + (f", for {op.x.name} in {variant.x.dtype}:" if op.x.choices else ":")]
        lines += (f"  {line}" for line in describe_routes(variant))
    return lines


def _fuses(op: Op) -> bool:
    """It has no kernels for the stages either, and `routes` names the cause in the whole op."""
    return not op.is_fused


GAUDI = GaudiFamily()
TARGET = Target(
    name="tpc",
    runs=("tpc:model",),
    families=(GAUDI,),
    compiler="tpc",
    build_rules="tpc",
    describe=describe,
    fuses=_fuses,
    describe_op=_describe_op,
)
