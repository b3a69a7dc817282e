"""The legal ways to run a nest, the likeliest to win first."""

from collections.abc import Iterator

from kgen.errors import TargetError
from kgen.ir.attributes import read_attributes
from kgen.ir.axes import axis_names, roles
from kgen.ir.binding import bind, summed_last
from kgen.ir.op import REST, Op
from kgen.ir.problem import Choice, Strided
from kgen.reference.nest_samples import sample_shape
from kgen.schedule.cuda.launches import CudaKernel, ceil_div
from kgen.schedule.cuda.machine import usual_machine
from kgen.schedule.cuda.nests.problem import StridedCall, suits_tensor_cores
from kgen.schedule.cuda.nests.steps import nest_steps
from kgen.schedule.cuda.nests.streams import reduce_teams
from kgen.schedule.cuda.nests.tiles import SCALAR_SHAPES, STAGE_BYTES, TENSOR_SHAPES, ScalarTiles
from kgen.spec.dtypes import I64

_SPLITS = (1, 2, 4, 8, 16)
_MOST_CANDIDATES = 8
_BUSY_OUTPUTS = 4096  # for each multiprocessor
# Rough costs in cycles, which only rank the tiles.
_STAGE_LATENCY = 400
_LAUNCH = 3000
_FINISH = 0.3  # for each output
_BYTES_PER_CYCLE = 40  # from the L2 cache to one multiprocessor
_SCALAR_RATE = 96  # multiply-adds


def nest_candidates(call: StridedCall) -> list[Choice]:
    op = call.op
    if op.kind == "reduce":
        return [Choice(team) for team in reduce_teams(call)]
    if not op.is_gemm:
        return [Choice(op.kind)]
    if call.is_depthwise:  # more pixels to a thread save instructions, once there are threads enough
        is_large = call.problem.m >= _BUSY_OUTPUTS * call.machine.multiprocessors
        return [Choice.of("depthwise", pixels=pixels) for pixels in ((4, 1) if is_large else (1, 4))]
    ranked = sorted(_tilings(call), key=lambda choice: _cycles(call, choice))
    if not ranked:
        raise TargetError(f"the `launch` of {op.name} leaves no kernel that fits {call.machine.arch}")
    return ranked[:_MOST_CANDIDATES]


def _tilings(call: StridedCall) -> Iterator[Choice]:
    op, machine = call.op, call.machine
    kernel = "tensor" if suits_tensor_cores(op, machine) else "scalar"
    shapes = TENSOR_SHAPES if kernel == "tensor" else SCALAR_SHAPES[-1:] if op.sum_type == I64 else SCALAR_SHAPES
    for tile_m, tile_n, *_ in shapes:
        # K is divided only to give idle multiprocessors work, so the workspace has a bound.
        most = min(call.stages(kernel) // 2, 2 * machine.multiprocessors // call.tiles(tile_m, tile_n))
        for split in op.allowed("cuda", "split") or [split for split in _SPLITS if split <= max(most, 1)]:
            choice = Choice.of(kernel, tile_m=tile_m, tile_n=tile_n, split=split)
            if all(value in (op.allowed("cuda", setting) or (value,)) for setting, value in choice.settings):
                yield choice


def _cycles(call: StridedCall, choice: Choice) -> float:
    tile_m, tile_n, split, machine = choice["tile_m"], choice["tile_n"], choice["split"], call.machine
    area, sides = tile_m * tile_n, tile_m + tile_n
    if choice.kernel == "tensor":
        stage = max(area * STAGE_BYTES / 2 / machine.mma_rate, sides * STAGE_BYTES / _BYTES_PER_CYCLE)
    else:
        stage = (area + 16 * sides) * ScalarTiles.depth / _SCALAR_RATE
    waves = ceil_div(call.tiles(tile_m, tile_n) * split, machine.multiprocessors)
    summing = ceil_div(call.stages(choice.kernel), split) * max(waves * stage, _STAGE_LATENCY)
    joining = _LAUNCH + split * area * 4 / _BYTES_PER_CYCLE if split > 1 else 0
    return summing + waves * area * _FINISH + joining


def usual_nest_kernels(op: Op, arch: str) -> list[CudaKernel]:
    """The kernels for dense tensors with 64 elements along each axis, and windows of 3."""
    role = roles(op)
    attributes = read_attributes(op, {"window": 3} if op.kind == "pool" else {})
    sizes = {axis: (64,) if axis == REST else 3 if axis in role.taps else 64 for axis in axis_names(op)}
    tensors = {}
    for tensor in (*op.inputs, op.output):
        for slot in set(op.input_slots) & {tensor.slot, *tensor.grid_slots}:
            shape = sample_shape(op, tensor, slot, sizes, attributes)
            tensors[slot.name] = Strided.stored(shape, summed_last(op, slot, Strided.dense(shape)) or range(len(shape)))
    is_packed = op.is_gemm and REST not in op.w.layout
    problems = [StridedCall(op, g, usual_machine(arch), is_packed) for g in bind(op, tensors, attributes, is_packed)]
    return list(dict.fromkeys(k for p in problems for k in nest_steps(p, nest_candidates(p)[0]).kernels))
