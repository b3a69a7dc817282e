"""The wgmma kernel for weights in a format: its tiles, its int8 form, and how its blocks divide the work."""

import itertools

import numpy as np
import pytest
from gpu_bench import Case, machine_code
from random_formats import draw_format

from kgen.emitters.cuda.packing.forms import weight_layout
from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.format_tiles import WGMMA_WEIGHTS_SHAPES
from kgen.emitters.cuda.schedule.steps import steps_for
from kgen.formats.definition import dequantize
from kgen.ops.library import load_op, op_for_format
from kgen.runtime import dispatch
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.spec.format import read_format
from kgen.toolchain import nvrtc
from kgen.toolchain.binaries import binary

pytestmark = pytest.mark.arch("sm_90a")

SCHEDULES = (("forward", "late"), ("reverse", "immediate"))
SETTINGS = ("tile_m", "tile_n", "warp_tiles", "cluster")


def choices(case, shape):
    """With whole tiles, and with the most blocks to a tile."""
    found = case.choices("wgmma_weights", **dict(zip(SETTINGS, shape, strict=False)))
    return dict.fromkeys((found[0], found[-1]))


def assert_compiles_cleanly(case, choice, instruction):
    cubin = binary(kernel_source(steps_for(case.problem, choice).kernels[-1]))
    log = cubin.with_suffix(".log").read_text()
    if nvrtc.compiler_version().startswith("NVRTC 13"):
        assert " 0 bytes spill stores" in log and "Performance Loss" not in log, log
    assert choice["tile_m"] != 16 or instruction in machine_code(cubin)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "shape"), list(enumerate(WGMMA_WEIGHTS_SHAPES)))
def test_tiles_lose_little_more_than_the_outputs_rounding(model, index, shape):
    model(sm_count=14)
    name, dtype = (("q4_1", "bf16"), ("int4_g128", "f16"), ("q4_k", "bf16"), ("nf4", "f16"))[index % 4]
    case = Case(f"linear_{name}", (shape[0] + 3, shape[1] + 21, 256 * 4 + 128 * (name != "q4_k")), dtype)
    exact = case.arrays["x"].astype(np.float64) @ dequantize(case.op.format, case.arrays["w"]).T
    rounding = np.linalg.norm(exact.astype(case.op.x.dtype.numpy) - exact)
    for choice, (order, delivery) in zip(itertools.cycle(choices(case, shape)), SCHEDULES):
        model(order=order, delivery=delivery)
        assert np.linalg.norm(case.check(choice) - exact) < 2.2 * rounding
    assert_compiles_cleanly(case, choice, " HGMMA.")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("int4_g128", (128, 128)),
        ("q4_k", (64, 128)),
        ("q5_0", (32, 64)),
        ("q8_0", (16, 64)),
        ("iq4_nl", (96, 128)),
        ("gptq", (64, 64)),
    ],
)
def test_int8_activations_meet_int8_levels(model, name, shape):
    model(sm_count=14)
    case = Case(f"linear_{name}_a8", (shape[0] + 3, shape[1] + 24, 768), "f32", extreme=True)
    for choice, (order, delivery) in zip(itertools.cycle(choices(case, shape)), SCHEDULES):
        model(order=order, delivery=delivery)
        case.check(choice, tolerance=0)
    assert_compiles_cleanly(case, choice, " IGMMA.")


def test_random_formats_as_int8(tmp_path):
    cells = set()
    for seed in range(200):
        op = op_for_format("linear_{format}_a8", fmt := read_format(draw_format(seed, tmp_path)))
        layout = weight_layout(op)
        if layout.fits_bytes and layout.sub_block >= 32 and (kind := (layout.cell, bool(layout.zero))) not in cells:
            cells.add(kind)
            case = Case(op, (35, 70, -(-300 // fmt.weights) * fmt.weights), "f32", seed=seed)
            case.check(case.choices("wgmma_weights", tile_m=64, tile_n=64)[-1], tolerance=0)
        if len(cells) == 4:
            return
    pytest.fail(f"only {cells} were drawn")


@pytest.mark.parametrize("blocks", [1, 7, 40])
def test_every_weight_tile_of_every_tile_is_summed_once(model, blocks):
    """One workspace serves all the calls, which do not wait for each other."""
    model(sm_count=blocks)
    for shape in ((1, 1, 128), (5, 60, 256 * 41), (20, 600, 640), (40, 200, 1024)):
        case = Case(load_op("linear_int4_g128"), shape, "f16")
        zeros = {"x": to_device(np.zeros_like(case.arrays["x"]))}
        for choice in case.choices("wgmma_weights", tile_m=16, tile_n=128)[::2]:
            first = case.check(choice)
            with case.only(choice) as layer:
                workspace = to_device(np.zeros(layer.workspace_bytes(case.tensors) + 1, np.uint8))
                results = [dispatch(layer, x, workspace=workspace) for x in (zeros, case.tensors)]
            np.testing.assert_array_equal(to_host(results[1]), first)
