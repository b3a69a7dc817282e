"""The legal ways to run a problem, the cost model's default first."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from kgen.emitters.cuda.schedule.cost import microseconds
from kgen.emitters.cuda.schedule.format_tiles import (
    MMA_WEIGHTS_SHAPES,
    MMA_WEIGHTS_SPLITS,
    SCALED_MMA_SHAPES,
    STREAM_K_SPLITS,
    WGMMA_WEIGHTS_SHAPES,
    WgmmaWeightsTiles,
)
from kgen.emitters.cuda.schedule.launches import ceil_div
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.stream_k import stream_k
from kgen.emitters.cuda.schedule.tiles import K_BYTES, MMA_SHAPES, MOST_STAGES, RESERVED_BYTES, WGMMA_SHAPES
from kgen.errors import TargetError
from kgen.ir.problem import Choice

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_OF_A_KIND = 12


def candidates(problem: DenseCall, algorithms: int = 0) -> list[Choice]:
    """`algorithms` is how many cuBLASLt has for `problem.gemm`."""
    op = problem.op
    if not op.is_gemm:
        return [Choice("decode" if op.is_decode else "dynamic" if op.is_dynamic else "stream")]
    ranked = ranked_choices(problem)
    is_narrowed = any(target == "cuda" for target, _, _ in op.launch)  # the library has tiles of its own
    kept = [Choice.of("cublaslt", algorithm=rank) for rank in range(0 if is_narrowed else algorithms)]
    for kind in dict.fromkeys(choice.kernel for choice in ranked):
        kept += itertools.islice((choice for choice in ranked if choice.kernel == kind), _MOST_OF_A_KIND)
    return sorted(kept, key=lambda choice: microseconds(problem, choice))


def ranked_choices(problem: DenseCall) -> list[Choice]:
    if ranked := sorted(generated_choices(problem), key=lambda choice: microseconds(problem, choice)):
        return ranked
    raise TargetError(f"the `launch` of {problem.op.name} leaves no kernel that fits {problem.machine.arch}")


def generated_choices(problem: DenseCall) -> list[Choice]:
    """All that fit the machine and the spec's `launch`."""
    op, machine, choices = problem.op, problem.machine, list[Choice]()
    if problem.has_weight_tiles:
        choices += _mma_weights_choices(problem, "mma_weights", MMA_WEIGHTS_SHAPES)
        if problem.can_scale_in_mma:
            choices += _mma_weights_choices(problem, "scaled_mma", SCALED_MMA_SHAPES)
        if problem.can_scale_fragments or problem.byte_type:
            choices += _wgmma_weights_choices(problem)
    if not problem.has_weight_tiles or problem.can_decode_first:
        choices += _dense_choices(problem, "mma", MMA_SHAPES)
        if machine.has_wgmma and problem.shape.k:
            choices += _dense_choices(problem, "wgmma", WGMMA_SHAPES)
    return [choice for choice in choices if choice.is_allowed(op, "cuda")]


def _splits(problem: DenseCall, tiles: int, steps: int) -> tuple[int, ...]:
    """K is divided only to give idle multiprocessors work."""
    most = min(steps, ceil_div(4 * problem.machine.multiprocessors, tiles))
    return problem.op.allowed("cuda", "split") or tuple(split for split in _SPLITS if split <= max(most, 1))


def _mma_weights_choices(problem: DenseCall, kernel: str, shapes: tuple[tuple[int, ...], ...]) -> Iterator[Choice]:
    (_, n, k), machine = problem.shape, problem.machine
    for tile_m, tile_n, warp_tiles, warps_k in shapes:
        settings = {"tile_m": tile_m, "tile_n": tile_n, "warp_tiles": warp_tiles, "warps_k": warps_k}
        count = problem.usual_tiles(tile_m) * ceil_div(n, tile_n)
        splits = _splits(problem, count, problem.layout.weight_tiles(k) // warps_k)
        for stages, split in itertools.product(problem.op.allowed("cuda", "stages") or (2,), splits):
            choice = Choice.of(kernel, **settings, stages=stages, split=split)
            tiles = problem.mma_weights_tiles(choice)
            fits = tiles.shared_bytes(split if machine.has_clusters else 1) <= machine.shared_bytes
            if fits and tiles.fits_registers and stages >= 2 and split in MMA_WEIGHTS_SPLITS:
                yield choice


def _wgmma_weights_choices(problem: DenseCall) -> Iterator[Choice]:
    m, machine, allowed = problem.shape.m, problem.machine, partial(problem.op.allowed, "cuda")
    for tile_m, tile_n, warp_tiles, cluster in WGMMA_WEIGHTS_SHAPES:
        if cluster > 1 and (m <= tile_m // cluster or machine.multiprocessors < cluster):
            continue
        if problem.operand.scaled and (warp_tiles > 1 or tile_m % 16):
            continue
        shape = {"tile_m": tile_m, "tile_n": tile_n, "warp_tiles": warp_tiles, "cluster": cluster}
        least = problem.wgmma_weights_tiles(Choice.of("wgmma_weights", **shape, stages=2, weight_stages=2))
        for stages in allowed("stages") or (0,):
            tiles = _with_deepest_rings(least, machine.shared_bytes, stages)
            if tiles and tiles.fits_registers:
                splits = allowed("split") or STREAM_K_SPLITS
                distinct = {stream_k(problem, tiles, split): split for split in reversed(splits) if split > 0}
                rings = {"stages": tiles.stages, "weight_stages": tiles.weight_stages}
                yield from (Choice.of("wgmma_weights", **shape, **rings, split=s) for s in sorted(distinct.values()))


@lru_cache(maxsize=1024)
def _with_deepest_rings(tiles: WgmmaWeightsTiles, most_bytes: int, stages: int) -> WgmmaWeightsTiles | None:
    """The two rings reach about equally far along K. `stages` is that of x's ring, or 0 for any."""
    budget = (most_bytes + RESERVED_BYTES) // tiles.resident - RESERVED_BYTES
    depths = range(2, MOST_STAGES + 1)
    pairs = itertools.product([stages] if stages else depths, depths)
    fitting = [
        t for x, w in pairs if x >= 2 and (t := replace(tiles, stages=x, weight_stages=w)).shared_bytes <= budget
    ]

    def reach(t: WgmmaWeightsTiles) -> tuple[float, int, int]:
        """In weight tiles ahead of the one in use. Weights come from further away."""
        return (
            min(2 * (t.stages - 1) * t.stage_boxes / t.weight_tile_boxes, t.weight_stages - 0.5),
            t.weight_stages,
            t.stages,
        )

    return max(fitting, key=reach, default=None)


def _dense_choices(problem: DenseCall, kernel: str, shapes: tuple[tuple[int, int], ...]) -> Iterator[Choice]:
    (m, n, _), machine = problem.shape, problem.machine
    k_tiles = ceil_div(problem.row_bytes, K_BYTES)
    for tile_m, tile_n in shapes:
        sizes = (1, 2) if m > tile_m and not problem.routing else (1,)  # two experts share no weights
        clusters = [{}] if kernel == "mma" else [{"cluster": size} for size in sizes]
        for cluster in clusters:
            fitting = []
            for stages in problem.op.allowed("cuda", "stages") or range(2, MOST_STAGES + 1):
                settings = {"tile_m": tile_m, "tile_n": tile_n, "stages": stages, **cluster}
                tiles = problem.dense_tiles(Choice.of(kernel, **settings))
                if tiles.splits_w and kernel == "wgmma":
                    return
                if stages >= 2 and tiles.shared_bytes <= machine.shared_bytes and tiles.fits_registers:
                    fitting.append(settings)
            if not problem.op.allowed("cuda", "stages"):
                fitting = fitting[-1:] if kernel == "wgmma" else fitting[:3][-1:]
            splits = _splits(problem, problem.usual_tiles(tile_m) * ceil_div(n, tile_n), k_tiles // 2)
            yield from (Choice.of(kernel, **settings, split=split) for settings in fitting for split in splits)
