"""Weights in a format: every shipped one, and random ones from the grammar."""

import checkpoints
import numpy as np
import pytest
from gpu_bench import ARCHS, Case, on
from op_specs import matmul
from random_formats import draw_format

from kgen.emitters.cuda.packing.weight_tiles import weight_tile_layout
from kgen.formats.definition import dequantize, random_blocks
from kgen.formats.normal import normal_form
from kgen.ops.library import load_op, op_for_format, op_names
from kgen.ops.reader import make_op
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.spec.format import read_format

FORMATS = [name.removeprefix("dequantize_") for name in op_names() if name.startswith("dequantize_")]
FORMATS = [name for name in FORMATS if load_op(f"dequantize_{name}").format]
TYPES = ("bf16", "f16", "f32")


def whole_blocks(op, least):
    return -(-least // op.format.weights) * op.format.weights


@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), [on("sm_90a", *pair) for pair in enumerate(FORMATS)])
def test_shipped_format(index, name):
    k = whole_blocks(load_op(f"linear_{name}"), 600)
    Case(f"dequantize_{name}", (1, 37, k)).check()
    Case(f"linear_{name}", (1, 37, k), TYPES[index % 3]).check()
    Case(f"linear_{name}_a8", (5, 37, k), TYPES[(index + 1) % 3], extreme=True).check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [on(ARCHS[seed % 5], seed) for seed in range(24)])
def test_random_format(seed, tmp_path):
    fmt = read_format(draw_format(seed, tmp_path))
    linear = op_for_format("linear_{format}" + "_a8" * (seed % 2), fmt)
    k = whole_blocks(linear, 300 + 17 * seed)
    Case(op_for_format("dequantize_{format}", fmt), (1, 19, k), seed=seed).check()
    Case(linear, (40 if seed % 6 == 4 else 1 + seed % 11, 19 + seed, k), TYPES[seed % 3], seed=seed).check_each_kernel()


def gathered(fmt, dtype):
    """Rows of a table are decoded as they are stored, with no packing."""
    inputs = {"w": {"format": fmt, "layout": ["V", "D"]}, "ids": {"dtype": "i32", "layout": ["T"], "indexes": "V"}}
    op = make_op(
        {"op": "rows", "kind": "map", "inputs": inputs, "output": {"y": {"dtype": dtype, "layout": ["T", "D"]}}}
    )
    blocks = random_blocks(op.format, 9, whole_blocks(op, 300), np.random.default_rng(0))
    ids = np.int32([8, 0, 3, 3] * 20)
    y = dispatch(prepare(op, {"w": blocks}, target="cuda"), {"ids": ids})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, dequantize(op.format, blocks)[ids].astype(y.dtype))


@pytest.mark.parametrize(("name", "dtype"), [("q4_k", "f32"), ("mxfp4", "bf16"), ("tq1_0", "f16"), ("gptq", "f32")])
def test_stored_blocks_of_a_shipped_format(name, dtype):
    gathered(name, dtype)


@pytest.mark.parametrize("seed", [on("sm_80", 3), on("sm_120a", 4)])
def test_stored_blocks_of_a_random_format(seed, tmp_path):
    gathered(str(draw_format(seed, tmp_path)), "f32")


def test_a_stored_code_may_be_nan(tmp_path):
    (path := tmp_path / "nans.yaml").write_text(
        "format: nans\nweights: 4\nlayout: [d: bf16, q: 'e4m3[4]']\nvalue: d * q"
    )
    gathered(str(path), "f32")


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q4_k", "q6_k", "mxfp4", "int4_g128"])
def test_weights_stay_packed(name):
    case = Case(f"dequantize_{name}", (1, 64, 2048))
    assert case.layer.packed_bytes <= 1.03 * sum(array.nbytes for array in case.arrays["w"].values())
    assert case.layer.packed_bytes >= weight_tile_layout(normal_form(case.op.format)).packed_bytes(64, 2048)


def test_f32_activations_keep_their_precision():
    case = Case("linear_q4_k", (3, 40, 1024), "f32")
    expected = case.arrays["x"].astype(np.float64) @ Case("dequantize_q4_k", (1, 40, 1024)).check().T
    y = case.check(tolerance=0)
    assert y.dtype == np.float32
    assert np.linalg.norm(y - case.on_the_cpu()) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["linear_q4_k", "linear_q4_k_a8"])
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e9, 1e30])
def test_activations_of_any_size_give_finite_sums(name, size):
    def resize(arrays):
        arrays["x"] *= np.float32(size)

    assert np.isfinite(Case(name, (2, 20, 512), "f32", edit=resize).check()).all()


@pytest.mark.parametrize("bits", [0x0000, 0x0001, 0x83FF, 0x7BFF])
def test_zero_subnormal_and_largest_scales(bits):
    def set_scales(arrays):
        (rows,) = arrays["w"].values()
        rows.view(np.uint16)[:, ::9] = bits
        if "x" in arrays:
            arrays["x"] *= np.float16(1e-3 if bits == 0x7BFF else 1e3)

    Case("dequantize_q4_0", (1, 20, 256), edit=set_scales).check()
    Case("linear_q4_0", (40, 20, 256), "f16", edit=set_scales).check_each_kernel()


@pytest.mark.parametrize("exponent", [0, 1, 254, 255])
def test_the_ends_of_a_power_of_two_scale(exponent):
    def set_scales(arrays):
        (rows,) = arrays["w"].values()
        rows[:, ::17] = exponent

    Case("dequantize_mxfp4", (1, 16, 64), edit=set_scales).check()


def test_a_row_of_nan_stays_in_its_row():
    def spoil(arrays):
        arrays["x"][1, 7] = np.nan

    for name in ("linear_q4_0", "linear_q4_0_a8"):
        y = Case(name, (3, 20, 288), "bf16", edit=spoil).check().astype(np.float32)
        assert np.isnan(y).all(axis=1).tolist() == [False, True, False]


def test_a_finer_output_never_sees_rounded_weights():
    op = matmul("dtype: bf16", "format: nf4", "dtype: f32", "silu(acc + b)", b="dtype: f32, layout: [N]")
    case = Case(op, (40, 33, 512))
    assert {choice.kernel for choice in case.layer.candidates(case.tensors)} == {"mma_weights"}
    case.check(tolerance=0)


@pytest.mark.parametrize("case", checkpoints.IRREGULAR)
def test_act_order_and_short_blocks(case):
    name, make = checkpoints.IRREGULAR[case]
    fmt, (arrays, weights) = read_format(name), make()
    np.testing.assert_array_equal(dispatch(op_for_format("dequantize_F", fmt), {"w": arrays}, target="cuda"), weights)
    calls = [("linear_F", 1, np.float32, 1e-5)]
    if case == "uneven groups":
        calls += [("linear_F_a8", 5, np.float32, 1e-2), ("linear_F", 41, np.float16, 2e-3)]
    for family, rows, dtype, limit in calls:
        layer = prepare(op_for_format(family, fmt), {"w": arrays}, target="cuda")
        x = np.random.default_rng(0).standard_normal((rows, weights.shape[1])).astype(dtype)
        expected, tensors = x.astype(float) @ weights.T, {"x": to_device(x)}
        for choice in {choice.kernel: choice for choice in reversed(layer.candidates(tensors))}.values():
            pinned = layer.pinned(choice)
            workspace = to_device(np.full(pinned.workspace_bytes(tensors), 255, np.uint8))
            y = to_host(dispatch(pinned, tensors, workspace=workspace))
            assert np.linalg.norm(y - expected) < limit * np.linalg.norm(expected), choice
