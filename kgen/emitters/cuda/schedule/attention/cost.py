"""Estimates attention's time from the slowest of its resources. Its own constants are counted, and none is measured."""

from kgen.emitters.cuda.schedule import cost
from kgen.emitters.cuda.schedule.attention.operands import SUB_BLOCK
from kgen.emitters.cuda.schedule.attention.steps import AttentionCall
from kgen.emitters.cuda.schedule.attention.tiles import AttentionTiles
from kgen.emitters.cuda.schedule.launches import ceil_div
from kgen.emitters.cuda.schedule.tiles import RESERVED_BYTES, WARP
from kgen.ir.attention import is_paged

_SOFTMAX_INSTRUCTIONS = 8  # for a score
_PLANE_INSTRUCTIONS = 2  # to round a value to one more plane
_DECODE_INSTRUCTIONS = 3  # for a value in a format
_SCALING_INSTRUCTIONS = 4  # for an integer sum
_SHARED_BYTES_A_CYCLE = 128
_EDGE_STEPS = 2  # what reading q and writing the results come to


def _usual_queries(call: AttentionCall) -> int:
    """Of a sequence. Paged ones are taken to be equally long."""
    shape = call.problem.shape
    return ceil_div(shape.queries, max(shape.batch, 1)) if is_paged(call.problem.op) else shape.queries


def usual_keys(call: AttentionCall) -> int:
    """That a query sees. Every entry of a page table is taken to be in use."""
    problem = call.problem
    keys = ceil_div(problem.k, max(problem.shape.batch, 1)) if is_paged(problem.op) else problem.k
    keys -= min(_usual_queries(call), keys) // 2 * problem.causal
    return min(keys, problem.window or keys)


def usual_row_tiles(call: AttentionCall, tiles: AttentionTiles) -> int:
    return max(call.problem.shape.batch, 1) * ceil_div(_usual_queries(call) * call.group, tiles.tile_m)


def _key_bytes(call: AttentionCall, tiles: AttentionTiles) -> int:
    """Of K and V, for one KV head."""
    total = 0
    for product, size in zip(tiles.sides.values(), call.problem.shape[5:7], strict=True):
        fmt = product.format
        total += sum(part.row_bytes(size // fmt.weights) for part in fmt.parts) if fmt else size * product.dtype.size
    return total


def _step_cycles(call: AttentionCall, tiles: AttentionTiles) -> float:
    """That a multiprocessor spends on one tile of keys."""
    machine, scores = call.machine, tiles.tile_m * tiles.tile_n
    instructions = scores * (_SOFTMAX_INSTRUCTIONS + _PLANE_INSTRUCTIONS * (tiles.values.left_planes - 1))
    multiplying = shared_bytes = 0.0
    for product in tiles.sides.values():
        by_warpgroup = tiles.kernel == "wgmma" and not product.dtype.is_integer
        rate = machine.peak_rate if by_warpgroup else machine.mma_rate
        multiplying += scores * tiles.width * len(product.pairs) * product.dtype.size / 2 / rate
        planes = product.cache_planes * tiles.plane_bytes(product, tiles.tile_n)
        shared_bytes += planes * (1 + tiles.warps_m / (4 if by_warpgroup else 1))
        each = _DECODE_INSTRUCTIONS * bool(product.format) + _PLANE_INSTRUCTIONS * product.cache_planes
        instructions += tiles.tile_n * tiles.width * each * (not product.is_direct)
        instructions += scores * tiles.width // SUB_BLOCK * _SCALING_INSTRUCTIONS * product.dtype.is_integer
    loading = tiles.tile_n * _key_bytes(call, tiles) / cost.DENSE_BYTES_A_CYCLE
    issuing = instructions / (cost.SCHEDULERS * min(WARP, tiles.threads / cost.SCHEDULERS))
    return cost.slowest(multiplying + issuing / 2, issuing, shared_bytes / _SHARED_BYTES_A_CYCLE, loading)


def microseconds(call: AttentionCall, tiles: AttentionTiles, split: int) -> float:
    machine, shape, keys = call.machine, call.problem.shape, usual_keys(call)
    each = ceil_div(usual_row_tiles(call, tiles) * shape.kv_heads * split, machine.multiprocessors)
    steps = ceil_div(ceil_div(keys, tiles.tile_n), split) + _EDGE_STEPS
    by_memory = (machine.shared_bytes + RESERVED_BYTES) // (tiles.shared_bytes + RESERVED_BYTES)
    resident = max(min(by_memory, cost.REGISTERS // (tiles.threads * tiles.registers)), 1)
    busy = each * steps * _step_cycles(call, tiles) / machine.cycles_per_us
    waiting = ceil_div(each, resident) * steps * cost.DENSE_LATENCY_US
    reading = shape.batch * shape.kv_heads * keys * _key_bytes(call, tiles) / machine.bytes_per_us
    records = 2 * call.problem.m * shape.heads * split * tiles.results.record_floats * 4
    merging = cost.LAUNCH_US + records / machine.bytes_per_us
    return cost.LAUNCH_US + cost.slowest(busy, waiting, reading) + merging * (split > 1)
