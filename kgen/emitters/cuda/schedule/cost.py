"""Estimates the time of a choice, from the slowest of its resources: memory, tensor cores, issue slots or latency.

The constants are a least-squares fit to the times of all candidates at Llama's layer shapes on an H100, but for those
of `wgmma_weights`, which are estimates. `scaled_mma` borrows those of `mma_weights`.
tools/fit_gpu_costs.py fits those of the kernels for weight formats.
"""

from kgen.emitters.cuda.packing.weight_tiles import DEPTH, ROWS
from kgen.emitters.cuda.schedule.format_tiles import FormatTiles, MmaWeightsTiles, WgmmaWeightsTiles
from kgen.emitters.cuda.schedule.launches import ceil_div
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.stream_k import stream_k
from kgen.emitters.cuda.schedule.tiles import K_BYTES, WgmmaTiles
from kgen.ir.problem import Choice

SCHEDULERS = 4
REGISTERS = 65536
_LARGE_CLUSTER_SHARE = 0.9  # of the multiprocessors, which clusters of more than two blocks can be placed on

LAUNCH_US = 1.7  # to fill and drain the machine
_SUM_BYTES = 6.76  # the cost of leaving a sum for a later kernel, in bytes of device memory
_DECODE_SLOWDOWN = 0.817  # of decoding all weights, against the speed of memory

_LIBRARY_US = 3.04
_LIBRARY_SHARE = 0.794  # of the peak rate
_LIBRARY_SLOWDOWN = 1.1  # against the speed of memory
_LIBRARY_EXTRA_ROWS = 18.7  # what its partly filled waves come to
_VECTOR_SCALE_SLOWDOWN = 1.14

DENSE_LATENCY_US = 0.873
DENSE_BYTES_A_CYCLE = 57.4  # from the second-level cache into one multiprocessor, when all are reading
_WGMMA_SHARE = 1.05
_FP8_WGMMA_SHARE = 0.904  # which waits for each stage's sums
_WGMMA_EXTRA_COLUMNS = 15.2  # shared memory feeds 64 rows of x to every instruction, which holds narrow tiles back
_MMA_SHARE = 0.656
_EPILOGUE_CYCLES = 0.149  # for an element of a tile

_WEIGHT_TILE_US = 0.53
_WEIGHT_TILE_LATENCY_US = 0.71
_WEIGHT_TILE_BYTES_A_CYCLE = 23.2
_ISSUE_CYCLES = 1.2  # for an instruction
_IDLE_WARPS = 1.41  # with this many, a multiprocessor issues at half its rate
_MMA_CYCLES = 3.49  # that an mma holds its scheduler for, besides
_BLOCK_US = 0.86  # to start a block, and to gather its sums
_GATHER_CYCLES = 0.24  # for each sum
_CLUSTER_US = 0.97

# Outside these rows the other kernels were timed near the card's limits, so an estimate must win clearly.
_STREAM_ROWS = range(9, 513)
_STREAM_MARGIN = 1.15
_STREAM_US = 0.6  # that the next kernel's weights do not hide
_STREAM_START_US = 2.0  # from the end of one kernel to the first sums of the next
_STREAM_COLD_US = 1.5  # more, for a block that cannot start until the one before it ends
_STREAM_BYTES_A_CYCLE = 45.0
_STREAM_ISSUE_CYCLES = 1.2
_STREAM_IDLE_WARPS = 2.5
_STREAM_SHARE = 0.9
_STREAM_EPILOGUE_CYCLES = 0.1  # for an element of a tile
_STREAM_FIXUP_US = 1.5  # to hand partial sums to another block
_STREAM_FIXUP_CYCLES = 0.1  # for each of them


def microseconds(problem: DenseCall, choice: Choice) -> float:
    if choice.kernel == "wgmma_weights":
        rows = problem.shape.m // problem.usual_matrices
        return _wgmma_weights(problem, choice) * (1 if rows in _STREAM_ROWS else _STREAM_MARGIN)
    if choice.kernel in ("mma_weights", "scaled_mma"):
        return _mma_weights(problem, choice)
    time = _library(problem, choice) if choice.kernel == "cublaslt" else _dense(problem, choice)
    if problem.has_weight_tiles:
        _, n, k = problem.shape
        time += _pass_over(problem, _DECODE_SLOWDOWN * (problem.layout.packed_bytes(n, k) + 2 * n * k))
    return time


def slowest(*times: float) -> float:
    """Resources that are all nearly full get in each other's way, so this is a little more than the maximum."""
    return sum(time**4 for time in times) ** (1 / 4)


def _pass_over(problem: DenseCall, size: float) -> float:
    return LAUNCH_US + size / problem.machine.bytes_per_us


def _finishing(problem: DenseCall, k_slices: int) -> float:
    m, n, _ = problem.shape
    return _pass_over(problem, m * n * _SUM_BYTES * k_slices)


def _operand_time(problem: DenseCall) -> float:
    m, n, _ = problem.shape
    rows = m * problem.planes[0] + n * problem.planes[1] * problem.usual_matrices
    return (rows * problem.row_bytes + m * n * problem.op.output.dtype.size) / problem.machine.bytes_per_us


def _weight_tiles_time(problem: DenseCall) -> float:
    _, n, k = problem.shape
    return problem.layout.packed_bytes(n, k) * problem.usual_matrices / problem.machine.bytes_per_us


def _library(problem: DenseCall, choice: Choice) -> float:
    (m, n, _), machine, gemm = problem.shape, problem.machine, problem.gemm
    rate = machine.peak_rate * _LIBRARY_SHARE * machine.multiprocessors * machine.cycles_per_us
    multiplying = (max(m, 64) + _LIBRARY_EXTRA_ROWS) * n * problem.row_bytes / 2 / rate
    time = _LIBRARY_US + slowest(multiplying, _LIBRARY_SLOWDOWN * _operand_time(problem))
    if gemm and gemm.vector_scales:
        time *= _VECTOR_SCALE_SLOWDOWN
    if not problem.library_finishes:
        time += _finishing(problem, 1)
    return time * (1 + choice["algorithm"] / 10)


def _dense(problem: DenseCall, choice: Choice) -> float:
    n, machine, tiles = problem.shape.n, problem.machine, problem.dense_tiles(choice)
    split, rows = choice["split"], problem.usual_rows(tiles.tile_m)
    steps, tiles_m = ceil_div(problem.k_tiles(tiles), split), problem.usual_tiles(tiles.tile_m)
    if isinstance(tiles, WgmmaTiles):
        tiles_m += -tiles_m % tiles.cluster
        rate = machine.peak_rate * (_FP8_WGMMA_SHARE if tiles.promotes else _WGMMA_SHARE)
        multiplying = max(tiles.tile_m, 64) * (tiles.tile_n + _WGMMA_EXTRA_COLUMNS) * K_BYTES / 2 / rate
    else:
        area = tiles.warp_m * tiles.warp_n
        rate = machine.mma_rate * _MMA_SHARE * area / (area + 8 * (tiles.warp_m + tiles.warp_n))
        is_widened = tiles.x_type.is_fp8 and (machine.capability in (90, 100) or not machine.has_fp8)  # to f16
        rate /= 2 if is_widened or tiles.splits_w else 1
        multiplying = tiles.tile_m * tiles.tile_n * K_BYTES / 2 / rate
    each = ceil_div(tiles_m * ceil_div(n, tiles.tile_n) * split, machine.multiprocessors)
    resident = max(1, machine.shared_bytes // tiles.shared_bytes)
    loading = (rows + tiles.tile_n) * K_BYTES / DENSE_BYTES_A_CYCLE
    epilogue = rows * tiles.tile_n * _EPILOGUE_CYCLES
    busy = each * (steps * slowest(multiplying, loading) + epilogue) / machine.cycles_per_us
    waiting = ceil_div(each, resident) * (steps / (tiles.stages - 1) + 1) * DENSE_LATENCY_US
    time = LAUNCH_US + slowest(busy, waiting, _operand_time(problem))
    time *= 1.01 if isinstance(tiles, WgmmaTiles) and tiles.cluster > 1 else 1  # it wins as often as it loses
    return time + (_finishing(problem, split) if split > 1 else 0)


def _decoding(tiles: FormatTiles) -> float:
    """The instructions that load one weight tile and make its levels."""
    layout = tiles.layout
    if tiles.operand.block_scales:
        return 40 + (3 if layout.sub_block == 32 else 5) * DEPTH / 16
    return 40 + {16: 4 + 7 * len(layout.planes), 4: 18, 8: 36}[layout.cell] * DEPTH / 16


def _wave(problem: DenseCall, tiles: MmaWeightsTiles, blocks: int, weight_tiles: int) -> float:
    """The time of `blocks` side by side on one multiprocessor, each with `weight_tiles` of K."""
    layout, operand, machine = tiles.layout, tiles.operand, problem.machine
    rows, octets = problem.usual_rows(tiles.tile_m), tiles.tile_m // 8
    steps = DEPTH // (64 if operand.block_scales else 16)  # every mma takes about as long
    terms = 1 + bool(layout.offsets)
    mmas = steps * octets * operand.planes * (1 + bool(layout.offsets) / tiles.warp_tiles)
    scaling: float = layout.sub_blocks * (terms * 3 + 4 * octets * (terms + operand.scaled))
    if operand.block_scales:
        scaling = 2 * octets / tiles.warp_tiles
    feeding = (60 + operand.planes * (steps / 2 * octets + steps / 2 * rows / tiles.warps_n)) / tiles.warp_tiles
    issuing = (_ISSUE_CYCLES * (_decoding(tiles) + scaling + feeding) + _MMA_CYCLES * mmas) / SCHEDULERS
    issuing *= 1 + _IDLE_WARPS / (blocks * tiles.threads / 32)
    cycles = max(issuing, mmas * ROWS * 8 * 16 / machine.mma_rate)
    x_bytes = operand.row_bytes(DEPTH) * operand.planes
    loading = (layout.size + rows * x_bytes / tiles.row_tiles) / _WEIGHT_TILE_BYTES_A_CYCLE
    rounds = ceil_div(weight_tiles, tiles.warps_k)
    count = blocks * tiles.row_tiles * (weight_tiles + rounds * tiles.warps_k) / 2
    busy = count * slowest(cycles, loading) / machine.cycles_per_us
    gathering = blocks * rows * tiles.tile_n * tiles.warps_k * _GATHER_CYCLES / machine.cycles_per_us
    return _BLOCK_US + gathering + slowest(busy, rounds * _WEIGHT_TILE_LATENCY_US)


def _mma_weights(problem: DenseCall, choice: Choice) -> float:
    (_, n, k), machine, tiles = problem.shape, problem.machine, problem.mma_weights_tiles(choice)
    split = choice["split"]
    cluster = split if machine.has_clusters else 1
    usable = int(machine.multiprocessors * (_LARGE_CLUSTER_SHARE if cluster > 2 else 1)) or 1
    each = ceil_div(problem.usual_tiles(tiles.tile_m) * ceil_div(n, tiles.tile_n) * split, usable)
    by_registers = REGISTERS // (tiles.threads * tiles.registers)
    resident = max(1, min(machine.shared_bytes // tiles.shared_bytes(cluster), by_registers))

    weight_tiles, (full, rest) = ceil_div(tiles.layout.weight_tiles(k), split), divmod(each, resident)
    waves = full * _wave(problem, tiles, resident, weight_tiles) + (
        _wave(problem, tiles, rest, weight_tiles) if rest else 0
    )
    time = _WEIGHT_TILE_US + slowest(waves, _weight_tiles_time(problem))
    if split > 1:
        time += _CLUSTER_US if machine.has_clusters else _finishing(problem, split)
    return time


def _wgmma_weights_cycles(problem: DenseCall, tiles: WgmmaWeightsTiles) -> float:
    """That a block takes for one weight tile along K."""
    layout, size, offsets = tiles.layout, tiles.operand.dtype.size, bool(tiles.layout.offsets)
    if tiles.operand.scaled:
        instructions = 0.6 * _decoding(tiles) + layout.sub_blocks * (20 + tiles.sums * (3.1 + 1.1 * offsets))
    else:
        instructions = _decoding(tiles) + 7 * DEPTH / 16 + layout.sub_blocks * (2 + 12 * offsets)
    issuing = _STREAM_ISSUE_CYCLES * instructions / SCHEDULERS * (1 + _STREAM_IDLE_WARPS / tiles.warps)
    multiplying = ROWS * DEPTH * tiles.tile_m * size / 2 / (problem.machine.peak_rate * _STREAM_SHARE)
    x_bytes = min(problem.sorted_rows(tiles.tile_m), tiles.tile_m) * DEPTH * size / tiles.cluster
    return tiles.row_tiles * slowest(
        issuing, multiplying, (layout.size + x_bytes / tiles.row_tiles) / _STREAM_BYTES_A_CYCLE
    )


def _wgmma_weights(problem: DenseCall, choice: Choice) -> float:
    machine, tiles = problem.machine, problem.wgmma_weights_tiles(choice)
    work = stream_k(problem, tiles, choice["split"])
    weight_tiles = work.waves * work.weight_tiles + (
        ceil_div(work.shared_tiles * work.weight_tiles, work.sharers) if work.sharers else 0
    )
    rows = problem.usual_rows(tiles.tile_m)
    epilogues = (work.waves + bool(work.sharers)) * rows * tiles.tile_n * _STREAM_EPILOGUE_CYCLES
    busy = _STREAM_START_US + (weight_tiles * _wgmma_weights_cycles(problem, tiles) + epilogues) / machine.cycles_per_us
    if work.splits_tiles:
        k_slices = ceil_div(work.sharers, work.shared_tiles) + bool(work.sharers % work.shared_tiles)
        busy += _STREAM_FIXUP_US + k_slices * tiles.tile_m * tiles.tile_n * _STREAM_FIXUP_CYCLES / machine.cycles_per_us
    time = _STREAM_US + slowest(busy, _weight_tiles_time(problem))
    return time + (_STREAM_COLD_US if tiles.resident == 1 else 0)
