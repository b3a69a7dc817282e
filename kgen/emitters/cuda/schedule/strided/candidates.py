"""The legal ways to run a strided op, the likeliest to win first."""

from collections.abc import Iterator
from typing import Any

from kgen.emitters.cuda.schedule.launches import CudaKernel
from kgen.emitters.cuda.schedule.machine import usual_machine
from kgen.emitters.cuda.schedule.strided.cost import cycles
from kgen.emitters.cuda.schedule.strided.depthwise import depthwise_choices
from kgen.emitters.cuda.schedule.strided.igemm import implicit_tiles
from kgen.emitters.cuda.schedule.strided.problem import StridedCall, suits_tensor_cores
from kgen.emitters.cuda.schedule.strided.steps import strided_steps
from kgen.emitters.cuda.schedule.strided.streams import reduce_choices
from kgen.emitters.cuda.schedule.strided.tiles import (
    LEAST_COPY,
    SCALAR_SHAPES,
    TENSOR_SHAPES,
    WGMMA_SHAPES,
    TensorIterator,
)
from kgen.emitters.cuda.schedule.strided.whole_rows import needs_whole_rows, whole_row_choices
from kgen.emitters.cuda.schedule.tiles import MOST_STAGES, RESERVED_BYTES
from kgen.errors import TargetError
from kgen.ir.attributes import attribute_names, read_attributes
from kgen.ir.axes import axis_names, roles
from kgen.ir.binding import bind, summed_last
from kgen.ir.op import REST, Op
from kgen.ir.problem import Choice, Strided
from kgen.ir.rows import derived_sizes, usual_row_sizes
from kgen.reference.samples import sample_shape
from kgen.spec.dtypes import I64

_SPLITS = (1, 2, 4, 8, 16)
_MOST_OF_A_KIND = 6
_TABLE_BYTES = 2048  # the most that a gathering loader takes besides


def strided_candidates(call: StridedCall) -> list[Choice]:
    op = call.op
    if needs_whole_rows(op):
        return whole_row_choices(call)
    if op.kind == "reduce":
        return list(reduce_choices(call))
    if not op.is_gemm:
        return [Choice(op.kind)]
    if call.is_depthwise:
        return depthwise_choices(call)
    on_tensor_cores = suits_tensor_cores(op, call.machine) and call.bounds_fit(is_wide=True)
    kinds = [_wgmma_tilings(call)] if on_tensor_cores and call.suits_wgmma else []
    kinds.append(_tilings(call, "tensor" if on_tensor_cores else "scalar"))
    # Where elements are read or written one by one, `tensor` has more threads for that, and writes along the rows.
    is_scattered = call.x_unit < LEAST_COPY or call.rows_first

    def rank(choice: Choice) -> tuple[bool, float]:
        return is_scattered and choice.kernel == "wgmma", cycles(call, choice)

    allowed = ([choice for choice in kind if choice.is_allowed(op, "cuda")] for kind in kinds)
    kept = [choice for kind in allowed for choice in sorted(kind, key=rank)[:_MOST_OF_A_KIND]]
    if not kept:
        raise TargetError(f"the `launch` of {op.name} leaves no kernel that fits {call.machine.arch}")
    return sorted(kept, key=rank)


def _tilings(call: StridedCall, kernel: str) -> Iterator[Choice]:
    op, machine = call.op, call.machine
    shapes = TENSOR_SHAPES if kernel == "tensor" else SCALAR_SHAPES[-1:] if op.sum_type == I64 else SCALAR_SHAPES
    for tile_m, tile_n, *_ in shapes:
        # K is divided only to give idle multiprocessors work, so the workspace has a bound.
        most = min(call.stages(kernel) // 2, 2 * machine.multiprocessors // call.tiles(tile_m, tile_n))
        for split in op.allowed("cuda", "split") or [split for split in _SPLITS if split <= max(most, 1)]:
            yield Choice.of(kernel, tile_m=tile_m, tile_n=tile_n, split=split)


def _wgmma_tilings(call: StridedCall) -> Iterator[Choice]:
    """Each with as many stages as fit."""
    allowed = call.op.allowed("cuda", "stages")
    for tile_m, tile_n, warps, blocks in WGMMA_SHAPES:
        fitting = []
        for stages in allowed or range(2, MOST_STAGES + 1):
            settings = {"tile_m": tile_m, "tile_n": tile_n, "warps": warps, "blocks": blocks, "stages": stages}
            choice = Choice.of("wgmma", **settings, split=1)
            tiles = implicit_tiles(call, choice, TensorIterator(0, 0, 0, ()))
            needed = (tiles.shared_bytes + _TABLE_BYTES * tiles.gathers + RESERVED_BYTES) * blocks - RESERVED_BYTES
            if stages >= 2 and needed <= call.machine.shared_bytes and tiles.fits_registers:
                fitting.append(choice)
        yield from fitting if allowed else fitting[-1:]


def usual_strided_kernels(op: Op, arch: str, complete: bool = False) -> list[CudaKernel]:
    """For dense tensors with 64 elements along each axis, and windows of 3. With `complete`, every candidate's."""
    ops = [op.with_x_dtype(dtype) for dtype in op.x.choices if complete] or [op]
    calls = [call for each in ops for call in _usual_calls(each, arch)]
    steps = (strided_steps(call, c) for call in calls for c in strided_candidates(call)[: None if complete else 1])
    return list(dict.fromkeys(kernel for each in steps for kernel in each.kernels))


def _usual_calls(op: Op, arch: str) -> list[StridedCall]:
    role = roles(op)
    attributes = read_attributes(op, {name: 3 for name in ("window", "k") if name in attribute_names(op)})
    usual = {axis: (64,) if axis == REST else 3 if axis in role.taps else 64 for axis in axis_names(op)}
    sizes: dict[str, Any] = usual_row_sizes(op, usual)
    sizes |= derived_sizes(op, sizes, attributes.k)
    tensors = {}
    for tensor in (*op.inputs, op.output):
        for slot in {*op.input_slots, *op.destinations} & {tensor.slot, *tensor.grid_slots}:
            shape = sample_shape(op, tensor, slot, sizes, attributes)
            tensors[slot.name] = Strided.stored(shape, summed_last(op, slot, Strided.dense(shape)) or range(len(shape)))
    is_packed = op.is_gemm and REST not in op.w.layout
    bound = bind(op, tensors, attributes, frozenset([op.w.name] * is_packed))
    return [StridedCall(op, problem, usual_machine(arch), is_packed) for problem in bound]
