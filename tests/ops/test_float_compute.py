"""Activations in FP8 and FP4, and weights with scales in blocks."""

import ml_dtypes
import numpy as np
import pytest
import torch
from op_specs import matmul, op_from, spec_text

from kgen.emitters.tpc.schedule.routes import routes
from kgen.errors import SpecError, TargetError
from kgen.ir.compute import NAMED, ROW, Compute
from kgen.ops.library import load_op
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.reference.activations import quantized_values
from kgen.reference.cases import run_reference
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.tuning.workbench import as_given

COMPUTES = [
    "mxfp4",
    "nvfp4",
    "mxfp8",
    "e4m3",
    "{dtype: e4m3, block: row}",
    "{dtype: e4m3, scale: ue8m0_up}",
    "{dtype: nvfp4, row_scale: false}",
    "{dtype: e5m2, block: 48}",
    "{dtype: e2m3, block: 32, scale: ue8m0}",
    "{dtype: e3m2, block: 16, scale: e4m3}",
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def awkward(k, seed=0):
    """Rows of very different sizes, ties, and blocks of zeros."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((9, k)) * np.float64([1, 1e-3, 1e4, 1e-30, 1e30, 1e-42, 1, 1, 1])[:, None]
    x[6], x[7, : k // 2] = rng.integers(-24, 25, k) / 4, 0
    x[8] *= 2.0 ** rng.integers(-12, 12, k)
    return x.astype(np.float32)


def e2m1(values):
    """Of two codes that are equally near, the even one."""
    distance = (values.abs().clamp(max=6)[..., None] - E2M1).abs().double() + 1e-12 * (torch.arange(8) % 2)
    return E2M1[distance.argmin(-1)] * values.sign()


def fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


@pytest.mark.parametrize(
    ("compute", "block", "scale_of", "code_of"),
    [
        (*NAMED["mxfp4"], lambda peak: 2 ** (peak.log2().floor() - 2), e2m1),
        (*NAMED["mxfp8"], lambda peak: 2 ** (peak.log2().floor() - 8), fp8),
        (*NAMED["nvfp4"], lambda peak: fp8(peak / 6), e2m1),
        (Compute("e4m3"), 128, lambda peak: peak / 448, fp8),
        (Compute("e4m3"), ROW, lambda peak: peak / 448, fp8),
        (Compute("e4m3", "ue8m0_up"), 128, lambda peak: 2 ** (peak / 448).log2().ceil(), fp8),
    ],
)
def test_the_reference_quantizes_as_pytorch_does(compute, block, scale_of, code_of):
    x = awkward(512)[[0, 6]]
    blocks = torch.from_numpy(x).reshape(2, -1, min(block, 512))
    scales = scale_of(blocks.abs().amax(-1, keepdim=True))
    expected = code_of(blocks / scales).double() * scales.double()
    np.testing.assert_array_equal(quantized_values(x, block, compute), expected.reshape(2, -1))


@pytest.mark.parametrize("name", NAMED)
def test_the_error_does_not_depend_on_the_size_of_a_row(name):
    x = awkward(512)[:5].astype(np.float64)
    compute, block = NAMED[name]
    errors = np.linalg.norm(quantized_values(x, block, compute) - x, axis=1) / np.linalg.norm(x, axis=1)
    assert (errors < (0.04 if name == "mxfp8" else 0.14)).all()


@pytest.mark.parametrize("compute", COMPUTES)
def test_the_stages_give_the_bits_of_the_reference(compute):
    op, x = matmul(f"dtype: f32, compute: {compute}", "dtype: f32", "dtype: f32"), awkward(200)
    x[0, 3], x[1, 199] = np.nan, np.inf
    expected = quantized_values(x, op.x.compute_block, op.x.compute).astype(np.float32)
    expected[:2] = np.nan
    np.testing.assert_array_equal(dispatch(op, {"x": x, "w": np.eye(200, dtype="f4")}, target="reference"), expected)
    assert op_from_specs(*op_specs(op)) == op


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        ("{dtype: i8, block: row}", "an f32 scale for each block"),
        ("{dtype: mxfp4, row_scale: true}", "only e4m3 scales"),
        ("{dtype: e4m3, block: 24}", "in steps of 16"),
        ("{dtype: e4m3, block: 48}", "a divisor of the 32 weights"),
    ],
)
def test_refusals(compute, message):
    with pytest.raises(SpecError, match=message):
        matmul(f"dtype: f32, compute: {compute}", "format: q4_0", "dtype: f32")


def test_linear_fp8_block_against_pytorch():
    op = load_op("linear_fp8_block")
    arrays = sample_inputs(op, (5, 130, 300))
    assert arrays["x_scale"].shape == (5, 3) and arrays["w_scale"].shape == (2, 3)
    x, w = (torch.from_numpy(arrays[name].view(np.uint8)).view(torch.float8_e4m3fn).double() for name in "xw")
    x_scale, w_scale = (torch.from_numpy(arrays[f"{name}_scale"]).double() for name in "xw")
    w_scale, runs = w_scale.repeat_interleave(128, 0)[:130], zip(x.split(128, 1), w.split(128, 1), strict=True)
    expected = sum(a @ b.T * x_scale[:, [run]] * w_scale[:, run] for run, (a, b) in enumerate(runs))
    got = run_reference(op, arrays)["y"]
    assert got.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(got.astype(float), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("target", ["reference", "c"])
@pytest.mark.parametrize("compute", ["nvfp4", "e4m3"])
def test_with_experts_a_gate_and_a_norm(compute, target):
    weights = "format: mxfp4, layout: [E, N, K]"
    x = f"dtype: f32, layout: [T, K], compute: {compute}, prologue: 'rms_norm(x, 0.001)'"
    ids = "dtype: i32, layout: [T, S], indexes: E"
    op = op_from(
        spec_text(
            "contraction", "dtype: f32, layout: [T, S, N]", "silu(gate) * up", x=x, gate=weights, up=weights, ids=ids
        )
    )
    arrays = sample_inputs(op, {"T": 3, "S": 2, "E": 4, "N": 20, "K": 160})
    constants, tensors = as_given(op, arrays)
    y = dispatch(prepare(op, constants, target=target), tensors)
    assert mismatch(op, arrays, {"y": y}) is None


@pytest.mark.parametrize("name", ["linear_fp8_block", "linear_nvfp4_a4"])
def test_gaudi_says_what_it_cannot_run(name):
    with pytest.raises(TargetError, match=r"no Gaudi kernel for (w's scales in blocks|`compute: e2m1`)"):
        routes(load_op(name))
