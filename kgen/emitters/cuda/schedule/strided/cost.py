"""Estimates the cycles that a tiled GEMM takes, to rank its candidates."""

from kgen.emitters.cuda.schedule.launches import ceil_div
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.tiles import MMA_STAGES, ScalarTiles
from kgen.emitters.cuda.schedule.tiles import K_BYTES
from kgen.ir.problem import Choice

_LOAD_LATENCY = 800
_LAUNCH = 3000
_FINISH = 0.3  # for each output
_BYTES_PER_CYCLE = 40  # from the L2 cache to one multiprocessor
_SCALAR_RATE = 96  # multiply-adds
_OVERLAP = 0.5  # the share of an epilogue that another block's main loop hides


def cycles(call: StridedCall, choice: Choice) -> float:
    tile_m, tile_n, split, machine = choice["tile_m"], choice["tile_n"], choice["split"], call.machine
    area, sides, settings = tile_m * tile_n, tile_m + tile_n, dict(choice.settings)
    if choice.kernel == "scalar":
        stage = (area + 16 * sides) * ScalarTiles.depth / _SCALAR_RATE
    else:
        rate = machine.peak_rate if choice.kernel == "wgmma" else machine.mma_rate
        stage = max(area * K_BYTES / 2 / rate, sides * K_BYTES / _BYTES_PER_CYCLE)
    waves = ceil_div(call.tiles(tile_m, tile_n) * split, machine.multiprocessors)
    in_flight = settings.get("stages", MMA_STAGES) - 1
    summing = ceil_div(call.stages(choice.kernel), split) * max(waves * stage, _LOAD_LATENCY / in_flight)
    finishing = area * _FINISH * (waves - (waves - 1) * _OVERLAP * (settings.get("blocks", 1) > 1))
    joining = _LAUNCH + split * area * 4 / _BYTES_PER_CYCLE if split > 1 else 0
    return summing + finishing + joining
