"""Any kind of op takes any encoding on any tensor."""

import numpy as np
import pytest
from encoding_cases import CASES, normal, q4_0
from op_specs import op_from, spec_text
from random_ops import check_drawn, random_op

import kgen
from kgen.emitters.c.igemm import IgemmFamily
from kgen.emitters.target import target_named
from kgen.errors import SpecError, TensorError
from kgen.ir.split import split
from kgen.ops.library import load_op
from kgen.ops.reader import make_op
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.runtime import dispatch, load, prepare, save
from kgen.runtime.tensors import DeviceArray
from kgen.runtime.views import share_elements

ROWS = "dtype: f32, layout: [M, K]"
EXPERTS = spec_text(
    "matmul", "dtype: f32, layout: [E, M, N]", x="dtype: f32, layout: [E, M, K]", w="format: q4_0, layout: [E, N, K]"
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("target", ["reference", "c"])
def test_from_yaml_alone(case, target):
    case(target)


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_no_valid_spec_is_refused_and_its_stages_give_what_it_means(first):
    for seed in range(first, first + 50):
        check_drawn(seed, "reference")


@pytest.mark.parametrize("seed", range(8))
def test_drawn_ops_on_c(seed):
    check_drawn(seed, "c")


def test_drawn_ops_read_back_from_their_text():
    for op in (make_op(random_op(seed).spec) for seed in range(60)):
        assert op_from_specs(*op_specs(op)) == op


def test_every_shipped_op_is_one_stage():
    for name in (
        "linear_w8a8",
        "linear_q4_k_a8",
        "dequantize_gptq",
        "conv2d_w8a8",
        "embedding_i8",
        "quantize_i8_dynamic",
    ):
        op = load_op(name)
        assert [stage.op for stage in split(op, frozenset({"w"}))] == [op]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ("dtype: e4m3, layout: [K, M], grid: per_tensor", "dtype: f32, layout: [M, N]"),
        ("dtype: f16, layout: [..., K], compute: i8", "dtype: i8, layout: [N, ...], grid: {dynamic: true}"),
    ],
)
def test_constant_weights_in_a_format_stay_packed_whatever_surrounds_them(x, y):
    op = op_from(spec_text("contraction", y, x=x, w="format: q4_k, layout: [N, K]"))
    assert [stage.op.kind for stage in split(op, frozenset({"w"})) if stage.op.format] == ["contraction"]


def test_several_outputs_share_one_sum():
    text = spec_text(
        "matmul", "dtype: f32, layout: [M, N]", "{y: acc, z: relu(y)}", x=ROWS, w="dtype: f32, layout: [N, K]"
    )
    op = op_from(text.replace("fusion", "  z: {dtype: bf16, layout: [N, M]}\nfusion"))
    assert [stage.op.kind for stage in split(op, frozenset())] == ["contraction", "map", "map"]


@pytest.mark.parametrize("name", ["q8_0", "awq", "gptq", "nvfp4", "int8_row"])
def test_quantize_and_dequantize_take_leading_axes(name):
    fmt, values = kgen.load_format(name), normal(2, 3, 8, 256) * np.float32([1, 100])[:, None, None, None]
    decoded = fmt.dequantize(fmt.quantize(values))
    np.testing.assert_array_equal(decoded[1, 2], fmt.dequantize(fmt.quantize(values[1, 2])))
    op = op_from(spec_text("dequantize", "dtype: f32, layout: [..., K]", w=f"format: {name}, layout: [..., K]"))
    np.testing.assert_array_equal(dispatch(op, {"w": fmt.quantize(values)}, target="reference"), decoded)


def test_a_family_binds_every_input_that_lists_formats_and_travels_with_its_own(tmp_path):
    (tmp_path / "own.yaml").write_text("format: own\nweights: 4\nlayout:\n- d: f16\n- q: i8[4]\nvalue: d * q\n")
    inputs = {
        name: f"format: {formats}, layout: [M, K]" for name, formats in (("a", "any"), ("b", "own.yaml"), ("c", "any"))
    }
    path = tmp_path / "sum.yaml"
    path.write_text(spec_text("map", ROWS, "a + b - c * 2", **inputs).replace("test", "sum_{format}"))
    op, own = kgen.load_format("q4_0").op(str(path)), kgen.load_format(tmp_path / "own.yaml")
    (blocks, values), b = q4_0(3, 32), own.quantize(normal(3, 32))
    save(tmp_path / "layer.kgen", op, {"b": b, "c": blocks})
    (tmp_path / "own.yaml").unlink()
    y = dispatch(load(tmp_path / "layer.kgen"), {"a": blocks})
    np.testing.assert_allclose(y, own.dequantize(b) - values, atol=1e-6)


@pytest.mark.parametrize(
    ("w", "message"),
    [
        (np.zeros((3, 18), np.uint8), r"expected \[E, N, K\]"),
        (np.zeros((2, 3, 17), np.uint8), "not whole blocks of q4_0"),
        (np.zeros((2, 3, 36), np.uint8), "K is 64; x makes it 32"),
        (np.zeros((4, 3, 18), np.uint8), "E is 4; x makes it 2"),
    ],
)
@pytest.mark.parametrize("is_constant", [True, False])
def test_blocks_of_the_wrong_shape_are_named(w, message, is_constant):
    with pytest.raises(TensorError, match=message):
        layer = prepare(op_from(EXPERTS), {"w": w} if is_constant else {}, target="reference")
        dispatch(layer, {"x": normal(2, 1, 32)} | ({} if is_constant else {"w": w}))


def test_matrices_with_different_group_indices_are_refused():
    w = kgen.load_format("gptq", group=32).quantize(normal(2, 8, 64))
    w["g_idx"] = np.int32([[0] * 32 + [1] * 32, [0, 1] * 32])
    with pytest.raises(TensorError, match="differ in g_idx"):
        prepare(op_from(EXPERTS.replace("q4_0", "gptq(group=32)")), {"w": w}, target="reference")


@pytest.mark.parametrize(
    ("fusion", "message"),
    [
        ("{a: b + x, b: x}", "cannot read 'b'"),
        ("{a: x, b: '2'}", "must read x"),
        (f"{{a: {'+'.join(['x'] * 60)}, b: {'+'.join(['a'] * 60)}}}", "at most 2000 characters"),
    ],
    ids=["later", "constant", "too long"],
)
def test_bad_fusions_of_several_outputs(fusion, message):
    with pytest.raises(SpecError, match=message):
        op_from(spec_text("map", ROWS, fusion, x=ROWS).replace("  y:", f"  a: {{{ROWS}}}\n  b:"))


def test_errors_tell_values_from_bytes_and_blocks():
    with pytest.raises(TensorError, match=r"w decodes to the shape \[2, 3, 64\], so K is 64"):
        dispatch(op_from(EXPERTS), {"x": normal(2, 1, 32), "w": np.zeros((2, 3, 36), np.uint8)}, target="reference")
    with pytest.raises(TensorError, match=r"after its leading axes \[2\].*got float32 \[3, 32\]"):
        prepare(op_from(EXPERTS), {"w": normal(2, 3, 32)}, target="reference")
    op = op_from(spec_text("map", ROWS, x="dtype: i8, layout: [M, K], grid: {per: K, block: 8, symmetric: true}"))
    with pytest.raises(TensorError, match="K to be 3, which counts the blocks of 8 in K = 20"):
        dispatch(op, {"x": np.zeros((2, 20), np.int8), "x_scale": np.ones((2, 2))}, target="reference")


@pytest.mark.parametrize("target", ["reference", "c"])
def test_outputs_may_interleave_but_not_share_elements(target):
    op = op_from(spec_text("map", ROWS, "{a: x + 1, b: x * 2}", x=ROWS).replace("  y:", f"  a: {{{ROWS}}}\n  b:"))
    x, both = normal(3, 4), normal(3, 8)
    dispatch(op, {"x": x}, target=target, out=(both[:, :4], both[:, 4:]))
    np.testing.assert_array_equal(both, np.hstack([x + 1, x * 2]))
    with pytest.raises(TensorError, match="a and b in the same memory"):
        dispatch(op, {"x": x}, target=target, out=(both[:, :4], both[:, 3:7]))


def test_outputs_on_a_gpu_are_compared_by_their_addresses():
    def columns(first):
        return DeviceArray(4096 + 4 * first, np.dtype(np.float32), (3, 4), strides=(32, 4), device=0, owner=None)

    assert share_elements(columns(0), columns(3)) and not share_elements(columns(0), columns(4))


def test_a_build_has_the_kernels_for_either_operand_as_the_constant():
    codes = "dtype: {}, layout: [B, {}, K], grid: per_tensor"
    op = op_from(
        spec_text("contraction", "dtype: f32, layout: [B, M, N]", a=codes.format("u8", "N"), b=codes.format("i8", "M"))
    )
    built = set(target_named("c").sources(op, "portable"))
    for name in "ab":
        [stage] = split(op, frozenset([name, f"{name}_scale", f"{name}_zero_point"]))
        assert stage.op.w.name == name and built >= set(IgemmFamily().sources(stage.op, "portable", False))
