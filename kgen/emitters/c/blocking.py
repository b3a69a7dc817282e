"""The candidates for a shape, the cost model's default first, and the memory that each needs.

Candidates differ in how work is cut and shared, never in the order of a float sum. So neither tuning nor the number
of threads changes a result.
"""

import itertools
from dataclasses import dataclass

from kgen.emitters.c.isa import Isa, RegisterTile
from kgen.emitters.c.method import Blocks, Floats, Integers, Method
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape

_FLOAT_DEPTH = 256  # a float sum starts afresh this often, which keeps its error down
_FEW_ROWS = 32
_MC_BLOCK_BYTES = 16 << 20  # of activations that are loaded at once
_THREAD_NANOSECONDS = 3000  # a thread repays its start with about this much work
_BYTES_A_NANOSECOND = 40  # that a core reads from its caches
_TASK_ELEMENTS = 1 << 14
_TASKS_A_THREAD = 4


@dataclass(frozen=True)
class Processor:
    threads: int
    level1_bytes: int
    level2_bytes: int


@dataclass(frozen=True)
class Blocking:
    """A choice, worked out for a shape.

    The rows of an MC block are loaded together. A task takes a block of its rows and the panels of one tile, and goes
    along K by `depth` columns: these are decoded once into an RHS block, which every tile of the block then reads.
    """

    tile: RegisterTile
    is_gemv: bool
    mc: int
    block_rows: int
    depth: int
    rhs_block_bytes: int
    sums_bytes: int


def _round_up(value: int, unit: int) -> int:
    return value + -value % unit


def _even_share(total: int, most: int, unit: int) -> int:
    """The multiple of `unit` that cuts `total` into the fewest, most equal parts of about `most` at most."""
    parts = max(1, -(-total // max(most, unit)))
    return _round_up(max(1, -(-total // parts)), unit)


def gemv_tile(rows: int) -> RegisterTile:
    return RegisterTile(rows, 2)


def threads_for(nanoseconds: float, most: int) -> int:
    return max(1, min(most, int(nanoseconds / _THREAD_NANOSECONDS)))


def thread_counts(op: Op, nanoseconds: float, most: int) -> list[int]:
    if allowed := op.allowed("c", "threads"):
        return list(dict.fromkeys(min(count, most) for count in allowed))
    best = threads_for(nanoseconds, most)
    is_close = nanoseconds < 20 * most * _THREAD_NANOSECONDS
    return list(dict.fromkeys([best, *((max(1, best // 2), min(most, 2 * best)) if is_close else ())]))


def map_candidates(op: Op, shape: MatrixShape, isa: Isa, processor: Processor) -> list[Choice]:
    """For a dequantize or an elementwise op."""
    nanoseconds = 2 * shape.m * shape.n * shape.k / isa.lanes
    return [Choice.of(op.yaml_kind, threads=count) for count in thread_counts(op, nanoseconds, processor.threads)]


def items_a_task(elements_an_item: int) -> int:
    return max(1, _TASK_ELEMENTS // max(elements_an_item, 1))


def matmul_candidates(op: Op, method: Method, shape: MatrixShape, processor: Processor) -> list[Choice]:
    m, n, k = shape
    isa = method.isa
    rate = isa.products / (4 if isinstance(method, Floats) else 1)
    counts = thread_counts(op, n * (k + 32) * (m / rate + 1 / _BYTES_A_NANOSECOND), processor.threads)
    # No RHS block would be read twice, so weights are decoded in registers and never stored.
    if m <= isa.block_tile.rows and not isinstance(method, Integers):
        return [Choice.of("gemv", threads=count) for count in counts]

    def padding_cost(tile: RegisterTile) -> float:
        # A narrower tile loads more for each product.
        return _round_up(n, tile.panels * isa.lanes) * (1 + 0.25 / tile.panels**2)

    choices = []
    for tile, threads in itertools.product(sorted(method.tiles, key=padding_cost)[:2], counts):
        rows = op.allowed("c", "block_m") or _block_rows(method, tile, shape, threads, processor)
        depths = _depths(op, method, tile, shape, processor)
        for block_m, block_k in itertools.product(rows, depths):
            sizes = {"tile_m": tile.rows, "tile_n": tile.panels * isa.lanes, "block_m": block_m, "block_k": block_k}
            choices.append(Choice.of("gemm", **sizes, threads=threads))
    return list(dict.fromkeys(choices))


def _block_rows(
    method: Method, tile: RegisterTile, shape: MatrixShape, threads: int, processor: Processor
) -> list[int]:
    """As many as the second-level cache holds, but enough to repay fetching weights, and some for every thread."""
    fitting = processor.level2_bytes // 2 // max(method.x_bytes(shape.k), 1)
    best = min(max(fitting, 256), 512)
    rhs_blocks = -(-shape.n // (tile.panels * method.isa.lanes))
    if threads > 1 and rhs_blocks < _TASKS_A_THREAD * threads:
        best = min(best, _round_up(-(-shape.m * rhs_blocks // (_TASKS_A_THREAD * threads)), tile.rows))
    # The ends of a bucket of M must name the same candidates, or a tuning record would serve one M alone.
    best = 1 << max(best - 1, 1).bit_length()
    return [rows for rows in (best, best // 2, 2 * best) if rows == best or tile.rows <= rows < 2 * shape.m]


def _depths(op: Op, method: Method, tile: RegisterTile, shape: MatrixShape, processor: Processor) -> list[int]:
    """So that an RHS block stays in the first-level cache, beside the activations that pass through it."""
    super_block, whole = method.super_block, max(method.padded(shape.k), method.super_block)
    if isinstance(method, Floats):
        return [_FLOAT_DEPTH // super_block * super_block]
    if allowed := op.allowed("c", "block_k"):
        return list(allowed)
    fitting = processor.level1_bytes * 5 // 8 // (tile.panels * method.rhs_block_bytes(super_block)) * super_block
    best = 1 << max(fitting, super_block).bit_length() - 1
    if isinstance(method, Blocks):
        # With few rows the time goes on fetching weights, which shorter steps spread more evenly.
        depths = (best // 2, best, 2 * best) if shape.m <= _FEW_ROWS else (best, 2 * best, best // 2)
        return [min(max(depth, super_block), whole) for depth in depths]
    return [whole] if shape.m <= tile.rows else [whole, min(best, whole)]


def blocking(method: Method, shape: MatrixShape, choice: Choice) -> Blocking:
    padded, vector = method.padded(shape.k), method.isa.vector_bytes
    if choice.kernel == "gemv":
        tile = gemv_tile(shape.m)
        return Blocking(tile, True, shape.m, shape.m, padded, 0, tile.rows * tile.panels * vector)
    tile = RegisterTile(choice["tile_m"], choice["tile_n"] // method.isa.lanes)
    most = max(_MC_BLOCK_BYTES // max(method.x_bytes(shape.k), 1), choice["block_m"])
    mc = _even_share(shape.m, most, tile.rows)
    block_rows = _even_share(min(mc, shape.m), choice["block_m"], tile.rows)
    depth = _even_share(padded, choice["block_k"], method.super_block)
    rhs_block = 0 if isinstance(method, Integers) else tile.panels * method.rhs_block_bytes(depth)
    kept_rows = block_rows if depth < padded else tile.rows
    return Blocking(tile, False, mc, block_rows, depth, rhs_block, kept_rows * tile.panels * vector)
