"""`mismatch` must pass what a sound kernel gives, and catch planted faults."""

import numpy as np
import pytest
from op_specs import elementwise, matmul

from kgen.formats.definition import dequantize
from kgen.ops.library import load_op
from kgen.reference.cases import run_reference
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs

NAMES = ["linear_w8a8", "linear_q4_0", "linear_q6_k_a8", "linear_fp8", "dequantize_q4_k", "quantize_e4m3_dynamic"]


def case(name, shape, **options):
    op = load_op(name) if isinstance(name, str) else name
    arrays = sample_inputs(op, shape, **options)
    return op, arrays, run_reference(op, arrays)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("extreme", [False, True])
def test_one_unwritten_element_is_found(name, extreme):
    op, arrays, got = case(name, (9, 40, 256), extreme=extreme)
    assert mismatch(op, arrays, got) is None
    got["y"][8, 33] = poisoned((), got["y"].dtype)
    assert mismatch(op, arrays, got).startswith("y[8, 33] is ")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(0, 3, 256), (3, 0, 256), (2, 3, 0)])
def test_empty_problems(name, shape):
    assert mismatch(*case(name, shape)) is None


def test_integer_outputs_and_dynamic_scales_are_judged_to_the_bit():
    op, arrays, got = case("linear_w8a8", (3, 5, 64))
    got["y"][1, 2] ^= 1
    assert "1 of 15" in mismatch(op, arrays, got)
    op, arrays, got = case("quantize_i8_dynamic", (3, 5, 1))
    got["y_scale"][2] = np.nextafter(got["y_scale"][2], np.float32(1))
    assert mismatch(op, arrays, got).startswith("y_scale[2]")


@pytest.mark.parametrize("y", ["dtype: f32", "dtype: bf16", "dtype: i8, grid: per_tensor", "dtype: e4m3, grid: {}"])
def test_a_float32_sum_passes_and_a_dropped_product_does_not(y):
    op, arrays, _ = case(matmul("dtype: f32", "format: q8_0", y, "gelu(acc)"), (16, 64, 1024))
    products = arrays["x"][:, None, :] * dequantize(op.format, arrays["w"])
    sums = np.cumsum(products, axis=2, dtype=np.float32).astype(np.float64)

    def finish(sums):
        return run_reference(elementwise(y, "gelu(x)"), arrays | {"x": sums.astype(np.float32)})["y"]

    assert mismatch(op, arrays, {"y": finish(sums[:, :, -1])}) is None
    assert mismatch(op, arrays, {"y": finish(sums[:, :, -2])})


def test_tolerance_admits_operands_rounded_to_float16():
    op, arrays, _ = case("linear_q8_0", (4, 8, 256))
    got = run_reference(op, arrays | {"x": arrays["x"].astype(np.float16).astype(np.float32)})
    assert mismatch(op, arrays, got)
    assert mismatch(op, arrays, got, tolerance=2**-11) is None


def test_a_large_problem_is_checked_at_its_edges_and_for_poison():
    op, arrays, got = case("linear_w8a8", (2100, 2100, 8))
    assert mismatch(op, arrays, got) is None
    edge, hole = got["y"].copy(), got["y"].copy()
    edge[-1, -1] ^= 1
    hole[1001, 1024:1088] = poisoned((), hole.dtype)
    assert mismatch(op, arrays, {"y": edge}).startswith("y[2099, 2099]")
    assert mismatch(op, arrays, {"y": hole}).startswith("y[1001, ")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("softmax_u8", {"...": (3, 1500), "N": 1000}),
        ("matmul_u8", {"...": (2,), "M": 1500, "N": 1500, "K": 4}),
    ],
)
def test_a_large_output_of_any_rank_is_sampled_and_searched_for_poison(name, sizes):
    op, arrays, got = case(name, sizes)
    assert mismatch(op, arrays, got) is None
    got["y"][1, 777, 640:704] = poisoned((), got["y"].dtype)
    assert mismatch(op, arrays, got).startswith("y[1, 777, ")


def test_a_wrong_type_or_a_missing_output_is_named():
    op, arrays, got = case("quantize_i8_dynamic", (3, 5, 1))
    assert mismatch(op, arrays, {"y": got["y"]}) == "y_scale is missing"
    assert "expected int8[3, 5]" in mismatch(op, arrays, got | {"y": got["y"].view(np.uint8)})
