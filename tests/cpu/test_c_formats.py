"""Weights in formats and in FP8, on every instruction set."""

import dataclasses
import itertools

import numpy as np
import pytest
from cpu_targets import EVERY_ISA, RUNNABLE, check, check_inputs
from op_specs import matmul, op_from, spec_text
from random_formats import draw_format

from kgen import KgenError
from kgen.emitters.c.describe import describe
from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.method import method_for
from kgen.emitters.c.strategy import ByteProducts, integer_strategy
from kgen.formats.definition import dequantize, random_blocks
from kgen.formats.normal import normal_form
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.spec.dtypes import BF16, F16
from kgen.spec.format import read_format
from kgen.spec.search import list_specs

SHIPPED = sorted(list_specs("format"))
on_every_isa = pytest.mark.parametrize("isa", EVERY_ISA)


def ops_for(path, compute="i8"):
    w = f"format: '{path}', layout: [N, K]"
    linears = (matmul(f"dtype: f32{x}", f"format: '{path}'", "dtype: f32") for x in ("", f", compute: {compute}"))
    return op_from(spec_text("dequantize", "dtype: f32, layout: [N, K]", w=w)), *linears


def written(folder, text):
    (path := folder / "trial.yaml").write_text(f"format: trial\n{text}")
    return path


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_formats(name):
    isa, k = RUNNABLE[0], 3 * read_format(name).weights
    check(load_op(f"dequantize_{name}"), isa, (1, 19, k))
    for m in (1, 7):
        check(load_op(f"linear_{name}_a8"), isa, (m, 35, k), extreme=m > 1)
    check(load_op(f"linear_{name}"), isa, (1 if SHIPPED.index(name) % 2 else 13, 35, k))


@on_every_isa
@pytest.mark.parametrize("name", ["q4_k", "q3_k", "q8_0", "iq4_nl", "gptq"])
def test_each_strategy(isa, name):
    for m in (1, 7):
        check(load_op(f"linear_{name}_a8"), isa, (m, 35, 768), extreme=True)


@on_every_isa
def test_shapes_around_each_tile(isa):
    machine = ISAS[isa]
    for name, tile in (("linear_q4_0_a8", machine.block_tile), ("linear_q4_0", machine.float_tile)):
        width = tile.panels * machine.lanes
        for m in (1, 3, 6, *range(7, tile.rows + 7)):
            check(load_op(name), isa, (m, (1, width - 1, width, width + 1)[m % 4], (32, 96, 2080)[m % 3]), seed=m)
        check(load_op(name), isa, (7, 3, 0))


@pytest.mark.parametrize("m", [1, 3, 6, 8])
def test_panels_that_are_spread_over_the_matrix(m):
    for n in (33, 63, 97, 130, 521):
        check(load_op("linear_q4_0_a8"), RUNNABLE[0], (m, n, 96), seed=n)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_plain_weights_keep_their_width(dtype):
    op = matmul("dtype: f32", f"dtype: {dtype}", "dtype: f32")
    check(op, RUNNABLE[0], (1, 35, 77))
    assert prepare(op, {"w": sample_inputs(op, (1, 64, 96))["w"]}).packed_bytes == 64 * 96 * 2


@on_every_isa
@pytest.mark.parametrize("draw", range(6))
def test_random_formats(isa, draw, tmp_path):
    seed = 6 * list(ISAS).index(isa) + draw
    path = draw_format(seed, tmp_path)
    decode, linear, quantized = ops_for(path)
    k = read_format(path).weights * 7
    check(decode, isa, (1, 9, k), seed)
    check(linear, isa, (1 if seed % 2 else 7, 21, k), seed)
    check(quantized, isa, (7 if seed % 2 else 1, 21, k), seed)


@pytest.mark.parametrize(("weights", "block"), [(32, 256), (256, 32), (1024, 128), (40, 120)])
def test_blocks_of_activations_that_differ_from_the_weights(weights, block, tmp_path):
    layout = f"weights: {weights}\nlayout: [d: f16, s: 'u4[2]', q: 'u5[{weights}]']\nvalue: d * s * (q - 9)"
    op = ops_for(written(tmp_path, layout), f"{{dtype: i8, block: {block}}}")[2]
    check(op, RUNNABLE[0], (7, 17, 5 * weights))


@on_every_isa
def test_half_precision_activations(isa):
    for dtype in (F16, BF16):
        check(load_op("linear_q4_0_a8").with_x_dtype(dtype), isa, (7, 19, 64))
        check(load_op("linear_q4_0").with_x_dtype(dtype), isa, (7, 19, 64))
        decode = load_op("dequantize_q4_0")
        check(dataclasses.replace(decode, outputs=(dataclasses.replace(decode.output, dtype=dtype),)), isa, (1, 3, 64))


@on_every_isa
def test_fp8(isa):
    check(load_op("linear_fp8_rowwise"), isa, (13, 35, 301), extreme=True)
    check(matmul("dtype: e4m3, grid: per_tensor", "dtype: e5m2, grid: per_tensor", "dtype: f32"), isa, (1, 35, 45))


@on_every_isa
@pytest.mark.parametrize("name", ["linear_q4_0", "linear_q4_0_a8"])
def test_zeros_subnormals_and_values_past_f16(isa, name):
    op = load_op(name)
    arrays = sample_inputs(op, (7, 5, 64))
    (w,) = arrays["w"].values()
    w[0], w[1, :2], w[1, 18:20] = 0, (1, 0), (3, 0)  # an all-zero row, and subnormal scales
    x = arrays["x"]
    x[0], x[1], x[2], x[3, 5] = 0, 2048, 1e30, 1e6
    x[4] *= np.float32(1e-42)
    for rows in (x, *x[:, None]):
        y = check_inputs(op, isa, arrays | {"x": rows})
        assert np.isfinite(y).all() and not y[:, 0].any()


@on_every_isa
def test_activations_that_are_not_finite_spoil_their_own_row_alone(isa):
    op = load_op("linear_q4_0_a8")
    arrays = sample_inputs(op, (7, 5, 64))
    arrays["x"][1, 3], arrays["x"][4, 40] = np.nan, -np.inf
    assert np.isnan(check_inputs(op, isa, arrays)).any(axis=1).tolist() == [0, 1, 0, 0, 1, 0, 0]


@on_every_isa
def test_the_largest_bytes_by_the_largest_activations(isa):
    for name in ("q4_k", "q3_k", "q8_0"):
        op = load_op(f"linear_{name}_a8")
        arrays = sample_inputs(op, (7, 4, 256))
        arrays["x"][:] = np.array([[1], [-1]] * 4)[:7]
        for field in op.format.fields:
            if not field.is_float and field.start % 8 == 0:
                data = op.format.region(field, arrays["w"])
                data[..., np.unique(field.positions // 8)] = np.array([0xFF, 0x7F, 0x80, 0])[:, None, None]
        check_inputs(op, isa, arrays)


@pytest.mark.parametrize(
    ("bits", "least", "scale_bits"),
    [(6, -32, 8), (7, 0, 8), (8, -128, 7), (4, 2030, 1), (4, 2040, 1)],
)
def test_sums_at_the_limits_of_16_and_32_bits(bits, least, scale_bits, tmp_path):
    fields = f"d: f16, s: 'u{scale_bits}[8]', q: 'u{bits}[256]'"
    op = ops_for(written(tmp_path, f"weights: 256\nlayout: [{fields}]\nvalue: d * s * (q + {least})"))[2]
    w = np.full((3, 2 + scale_bits + 32 * bits), 0xFF, np.uint8)
    w[:, :2], w[1, 2 + scale_bits :], w[2, -40:] = np.ones(1, np.float16).view(np.uint8), 0, 0
    blocks = {op.format.parts[0].key: w}
    x = np.repeat(np.float32([[127], [-127], [120], [-121], [8]]), 256, axis=1)
    x[:, 0] = 127
    expected = x.astype(np.float64) @ dequantize(op.format, blocks).T
    layer = prepare(op, {"w": blocks}, target="c:avx2" if "avx2" in RUNNABLE else "c")
    for rows in (slice(None), *(slice(row, row + 1) for row in range(5))):
        np.testing.assert_allclose(dispatch(layer, {"x": x[rows]}), expected[rows], rtol=1e-5)


def test_every_power_of_two_scale():
    fmt = read_format("mxfp4")
    w = np.full((256, 17), 0x10, np.uint8)
    w[:, 0] = range(256)
    expected = dequantize(fmt, {fmt.parts[0].key: w})
    assert np.array_equal(dispatch("dequantize_mxfp4", {"w": w}), expected)
    assert np.array_equal(dispatch("linear_mxfp4", {"x": np.eye(32, dtype=np.float32), "w": w}).T, expected)


def test_a_code_that_is_nan(tmp_path):
    decode, linear, _ = ops_for(written(tmp_path, "weights: 32\nlayout: [d: f16, q: 'e4m3[32]']\nvalue: d * q"))
    blocks = random_blocks(decode.format, 3, 64, np.random.default_rng(0))
    check_inputs(linear, RUNNABLE[0], {"x": np.ones((1, 64), np.float32), "w": blocks})
    next(iter(blocks.values()))[2, 9] = 0x7F
    assert np.isnan(check_inputs(decode, RUNNABLE[0], {"w": blocks})).sum() == 1
    with pytest.raises(KgenError, match="NaN"):
        prepare(linear, {"w": blocks})


def growth(op, isa, k):
    return method_for(op, ISAS[isa]).layout.panel_bytes(k) / (ISAS[isa].lanes * k * op.format.bits_per_weight / 8)


@pytest.mark.parametrize("name", SHIPPED)
def test_packed_size(name):
    for isa, op in itertools.product(ISAS, (f"linear_{name}", f"linear_{name}_a8")):
        assert growth(load_op(op), isa, 4096) <= 1.05


def test_every_byte_of_trits():
    w = np.repeat(np.arange(256, dtype=np.uint8), 54).reshape(128, 2, 54)
    w[..., 52:] = np.ones(1, np.float16).view(np.uint8)
    blocks, op = {read_format("tq1_0").parts[0].key: w.reshape(128, -1)}, load_op("linear_tq1_0_a8")
    x = np.random.default_rng(0).integers(-127, 128, (1, 512)).astype(np.float32)
    x[:, ::256] = 127  # so that quantizing changes nothing, and every sum is exact
    assert np.array_equal(check_inputs(op, RUNNABLE[0], {"x": x, "w": blocks}), x @ dequantize(op.format, blocks).T)


DIGITS = {
    "a row's scale": "weights: 35\nlayout: [d: f32 per row, q: 'trit[35]']\nvalue: d * q",
    "uneven levels": "weights: 64\nlayout: [d: f16, s: 'u4[2]', q: 'trit[64]']\ntables: {t: [2, -1, 0]}\n"
    "value: d * s * t[q]",
    "float levels": "weights: 80\nlayout: [d: f16, q: 'u8[16]']\ntables: {t: [0.3, -1.1, 0.7]}\n"
    "value: d * t[digits(q, 3, 5)]",
    "base 5": "weights: 96\nlayout: [d: f16, m: f16, q: 'u8[32]']\nvalue: d * digits(q, 5, 3) + m",
    "base 6": "weights: 48\nlayout: [d: f16, q: 'u8[16]']\nvalue: d * (digits(q, 6, 3) - 3)",
}


@pytest.mark.parametrize("kind", DIGITS)
def test_digits_stay_dense(kind, tmp_path):
    _, linear, quantized = ops_for(written(tmp_path, DIGITS[kind]))
    weights, turn = linear.format.weights, list(DIGITS).index(kind)
    for isa, op in itertools.product(ISAS, (linear, quantized)):
        assert growth(op, isa, 4096 + -4096 % weights) <= 1.05
    check(quantized, RUNNABLE[turn % len(RUNNABLE)], ((4, 1, 7)[turn % 3], 21, 9 * weights))


def codebook(rows, width, values):
    return np.random.default_rng(rows).choice(values, (rows, width)).tolist()


CODEBOOKS = {
    "rows of several words": "weights: 64\nlayout: [d: f16, q: 'u6[4]']\nvalue: d * t[q]\n"
    f"tables: {{t: {codebook(64, 16, range(-9, 20))}}}",
    "levels that fill a byte": "weights: 32\nlayout: [d: f16, q: 'u8[8]']\nvalue: d * t[q]\n"
    f"tables: {{t: {codebook(256, 4, [-128, *range(-80, 80), 127])}}}",
    "float levels and signs": "weights: 96\nlayout: [d: f16, m: f16, q: 'u4[12]', s: 'u1[96]']\n"
    f"value: d * t[q] * (1 - 2 * s) + m\ntables: {{t: {codebook(16, 8, [0.3, 1.1, 0.7])}}}",
    "two books": "weights: 32\nlayout: [d: f16, p: 'u4[4]', q: 'u3[8]']\nvalue: d * (t[p] + u[q])\n"
    f"tables: {{t: {codebook(16, 8, [-6, 0, 6])}, u: {codebook(8, 4, [-1, 0, 2])}}}",
}


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_codebooks_of_vectors_keep_their_indices(kind, tmp_path):
    _, linear, quantized = ops_for(written(tmp_path, CODEBOOKS[kind]))
    weights, turn = linear.format.weights, list(CODEBOOKS).index(kind)
    for isa, op in itertools.product(ISAS, (linear, quantized)):
        assert growth(op, isa, 4096 + -4096 % weights) <= 1.05
    check(quantized, RUNNABLE[turn % len(RUNNABLE)], ((7, 1)[turn % 2], 21, 9 * weights))


def test_a_layer_holds_no_more_than_its_packed_weights():
    w = random_blocks(read_format("q4_k"), 64, 512, np.random.default_rng(0))
    assert prepare("linear_q4_k_a8", {"w": w}).packed_bytes == 64 * 512 * 4.5 / 8


def test_ranges_decide_the_strategy():
    def sums(name, isa):
        return integer_strategy(normal_form(read_format(name)), 256, ISAS[isa]).sums

    assert [sums(name, "avx512vnni").sub_block for name in ("q2_k", "q3_k", "q4_k", "q6_k")] == [256, 256, 32, 16]
    expected = [ByteProducts("pairs", 8), ByteProducts("pairs", 4), ByteProducts("pairs", 4), ByteProducts("words")]
    assert [sums(name, "avx2").products for name in ("q4_k", "q5_k", "q6_k", "iq4_xs")] == expected
    assert [sums(name, "avx2").multiplier_span for name in ("q4_k", "q6_k", "q5_0")] == [32, 16, 0]
    assert any("sc is multiplied into the byte" in line for line in describe(normal_form(read_format("q3_k"))))
