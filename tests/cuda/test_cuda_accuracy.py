"""The bounds of docs/cuda.md hold on the inputs that suit tensor cores least, against sums in float64.

The model truncates here as the hardware does. Each test also shows that its inputs do cause a large error.
"""

import ml_dtypes
import numpy as np
import pytest
from gpu_bench import on
from op_cases import op_of
from op_specs import matmul

import kgen
from kgen.emitters.cuda.schedule.accuracy import error_bound
from kgen.runtime import dispatch, prepare


@pytest.fixture(autouse=True)
def truncating(gpu, model):
    model(sums="truncated")


def errors(op, constants, tensors, exact):
    """Of the best choice of each kernel. No product is negative, so `exact` is also the sum of their sizes."""
    layer = prepare(op, constants, target="cuda")
    kernels = {choice.kernel: choice for choice in reversed(layer.candidates(tensors))}
    results = {name: dispatch(layer.pinned(choice), tensors).astype(np.float64) for name, choice in kernels.items()}
    return {name: np.max(np.abs(y - exact) / exact) for name, y in results.items()}


@pytest.mark.parametrize("k", [on("sm_90a", 128), on("sm_89", 512)])
def test_fp8_with_one_outlier(k):
    op = matmul("dtype: e4m3, grid: per_tensor", "dtype: e4m3, grid: per_tensor", "dtype: f32")
    x, w = np.full((16, k), 0.15625), np.full((16, k), 0.1875)
    x[:, ::128], w[:, ::128] = 16, 16
    x8, w8 = (array.astype(ml_dtypes.float8_e4m3fn) for array in (x, w))
    found = errors(op, {"w": w8, "w_scale": 1.0, "x_scale": 1.0}, {"x": x8}, x @ w.T)
    assert error_bound(op, k) == 2**-5
    assert 2**-9 < max(found.values()) < 2**-5, found


@pytest.mark.parametrize("outlier", [on("sm_90a", 1), on("sm_80", 2**24)])
def test_f32_by_a_format_with_no_negative_product(outlier):
    rng, fmt = np.random.default_rng(0), kgen.load_format("int8_row")
    blocks = fmt.quantize(rng.uniform(0.9, 1, (16, 1024)).astype(np.float32))
    x = rng.uniform(0.5, 1, (8, 1024)).astype(np.float32)
    x[:, ::128] *= outlier
    op = fmt.op("linear_F")
    found = errors(op, {"w": blocks}, {"x": x}, x.astype(np.float64) @ fmt.dequantize(blocks).T)
    assert error_bound(op, 1024) == 2**-14
    assert 2**-21 < max(found.values()) < 2**-14, found


@pytest.mark.parametrize("outlier", [on("sm_90a", 1), on("sm_80", 2**12)])
def test_a_long_sum_of_f16_with_no_negative_product(outlier):
    rng, k = np.random.default_rng(0), 4608
    op = op_of("contraction", "f32 [M, N]", x="f16 [M, K]", w="f16 [N, K]")
    x, w = rng.uniform(0.5, 1, (2, 16, k)).astype(np.float16)
    x[:, 0], w[:, 0] = outlier, outlier
    found = errors(op, {"w": w}, {"x": x}, x.astype(np.float64) @ w.astype(np.float64).T)
    assert error_bound(op, k) == k * 2**-23
    assert 2**-21 < max(found.values()) < k * 2**-23, found


@pytest.mark.model_only
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_plain_weights_have_no_allowance_for_rounding(dtype):
    op = op_of("contraction", f"{dtype} [M, N]", x=f"{dtype} [M, K]", w=f"{dtype} [N, K]")
    assert error_bound(op, 512) == 512 * 2**-23
