"""The legal ways to run a problem, the cost model's default first."""

import itertools
from collections.abc import Iterator

from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.packing.offsets import Folding, usual_folding
from kgen.schedule.cuda.cost import microseconds
from kgen.schedule.cuda.launches import CudaKernel, ceil_div
from kgen.schedule.cuda.machine import usual_machine
from kgen.schedule.cuda.problem import DenseCall, check_supported
from kgen.schedule.cuda.steps import steps_for
from kgen.schedule.cuda.tiles import K_BYTES, MMA_SHAPES, SLAB_SHAPES, SLAB_SPLITS, WGMMA_SHAPES, WGMMA_SLAB_SHAPES
from kgen.spec.dtypes import BF16

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_OF_A_KIND = 12
_MOST_STAGES = 8


def candidates(problem: DenseCall, algorithms: int = 0) -> list[Choice]:
    """`algorithms` is how many cuBLASLt has for `problem.gemm`."""
    op = problem.op
    if op.kind != "matmul":
        return [Choice("decode" if op.kind == "dequantize" else "dynamic" if op.is_dynamic else "stream")]
    ranked = sorted(generated_choices(problem), key=lambda choice: microseconds(problem, choice))
    if not ranked:
        raise TargetError(f"the `launch` of {op.name} leaves no kernel that fits {problem.machine.arch}")
    is_narrowed = any(target == "cuda" for target, _, _ in op.launch)  # the library has tiles of its own
    kept = [Choice.of("cublaslt", algorithm=rank) for rank in range(0 if is_narrowed else algorithms)]
    for kind in dict.fromkeys(choice.kernel for choice in ranked):
        kept += itertools.islice((choice for choice in ranked if choice.kernel == kind), _MOST_OF_A_KIND)
    return sorted(kept, key=lambda choice: microseconds(problem, choice))


def generated_choices(problem: DenseCall) -> list[Choice]:
    """All that fit the machine and the spec's `launch`."""
    op, machine = problem.op, problem.machine
    choices = list(_slab_choices(problem, "slabs", SLAB_SHAPES)) if op.format else []
    if op.format and problem.can_scale_fragments and problem.shape.m > 8:
        choices += _slab_choices(problem, "wgmma_slabs", WGMMA_SLAB_SHAPES)
    if not op.format or problem.can_decode_first:
        choices += _dense_choices(problem, "mma", MMA_SHAPES)
        if machine.has_wgmma and problem.shape.k:
            choices += _dense_choices(problem, "wgmma", WGMMA_SHAPES)
    return [
        choice
        for choice in choices
        if all(value in (op.allowed("cuda", setting) or (value,)) for setting, value in choice.settings)
    ]


def _splits(problem: DenseCall, tiles: int, steps: int) -> tuple[int, ...]:
    """K is divided only to give idle multiprocessors work."""
    most = min(steps, ceil_div(4 * problem.machine.multiprocessors, tiles))
    return problem.op.allowed("cuda", "split") or tuple(split for split in _SPLITS if split <= max(most, 1))


def _slab_choices(problem: DenseCall, kernel: str, shapes: tuple[tuple[int, int, int, int], ...]) -> Iterator[Choice]:
    (m, n, k), machine = problem.shape, problem.machine
    for tile_m, tile_n, warp_tiles, warps_k in shapes:
        settings = {"tile_m": tile_m, "tile_n": tile_n, "warp_tiles": warp_tiles, "warps_k": warps_k}
        least, usual = (2, 2) if kernel == "slabs" else (3, 6 if tile_m == 16 else 4 if tile_m <= 64 else 8)
        splits = _splits(problem, ceil_div(m, tile_m) * ceil_div(n, tile_n), problem.layout.slabs(k) // warps_k)
        for stages, split in itertools.product(problem.op.allowed("cuda", "stages") or (usual,), splits):
            choice = Choice.of(kernel, **settings, stages=stages, split=split)
            tiles = problem.slab_tiles(choice)
            fits = tiles.shared_bytes(split if machine.has_clusters else 1) <= machine.shared_bytes
            if fits and tiles.fits_registers and stages >= least and split in SLAB_SPLITS:
                yield choice


def _dense_choices(problem: DenseCall, kernel: str, shapes: tuple[tuple[int, int], ...]) -> Iterator[Choice]:
    (m, n, _), machine = problem.shape, problem.machine
    k_tiles = ceil_div(problem.row_bytes, K_BYTES)
    for tile_m, tile_n in shapes:
        clusters = [{}] if kernel == "mma" else [{"cluster": size} for size in (1, 2) if m > tile_m * (size - 1)]
        for cluster in clusters:
            fitting = []
            for stages in problem.op.allowed("cuda", "stages") or range(2, _MOST_STAGES + 1):
                settings = {"tile_m": tile_m, "tile_n": tile_n, "stages": stages, **cluster}
                tiles = problem.dense_tiles(Choice.of(kernel, **settings))
                if stages >= 2 and tiles.shared_bytes <= machine.shared_bytes and tiles.fits_registers:
                    fitting.append(settings)
            if not problem.op.allowed("cuda", "stages"):
                fitting = fitting[-1:] if kernel == "wgmma" else fitting[:3][-1:]
            splits = _splits(problem, ceil_div(m, tile_m) * ceil_div(n, tile_n), k_tiles // 2)
            yield from (Choice.of(kernel, **settings, split=split) for settings in fitting for split in splits)


def usual_kernels(op: Op, arch: str) -> list[CudaKernel]:
    """The kernels that a layer of 4096 by 4096 runs: on one row, and for plain weights on many too."""
    machine = usual_machine(arch)
    check_supported(op, machine)
    if BF16 in op.x.choices:
        op = op.with_x_dtype(BF16)
    block = op.format.weights if op.format else 1
    is_integer = op.kind == "matmul" and op.x.dtype.is_integer
    kernels: list[CudaKernel] = []
    for m in (1, 4096) if op.kind == "matmul" and not op.format else (1,):
        shape = MatrixShape(m, 4096, 1 if op.kind == "elementwise" else ceil_div(4096, block) * block)
        problem = DenseCall(op, shape, machine, usual_folding(op) if is_integer else Folding())
        kernels += steps_for(problem, candidates(problem)[0]).kernels
    return list(dict.fromkeys(kernels))
