"""The legal ways to run a problem, the cost model's favourite first."""

import itertools
from collections.abc import Iterator

from kgen.errors import TargetError
from kgen.packing.offsets import Folding, usual_folding
from kgen.schedule.choice import Choice, Shape
from kgen.schedule.cuda.cost import microseconds
from kgen.schedule.cuda.launches import Kernel, ceil_div
from kgen.schedule.cuda.machine import usual_machine
from kgen.schedule.cuda.problem import Problem, check_supported
from kgen.schedule.cuda.steps import steps_for
from kgen.schedule.cuda.tiles import K_BYTES, MMA_SHAPES, SLAB_SHAPES, SLAB_SPLITS, WGMMA_SHAPES, WGMMA_SLAB_SHAPES
from kgen.spec.dtypes import BF16
from kgen.spec.op import Op

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_OF_A_KIND = 12
_STAGES = {"slabs": (2, 2), "mma": (2, 4), "wgmma": (3, 16), "wgmma_slabs": (3, 8)}  # the least and the most


def candidates(problem: Problem, algorithms: int = 0) -> list[Choice]:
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


def generated_choices(problem: Problem) -> list[Choice]:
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


def _splits(problem: Problem, tiles: int, steps: int) -> tuple[int, ...]:
    """K is divided only to give idle multiprocessors work."""
    most = min(steps, ceil_div(4 * problem.machine.multiprocessors, tiles))
    return problem.op.allowed("cuda", "split") or tuple(split for split in _SPLITS if split <= max(most, 1))


def _with_stages(problem: Problem, choice: Choice) -> list[Choice]:
    """The choice with each depth of pipeline that is worth trying."""
    allowed, room = problem.op.allowed("cuda", "stages"), problem.machine.shared_bytes
    least, most = _STAGES[choice.kernel]
    sizes = {}
    for stages in allowed or range(most, least - 1, -1):
        staged = Choice(choice.kernel, tuple((dict(choice.settings) | {"stages": stages}).items()))
        size = problem.shared_bytes(staged)
        if stages >= least and size is not None and size <= room:
            sizes[staged] = size
            if not allowed and (2 * size < room or not choice.kernel.startswith("wgmma")):
                break
    found = list(sizes)
    if allowed or len(found) < 2:
        return found
    # The deepest; and the deepest that leaves room for a second block, or for the next kernel's.
    return [found[0], found[-1]] if 2 * sizes[found[-1]] < room and choice["tile_m"] <= 64 else found[:1]


def _slab_choices(problem: Problem, kernel: str, shapes: tuple[tuple[int, int, int, int], ...]) -> Iterator[Choice]:
    m, n, k = problem.shape
    for tile_m, tile_n, warp_tiles, warps_k in shapes:
        settings = {"tile_m": tile_m, "tile_n": tile_n, "warp_tiles": warp_tiles, "warps_k": warps_k}
        for split in _splits(problem, ceil_div(m, tile_m) * ceil_div(n, tile_n), problem.layout.slabs(k) // warps_k):
            if split in SLAB_SPLITS:
                yield from _with_stages(problem, Choice.of(kernel, **settings, stages=0, split=split))


def _dense_choices(problem: Problem, kernel: str, shapes: tuple[tuple[int, int], ...]) -> Iterator[Choice]:
    m, n, _ = problem.shape
    for tile_m, tile_n in shapes:
        clusters = [{}] if kernel == "mma" else [{"cluster": size} for size in (1, 2) if m > tile_m * (size - 1)]
        splits = _splits(problem, ceil_div(m, tile_m) * ceil_div(n, tile_n), ceil_div(problem.row_bytes, K_BYTES) // 2)
        for cluster in clusters:
            for choice in _with_stages(problem, Choice.of(kernel, tile_m=tile_m, tile_n=tile_n, stages=0, **cluster)):
                yield from (Choice(kernel, (*choice.settings, ("split", split))) for split in splits)


def usual_kernels(op: Op, arch: str) -> list[Kernel]:
    """The kernels that a layer of 4096 by 4096 runs: on one row, and for plain weights on many too."""
    machine = usual_machine(arch)
    check_supported(op, machine)
    if BF16 in op.x.choices:
        op = op.with_x_dtype(BF16)
    block = op.format.weights if op.format else 1
    is_integer = op.kind == "matmul" and op.x.dtype.is_integer
    kernels: list[Kernel] = []
    for m in (1, 4096) if op.kind == "matmul" and not op.format else (1,):
        shape = Shape(m, 4096, 1 if op.kind == "elementwise" else ceil_div(4096, block) * block)
        problem = Problem(op, shape, machine, usual_folding(op) if is_integer else Folding())
        kernels += steps_for(problem, candidates(problem)[0]).kernels
    return list(dict.fromkeys(kernels))
