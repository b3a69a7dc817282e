"""Estimates the time of a choice, from the slowest of its resources: memory, tensor cores, issue slots or latency."""

import math

from kgen.packing.slabs import DEPTH, ROWS
from kgen.schedule.choice import Choice
from kgen.schedule.cuda.launches import ceil_div
from kgen.schedule.cuda.problem import Problem
from kgen.schedule.cuda.tiles import K_BYTES, SlabTiles, WgmmaTiles

_LAUNCH_US = 1.5  # to fill and drain the machine
_LATENCY_US = 0.6  # of device memory
_CLUSTER_US = 0.5  # for blocks to trade their sums
_L2_BYTES_A_CYCLE = 36  # into one multiprocessor, when all are reading
_SCHEDULERS = 4
_REGISTERS = 65536
_LIBRARY_SHARE = 0.8  # of the peak rate, which cuBLASLt reaches on large problems
_WGMMA_SHARE = 0.85
_EPILOGUE_CYCLES = 0.1  # for an element of a tile


def microseconds(problem: Problem, choice: Choice) -> float:
    if choice.kernel.endswith("slabs"):
        return _slabs(problem, choice)
    time = _library(problem, choice) if choice.kernel == "cublaslt" else _dense(problem, choice)
    _, n, k = problem.shape
    return time + (_pass_over(problem, problem.layout.packed_bytes(n, k) + 2 * n * k) if problem.op.format else 0)


def _slowest(*times: float) -> float:
    """Resources that are all nearly full get in each other's way, so this is a little more than the maximum."""
    return sum(time**3 for time in times) ** (1 / 3)


def _pass_over(problem: Problem, size: int) -> float:
    return _LAUNCH_US + size / problem.machine.bytes_per_us


def _finishing(problem: Problem, parts: int) -> float:
    """Sums are written, and a second kernel reads them."""
    m, n, _ = problem.shape
    return _pass_over(problem, m * n * (6 * parts + problem.op.output.dtype.size))


def _operand_time(problem: Problem) -> float:
    m, n, _ = problem.shape
    return ((m + n) * problem.row_bytes + m * n * problem.op.output.dtype.size) / problem.machine.bytes_per_us


def _library(problem: Problem, choice: Choice) -> float:
    (m, n, _), machine = problem.shape, problem.machine
    cycles = max(m, 64) * n * problem.row_bytes / 2 / (machine.peak_rate * _LIBRARY_SHARE * machine.multiprocessors)
    time = 2 * _LAUNCH_US + _slowest(cycles / machine.cycles_per_us, 1.1 * _operand_time(problem))
    if not problem.library_finishes:
        time += _finishing(problem, 1)
    return time * (1 + choice["algorithm"] / 10)


def _dense(problem: Problem, choice: Choice) -> float:
    (m, n, _), machine, tiles = problem.shape, problem.machine, problem.dense_tiles(choice)
    split = choice["split"]
    steps = ceil_div(ceil_div(problem.row_bytes, K_BYTES), split)
    blocks = ceil_div(m, tiles.tile_m) * ceil_div(n, tiles.tile_n) * split
    each = ceil_div(blocks, machine.multiprocessors)
    loaded = min(m, tiles.tile_m) * K_BYTES
    if isinstance(tiles, WgmmaTiles):
        # Shared memory feeds 64 rows of x and the tile of w to every instruction, which holds narrow tiles back.
        rate = machine.peak_rate * _WGMMA_SHARE * min(1, 2 * tiles.tile_n / (tiles.tile_n + 96))
        multiplying = max(tiles.tile_m, 64) * tiles.tile_n * K_BYTES / 2 / rate
        loaded += tiles.tile_n * K_BYTES // tiles.cluster
        resident = 1
    else:
        area = tiles.warp_m * tiles.warp_n
        rate = machine.mma_rate * area / (area + 8 * (tiles.warp_m + tiles.warp_n))
        rate /= 2 if tiles.x_type.is_fp8 and machine.capability in (90, 100) else 1  # emulated in f16
        multiplying = tiles.tile_m * tiles.tile_n * K_BYTES / 2 / rate
        loaded += tiles.tile_n * K_BYTES
        resident = max(1, machine.shared_bytes // tiles.shared_bytes)
    epilogue = min(m, tiles.tile_m) * tiles.tile_n * _EPILOGUE_CYCLES
    busy = each * (steps * _slowest(multiplying, loaded / _L2_BYTES_A_CYCLE) + epilogue) / machine.cycles_per_us
    waiting = ceil_div(each, resident) * (steps / (tiles.stages - 1) + 1) * _LATENCY_US
    time = _LAUNCH_US + _slowest(busy, waiting, _operand_time(problem))
    return time + (_finishing(problem, split) if split > 1 else 0)


def _slab_instructions(tiles: SlabTiles, rows: int) -> tuple[float, float]:
    """For one slab: all that a warp issues, and the mma among those."""
    layout, operand, steps, octets = tiles.layout, tiles.operand, DEPTH // 16, tiles.tile_m // 8
    decoding = {16: 4 + 7 * len(layout.planes), 4: 18, 8: 36}[layout.cell] * steps
    terms = 1 + bool(layout.offsets)
    mmas = steps * octets * operand.planes * (1 + bool(layout.offsets) / tiles.warp_tiles)
    scaling = layout.pieces * (terms * 3 + 4 * octets * (terms + operand.scaled))
    feeding = (60 + operand.planes * (steps / 2 * octets + 8 * rows / tiles.warps_n)) / tiles.warp_tiles
    return 40 + decoding + mmas + scaling + feeding, mmas


def _slabs(problem: Problem, choice: Choice) -> float:
    (m, n, k), machine, tiles = problem.shape, problem.machine, problem.slab_tiles(choice)
    split, rows = choice["split"], min(m, tiles.tile_m)
    tiles_m = ceil_div(m, tiles.tile_m)
    each = ceil_div(tiles_m * ceil_div(n, tiles.tile_n) * split, machine.multiprocessors)
    slabs = ceil_div(tiles.layout.slabs(k), split)
    rounds = ceil_div(slabs, tiles.warps_k)
    shared_bytes = tiles.shared_bytes(split if machine.has_clusters else 1)
    resident = max(1, min(each, machine.shared_bytes // shared_bytes, _REGISTERS // (tiles.threads * tiles.registers)))

    instructions, mmas = _slab_instructions(tiles, rows)
    cycles = max(1.3 * instructions / _SCHEDULERS, mmas * ROWS * 8 * 16 / machine.mma_rate)
    warps = resident * tiles.threads / 32
    issuing = each * tiles.row_tiles * (slabs * cycles + 60 * tiles.warps_k) * (1 + 4 / warps) / machine.cycles_per_us
    loaded = each * slabs * (tiles.row_tiles * tiles.layout.size + rows * DEPTH * 2 * tiles.operand.planes)
    loading = loaded / _L2_BYTES_A_CYCLE / machine.cycles_per_us
    waiting = math.ceil(each / resident) * (rounds + 1) * _LATENCY_US
    time = _LAUNCH_US + _slowest(issuing, loading, waiting, tiles.layout.packed_bytes(n, k) / machine.bytes_per_us)
    if split > 1:
        time += _CLUSTER_US if machine.has_clusters else _finishing(problem, split)
    return time
