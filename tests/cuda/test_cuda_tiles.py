"""Every skeleton and tile, on shapes that are ragged for it."""

import numpy as np
import pytest
from gpu_bench import ARCHS, Case, on

from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.format_tiles import MMA_WEIGHTS_SHAPES
from kgen.emitters.cuda.schedule.steps import steps_for
from kgen.emitters.cuda.schedule.tiles import MMA_SHAPES, WGMMA_SHAPES
from kgen.ir.problem import Choice
from kgen.toolchain import nvrtc

DENSE = [on("sm_80", "mma", *shape) for shape in MMA_SHAPES] + [on("sm_90a", "wgmma", *s) for s in WGMMA_SHAPES]


def ends(choices):
    """For each kernel among the choices, its least and its greatest split."""
    by_kernel = {}
    for choice in choices:
        by_kernel.setdefault(tuple(s for s in choice.settings if s[0] != "split"), []).append(choice)
    assert by_kernel
    return list(dict.fromkeys(choice for splits in by_kernel.values() for choice in (splits[0], splits[-1])))


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "tile_m", "tile_n"), DENSE)
def test_int8_tiles_give_the_bits_of_the_c_kernels(model, kernel, tile_m, tile_n):
    model(sm_count=6)
    case = Case("linear_w8a8", (2 * tile_m + 3, tile_n + 9, 1100 + 7), extreme=tile_n == 64)
    expected = case.on_the_cpu()
    for choice in ends(case.choices(kernel, tile_m=tile_m, tile_n=tile_n)):
        for order, delivery in (("forward", "late"), ("reverse", "immediate")):
            model(order=order, delivery=delivery)
            np.testing.assert_array_equal(case.check(choice), expected)


@pytest.mark.parametrize(
    ("kernel", "tile_m", "tile_n"),
    [on("sm_89", "mma", *shape) for shape in MMA_SHAPES[::2]]
    + [on("sm_90a", "wgmma", *shape) for shape in WGMMA_SHAPES if shape != (128, 256)],
)
def test_fp8_tiles(kernel, tile_m, tile_n):
    case = Case("linear_fp8_rowwise", (tile_m + 5, tile_n + 3, 700))
    case.check(ends(case.choices(kernel, tile_m=tile_m, tile_n=tile_n))[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile_m", "tile_n", "warp_tiles", "warps_k"),
    [on(("sm_90a", "sm_80")[index % 2], *shape) for index, shape in enumerate(MMA_WEIGHTS_SHAPES)],
)
def test_mma_weights_tiles(model, tile_m, tile_n, warp_tiles, warps_k):
    model(sm_count=16)
    case = Case("linear_q4_1", (tile_m + 3, tile_n + 21, 256 * (3 * warps_k + 1) + 32), "f16")
    for choice in ends(
        case.choices("mma_weights", tile_m=tile_m, tile_n=tile_n, warp_tiles=warp_tiles, warps_k=warps_k)
    ):
        first = case.check(choice, tolerance=0)
        model(order="reverse", delivery="immediate")
        np.testing.assert_array_equal(case.check(choice, tolerance=0), first)
        model(order="forward", delivery="late")


@pytest.mark.arch("sm_90a")
def test_a_kernel_that_needs_more_registers_can_still_be_launched():
    case = Case("linear_q4_k", (20, 140, 2048), "f32")
    problem = case.layer.backend.call(case.layer.layers[0], case.signature.problems[0][1])
    crowded = Choice.of("mma_weights", tile_m=8, tile_n=64, warp_tiles=1, warps_k=4, stages=2, split=1)
    assert problem.mma_weights_tiles(crowded).most_registers == 128
    case.check(crowded)
    source = kernel_source(steps_for(problem, crowded).kernels[-1])
    assert b".maxnreg 128" in nvrtc._compile(source, "-DMOST_REGISTERS=255")[".ptx"]


@pytest.mark.parametrize("name", [on(arch, name) for arch in ARCHS for name in ("linear_w8a8_dynamic", "linear_q4_k")])
def test_each_kind_of_kernel_on_each_architecture(name):
    case = Case(name, (70, 85, 512), "bf16" if "q4" in name else None)
    results = case.check_each_kernel()
    assert len(results) >= 2


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 300, 16), (3, 5, 0), (17, 16, 129), (200, 7, 48)])
def test_small_and_narrow_int8_shapes(shape):
    case = Case("linear_w8a8", shape)
    for y in case.check_each_kernel():
        np.testing.assert_array_equal(y, case.on_the_cpu())
