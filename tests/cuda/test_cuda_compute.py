"""Activations in FP8 and FP4, and FP8 that is scaled in blocks, on the tensor cores that each architecture has."""

import numpy as np
import pytest
from gpu_bench import Case, only_on
from op_specs import matmul, op_from, spec_text

from kgen.emitters.cuda.schedule.accuracy import error_bound
from kgen.emitters.cuda.schedule.format_tiles import SCALED_MMA_SHAPES

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kernel", "instruction", "tile_m", "tile_n"),
    [
        only_on("sm_90a", "wgmma", " QGMMA.", 64, 32),
        only_on("sm_89", "mma", " QMMA.", 32, 128, marks=[slow]),
        only_on("sm_80", "mma", " HMMA.", 16, 32, marks=[slow]),
    ],
)
def test_fp8_in_blocks(model, kernel, instruction, tile_m, tile_n):
    model(sm_count=40)
    case = Case("linear_fp8_block", (tile_m + 3, 261, 128 * 4 + 21))
    assert len(case.layer.stages) == 1
    case.check_tiling(kernel, instruction, tile_m=tile_m, tile_n=tile_n)


@pytest.mark.model_only
def test_fp8_sums_join_a_float32_after_each_block(model):
    def make_positive(arrays):
        arrays["x"], arrays["w"] = np.abs(arrays["x"]), np.abs(arrays["w"])

    model(sums="truncated")
    case = Case("linear_fp8_block", (3, 8, 4096), edit=make_positive)
    case.check(case.choices("wgmma", tile_m=64, tile_n=32, split=1)[0])


def awkward(arrays):
    """Rows that are tiny, huge and not finite, and a block of zeros."""
    x = arrays["x"]
    x[0] *= np.float32(2.0**-110)
    x[1] *= np.float32(2.0**90)
    x[2, 40], x[3, :64] = np.inf, 0


@pytest.mark.parametrize("name", [only_on("sm_120a", "linear_nvfp4_a4"), only_on("sm_121a", "linear_mxfp4_a4")])
def test_blackwell_multiplies_e2m1_as_it_is_stored(model, name):
    model(sm_count=40)
    case = Case(name, (11, 37, 256 * 9 + 64), "f32", edit=awkward)
    assert case.layer.candidates(case.tensors)[0].kernel == "scaled_mma"
    case.check_tiling("scaled_mma", " OMMA.SF.", tile_m=8, tile_n=16)
    case.check(case.choices("scaled_mma", tile_m=8, tile_n=16)[0], tolerance=0)


@slow
@pytest.mark.arch("sm_120a")
def test_the_largest_tile_of_e2m1(model):
    model(sm_count=40, order="reverse")
    shape = SCALED_MMA_SHAPES[-1]
    case = Case("linear_nvfp4_a4", (shape[0] + 3, 40, 576), "bf16")
    case.check_tiling("scaled_mma", " OMMA.SF.", tile_m=shape[0], tile_n=shape[1])


@pytest.mark.arch("sm_120a")
def test_experts_in_e2m1_with_signed_scales_and_one_for_the_tensor():
    x, ids = "dtype: bf16, layout: [T, K], compute: nvfp4", "dtype: i32, layout: [T, S], indexes: E"
    gate = up = "format: nvfp4_modelopt, layout: [E, N, K]"
    op = op_from(spec_text("contraction", "dtype: f32, layout: [T, S, N]", "gate * up", x=x, gate=gate, up=up, ids=ids))

    def negate_some_scales(arrays):
        part = next(part for part in op.w.format.parts if part.block_bytes == 2)
        arrays["gate"][part.key][..., ::3] |= 0x80

    case = Case(op, {"T": 13, "S": 2, "E": 3, "N": 21, "K": 288}, edit=negate_some_scales)
    case.check_tiling("scaled_mma", " OMMA.SF.", tile_m=8, tile_n=16)


@pytest.mark.arch("sm_120a")
def test_a_scale_that_tensor_cores_read_as_nan_keeps_the_other_kernels():
    def largest_scale(arrays):
        [blocks] = arrays["w"].values()
        blocks[0, 0] = 0xFF

    case = Case("linear_mxfp4_a4", (1, 16, 256), "f32", edit=largest_scale)
    assert {choice.kernel for choice in case.layer.candidates(case.tensors)} == {"mma_weights"}


@pytest.mark.parametrize(
    ("compute", "weights", "kernel", "instruction"),
    [
        only_on("sm_90a", "e4m3", "dtype: e4m3, grid: {per: [N, K], block: [128, 128]}", "wgmma_weights", " QGMMA."),
        only_on("sm_90a", "mxfp4", "format: mxfp4", "wgmma_weights", " IGMMA.", marks=[slow]),
        only_on("sm_90a", "{dtype: e5m2, scale: ue8m0_up}", "format: iq4_nl", "mma_weights", " HMMA.", marks=[slow]),
        only_on("sm_90a", "mxfp8", "format: mxfp4", "wgmma_weights", " QGMMA.", marks=[slow]),
        only_on("sm_80", "{dtype: e4m3, block: row}", "format: f8_e4m3", "mma_weights", " HMMA.", marks=[slow]),
        only_on(
            "sm_89", "{dtype: e2m3, block: 96, scale: e4m3}", "format: q4_1", "mma_weights", " HMMA.", marks=[slow]
        ),
    ],
)
def test_activations_are_quantized_as_the_reference_does(compute, weights, kernel, instruction):
    case = Case(matmul(f"dtype: f32, compute: {compute}", weights, "dtype: f32"), (19, 70, 1152), edit=awkward)
    assert len(case.layer.stages) == 1
    case.check_tiling(kernel, instruction, tile_m=16, tile_n=64, warp_tiles=1)
    case.check(case.choices(kernel, tile_m=16, tile_n=64, warp_tiles=1)[0], tolerance=0)
    assert error_bound(case.op, 1152, case.problem.machine) == (2**-5 if "QGMMA" in instruction else 2**-14)


@slow
@pytest.mark.arch("sm_90a")
def test_hopper_multiplies_e2m1_as_bf16_with_no_rounding():
    case = Case("linear_nvfp4_a4", (19, 70, 320), "bf16")
    case.check(case.choices("wgmma_weights", tile_m=16, tile_n=64)[0], tolerance=0)
