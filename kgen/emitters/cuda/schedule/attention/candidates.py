"""The legal ways to run attention, the cost model's default first."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from kgen.emitters.cuda.schedule.attention.cost import microseconds, usual_keys, usual_row_tiles
from kgen.emitters.cuda.schedule.attention.operands import products
from kgen.emitters.cuda.schedule.attention.steps import AttentionCall, attention_steps
from kgen.emitters.cuda.schedule.attention.tiles import WIDTHS, AttentionTiles, MergeTiles
from kgen.emitters.cuda.schedule.launches import CudaKernel, LaunchSequence, ceil_div
from kgen.emitters.cuda.schedule.machine import GpuMachine, usual_machine
from kgen.errors import TargetError
from kgen.ir.attention import PAGE_TABLE, POSITIONS, AttentionProblem, attention_problem, caches, named, stored_slots
from kgen.ir.attributes import NO_ATTRIBUTES, Attributes
from kgen.ir.op import Op
from kgen.ir.problem import Choice, Strided
from kgen.spec.dtypes import BF16

# The kernel, tile_m, tile_n, and the warps along each. Of each line, the first that fits is a candidate.
_SHAPES = (
    (("mma", 16, 64, 1, 4), ("mma", 16, 32, 1, 2), ("mma", 16, 16, 1, 1)),
    (("mma", 64, 64, 4, 1), ("mma", 64, 32, 4, 1), ("mma", 64, 16, 4, 1), ("mma", 32, 16, 2, 1)),
    (("mma", 128, 64, 4, 1), ("mma", 128, 32, 4, 1)),
    (("wgmma", 128, 128, 8, 1), ("wgmma", 128, 64, 8, 1), ("wgmma", 64, 64, 4, 1)),
)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_WAVES = 4  # keys are split only to give idle multiprocessors work, so the workspace has a bound
_MOST_OF_A_TILING = 4


@lru_cache(maxsize=256)
def _fitting(op: Op, width: int, machine: GpuMachine) -> tuple[AttentionTiles, ...]:
    mask, sinks = (tensor.dtype if (tensor := named(op, name)) else None for name in ("mask", "sinks"))
    tables = tuple(name for name in (*PAGE_TABLE, *POSITIONS) if named(op, name))
    inputs = MergeTiles(op.output.dtype, sinks, width), op.x.dtype, min(op.x.compute_block, width), *products(op)

    def fits(tiles: AttentionTiles) -> bool:
        has_room = tiles.shared_bytes <= machine.shared_bytes and tiles.registers <= tiles.most_registers
        is_allowed = _choice(tiles, (op.allowed("cuda", "split") or (1,))[0]).is_allowed(op, "cuda")
        return has_room and is_allowed and (machine.has_wgmma or tiles.kernel == "mma")

    lines = (filter(fits, (AttentionTiles(*inputs, mask, tables, *shape) for shape in line)) for line in _SHAPES)
    return tuple(tiles for line in lines for tiles in itertools.islice(line, 1))


def _choice(tiles: AttentionTiles, split: int) -> Choice:
    return Choice.of(tiles.kernel, tile_m=tiles.tile_m, tile_n=tiles.tile_n, split=split)


def tilings(call: AttentionCall) -> Iterator[AttentionTiles]:
    op, shape = call.problem.op, call.problem.shape
    if (size := max(shape.head_size, shape.value_size)) > WIDTHS[-1]:
        raise TargetError(f"{op.name} has a head size of {size}, and on CUDA the most is {WIDTHS[-1]}")
    for tiles in _fitting(op, next(width for width in WIDTHS if width >= size), call.machine):
        fills_boxes = shape.head_size == shape.value_size == tiles.width
        is_direct = tiles.kernel == "wgmma" and tiles.scores.is_direct and tiles.values.is_direct
        in_one_page = not tiles.is_paged or shape.keys % tiles.tile_n == 0
        yield (
            replace(tiles, uses_tma=True) if is_direct and fills_boxes and in_one_page and call.are_matrices else tiles
        )


def attention_candidates(call: AttentionCall) -> list[Choice]:
    op, timed = call.problem.op, list[tuple[float, Choice]]()
    for tiles in tilings(call):
        room = (
            _MOST_WAVES * call.machine.multiprocessors // (usual_row_tiles(call, tiles) * call.problem.shape.kv_heads)
        )
        most = max(min(room, ceil_div(usual_keys(call), tiles.tile_n)), 1)
        splits = op.allowed("cuda", "split") or [split for split in _SPLITS if split <= most]
        times = sorted((microseconds(call, tiles, split), split) for split in splits)
        timed += [(time, _choice(tiles, split)) for time, split in times[:_MOST_OF_A_TILING]]
    if not timed:
        raise TargetError(f"{op.name} has no kernel that fits {call.machine.arch} and its `launch`")
    return [choice for _, choice in sorted(timed, key=lambda pair: pair[0])]


def chosen_tiles(call: AttentionCall, choice: Choice) -> AttentionTiles:
    return next(tiles for tiles in tilings(call) if _choice(tiles, choice["split"]) == choice)


def chosen_steps(call: AttentionCall, choice: Choice) -> LaunchSequence:
    return attention_steps(call, chosen_tiles(call, choice), choice["split"])


def dense_problem(op: Op, sizes: Mapping[str, int], attributes: Attributes = NO_ATTRIBUTES) -> AttentionProblem:
    """On contiguous tensors. `sizes` has every axis that attention knows."""
    tensors: dict[str, Strided] = {}
    for tensor in op.tensors:
        shape, fmt = [sizes[axis] for axis in tensor.layout], tensor.format
        shapes = [[*shape[:-1], part.row_bytes(shape[-1] // fmt.weights)] for part in fmt.parts] if fmt else [shape]
        tensors |= {slot.name: Strided.dense(own) for slot, own in zip(stored_slots(tensor), shapes, strict=True)}
    own_sizes = {axis: sizes[axis] for tensor in op.tensors for axis in tensor.layout}
    return attention_problem(op, own_sizes, tensors, attributes, frozenset())


def built_attention_kernels(op: Op, arch: str, complete: bool) -> list[CudaKernel]:
    """The default for one query of bf16, with heads of 128. `complete` gives all tilings, head sizes and types of q.

    Where K and V both have a choice of types, they are built with the same one.
    """
    machine, (k, v) = usual_machine(arch), caches(op)
    q_types, held = (
        [dtype for dtype in choices if complete or dtype == BF16] or [first]
        for choices, first in ((op.x.choices, op.x.dtype), ((k.choices or v.choices), k.dtype))
    )
    blocks = [tensor.format.weights if tensor.format else 1 for tensor in (k, v)]
    widths = [width for width in WIDTHS if width >= max(blocks) and (complete or width >= WIDTHS[1])]
    if not widths:
        raise TargetError(f"{op.name} has blocks of {max(blocks)}, and on CUDA a head has at most {WIDTHS[-1]} values")
    found: list[LaunchSequence] = []
    for q_type, dtype, width in itertools.product(q_types, held, widths if complete else widths[:1]):
        types = {op.x.name: q_type} | {tensor.name: dtype for tensor in (k, v) if dtype in tensor.choices}
        sizes = {"B": 1, "Bounds": 2, "T": 1, "H": 32, "Hkv": 8, "S": 4096, "Page": 128, "Pages": 32, "Entries": 32}
        sizes |= {axis: width - width % block for axis, block in zip(("D", "Dv"), blocks, strict=True)}
        call = AttentionCall(dense_problem(op.with_dtypes(types), sizes), machine)
        if not complete:
            found.append(chosen_steps(call, attention_candidates(call)[0]))
            continue
        variants = (each for tiles in tilings(call) for each in (tiles, replace(tiles, uses_tma=False)))
        found += [attention_steps(call, tiles, 2) for tiles in variants]
    return list(dict.fromkeys(kernel for steps in found for kernel in steps.kernels))
