"""Rows of a matrix, read from the weights that a GEMM has packed. So a tied embedding is held once."""

from collections.abc import Collection

import numpy as np

from kgen.emitters.cuda.families import DENSE, FUSED, STRIDED
from kgen.emitters.cuda.packing.dense import padded
from kgen.emitters.cuda.packing.forms import weight_layout
from kgen.emitters.cuda.schedule.format_tiles import DecodeTiles, PickedRowTiles
from kgen.emitters.cuda.schedule.launches import (
    PACKED,
    Argument,
    BufferArgument,
    LaunchSequence,
    ceil_div,
    launch_of,
)
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.passes import PassFacts, flat_form
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, Facts, PackedLayer, Packing
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.ir.problem import Choice, Problem
from kgen.spec.dtypes import F32


class CudaSharedRowsFamily:
    """It packs nothing. Its layers come from `shared_rows`."""

    name = "shared_rows"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return False

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return []

    def pack(self, op: Op, constants: Constants) -> Packing:
        raise AssertionError("the weights are another layer's")

    def call(self, facts: Facts, problem: Problem, machine: GpuMachine) -> Problem:
        return problem

    def candidates(self, call: Problem, algorithms: int = 0) -> list[Choice]:
        return [Choice("picked_rows")]

    def launches(self, facts: Facts, problem: Problem, machine: GpuMachine, choice: Choice) -> LaunchSequence:
        op, matmul, rows, k = problem.op, facts["matmul"], problem.m, problem.n
        assert op.index is not None
        buffers = {"w": facts["weights"], "picks": op.index.name, "out": op.output.name}
        arguments: dict[str, Argument] = {name: BufferArgument(buffer) for name, buffer in buffers.items()}
        arguments |= {"n": rows, "k": k, "extent": problem.extent}
        if matmul.format:
            tiles = DecodeTiles(weight_layout(matmul), F32, exact=True, picks=True)
            across = tiles.layout.weight_tiles(k)
            arguments |= {"pitch": k, "weight_tiles": across}
            grid = {"blocks": ceil_div(rows * across, tiles.warps), "threads": tiles.threads}
            launch = launch_of("decode", machine.arch, tiles, arguments, **grid)
        else:
            plain = PickedRowTiles(matmul.w.dtype)
            arguments["pitch"] = padded(k * plain.dtype.size) // plain.dtype.size
            launch = launch_of("picked_rows", machine.arch, plain, arguments, blocks=rows, threads=plain.threads)
        return LaunchSequence((launch,), 0, ())

    def by_value(self, scalar: np.ndarray) -> float:
        raise AssertionError("a gather reads no scalar")

    def tolerance(self, op: Op, machine: GpuMachine) -> float:
        return 0.0


def shared_rows(op: Op, gemm: Op, packed: PackedLayer) -> PackedLayer | None:
    """For a gather from the one matrix of `gemm`. None unless that lies in tiles or rows, with its columns in order."""
    if packed.family == FUSED.name and not PassFacts.stored(packed.facts["passes"][0]).sorted_k:
        facts = {"matmul": flat_form(gemm).gemms[0].op, "weights": f"{PACKED}0"}
    elif packed.family == DENSE.name and gemm.format and not packed.facts["sorted_k"]:
        facts = {"matmul": matrix_form(gemm), "weights": PACKED}
    elif packed.family == STRIDED.name and gemm.w.dtype.size == 2:
        facts = {"matmul": gemm, "weights": gemm.w.name}
    else:
        return None
    return PackedLayer(
        packed.machine, CudaSharedRowsFamily.name, {}, facts, {op.x.name: packed.shapes[gemm.w.name]}, True
    )
