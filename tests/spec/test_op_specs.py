import random
import re
from pathlib import Path

import pytest
import yaml
from op_specs import elementwise, matmul, op_from, spec_text

from kgen.errors import SpecError
from kgen.ir.axes import matrix_form
from kgen.ir.epilogue import epilogue
from kgen.ops.library import load_op, load_ops
from kgen.ops.reader import make_op
from kgen.ops.writer import op_text
from kgen.spec.dtypes import BF16, F16, F32

ROOT = Path(__file__).parents[2]
W8A8 = (ROOT / "specs/ops/linear_w8a8.yaml").read_text()
FLOAT = spec_text(
    "matmul", "dtype: x, layout: [M, N]", x="dtype: [f32, f16], layout: [M, K]", w="format: q4_k, layout: [N, K]"
)


def test_linear_w8a8_takes_the_tensors_of_its_grids():
    slots = {slot.name: (str(slot.dtype), slot.layout) for slot in load_op("linear_w8a8").input_slots}
    assert slots == {
        "x": ("u8", ("M", "K")),
        "x_scale": ("f32", ()),
        "x_zero_point": ("u8", ()),
        "w": ("i8", ("N", "K")),
        "w_scale": ("f32", ("N",)),
        "bias": ("i32", ("N",)),
        "y_scale": ("f32", ()),
        "y_zero_point": ("u8", ()),
    }


def test_axis_names_and_dtype_aliases_change_nothing():
    renamed = re.sub(r"\b[MNK]\b", lambda axis: {"M": "K", "N": "out", "K": "N"}[axis[0]], W8A8)
    assert op_from(renamed.replace("u8", "UInt8").replace("i32", "int32")) == load_op("linear_w8a8")


def test_roles_follow_from_layouts():
    op = op_from(
        spec_text(
            "matmul",
            "dtype: f32, layout: [t, c]",
            "acc * gain + skip",
            gain="dtype: f32, layout: []",
            kernel="dtype: i8, layout: [d, c], grid: {per: c}",
            skip="dtype: f16, layout: [c, t]",
            tokens="dtype: u8, layout: [t, d], grid: {per: t}",
        )
    )
    layouts = [("tokens", "MK"), ("kernel", "KN"), ("gain", ""), ("skip", "NM")]
    assert [(t.name, "".join(t.layout)) for t in op.inputs] == layouts
    assert ["".join(t.layout) for t in matrix_form(op).inputs] == ["MK", "NK", "", "MN"]
    assert (op.x.grid.axes, op.w.grid.axes) == (("M",), ("N",))


@pytest.mark.parametrize("name", ["conv2d_w8a8", "matmul_u8", "embedding_i8", "layer_norm_u8", "linear_w8a8_fixed"])
def test_the_order_of_the_inputs_does_not_give_them_their_roles(name):
    spec = yaml.safe_load((ROOT / f"specs/ops/{name}.yaml").read_text())
    op, shipped = make_op(spec | {"inputs": dict(reversed(spec["inputs"].items()))}), load_op(name)
    assert (op.x, op.w, op.fusion, set(op.extras)) == (shipped.x, shipped.w, shipped.fusion, set(shipped.extras))


def test_types_follow_x():
    op = load_op("linear_q8_0")
    assert op.x.choices == (F32, F16, BF16)
    assert op.with_x_dtype(BF16).output.dtype == BF16


@pytest.mark.parametrize(("weights", "block"), [(8, 32), (24, 48), (32, 32), (96, 96), (256, 256), (600, 200)])
def test_the_default_compute_block_fits_the_format(tmp_path, weights, block):
    path = tmp_path / "f.yaml"
    path.write_text(f"format: f\nweights: {weights}\nlayout:\n- d: f16\n- q: i8[{weights}]\nvalue: d * q\n")
    assert matmul("dtype: f32, compute: i8", f"format: {path}", "dtype: f32").x.compute_block == block


@pytest.mark.parametrize(
    ("dtype", "keys", "expected"),
    [
        ("i8", "narrow: true", (-127, 127)),
        ("u8", "narrow: true", (0, 254)),
        ("i8", "bits: 4", (-8, 7)),
        ("u16", "bits: 10", (0, 1023)),
        ("u8", "range: [3, 200]", (3, 200)),
        ("e4m3", "", (-448, 448)),
    ],
)
def test_code_ranges(dtype, keys, expected):
    grid = elementwise(f"dtype: {dtype}, grid: {{{keys}}}").output.grid
    assert (grid.low, grid.high) == expected


def test_launch_narrows_settings():
    op = op_from(W8A8 + "launch:\n  cuda: {tile_m: [64, 128], stages: 3}\n")
    assert [op.allowed("cuda", setting) for setting in ("tile_m", "stages", "tile_n")] == [(64, 128), (3,), None]
    assert op_from(op_text(op)) == op


def test_every_op_reads_back_from_its_text():
    ops = [op for op in load_ops(ROOT / "specs/ops") if not op.format or op.format.name == "q8_0"]
    ops += [load_op(ROOT / "examples/residual_gelu.yaml"), load_op("linear_gptq(group=64)_a8")]
    ops.append(elementwise("dtype: u8, grid: {bits: 4, rounding: floor, zero_point: before_rounding}", "-x - (x - 2)"))
    for op in ops:
        assert op_from(op_text(op)) == op


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (W8A8, "fusion", "fuson", r":9: fuson: unknown key 'fuson'. Did you mean 'fusion'\?"),
        (W8A8, "symmetric", "symetric", r":5: inputs.w.grid.symetric: .* Did you mean 'symmetric'\?"),
        (W8A8, "symmetric: true", "symmetric: yes", ":5: inputs.w.grid.symmetric: expected a valid boolean"),
        (W8A8, "matmul", "matmull", r":2: kind: .* Did you mean 'matmul'\?"),
        (W8A8, "kind: matmul\n", "", "the key 'kind' is missing"),
        (W8A8, "dtype: i8", "dtype: int4", ":5: inputs.w.dtype: unknown dtype 'int4'"),
        (W8A8, "dtype: i8, ", "", ":5: inputs.w: the key 'dtype' is missing"),
        (W8A8, "dtype: i8", "dtype: f32", "a grid is for integer or FP8 codes"),
        (W8A8, "dtype: i32", "dtype: i8", "accumulator's grid are i32"),
        (W8A8, "per_tensor", "per-tensor", r":4: inputs.x.grid: .* Did you mean 'per_tensor'\?"),
        (W8A8, "per: N", "per: K", "whose scales can follow the sum, has an accumulator grid"),
        (W8A8, "per: N", "per: [N, K], block: 32", "one length for each axis"),
        (W8A8, "y: {dtype: u8", "y: {format: q8_0, dtype: u8", "the format says how this tensor is stored"),
        (W8A8, "acc + bias", "{z: acc + bias}", "fusion.z: there is no output 'z'"),
        (W8A8, "per: N", "per: M", "no axis 'M'"),
        (W8A8, "per: N", "per: N, bits: 9", "1 to 8 bits"),
        (W8A8, "per: N", "per: N, range: [5, 1]", "within"),
        (W8A8, "per: N", "per: N, dynamic: true", "only an output, in float arithmetic"),
        (W8A8, "[N, K]", "[N, D]", "like the other operand, has no axis 'K'"),
        (W8A8, "layout: [N]", "layout: [K]", "inputs.bias.layout: the output has no axis 'K'"),
        (W8A8, "[M, N]", "[B, M, N]", "an operand has no axis 'B'"),
        (W8A8, "acc + bias", "acc + bais", r":9: fusion: .* Did you mean 'bias'\?"),
        (W8A8, "acc + bias", "acc + x", "cannot read 'x'"),
        (W8A8, "acc + bias", "acc", ":6: inputs.bias: nothing reads this input"),
        (W8A8, "acc + bias", "bias", "must read acc"),
        (W8A8, "acc + bias", "rellu(acc + bias)", r"Did you mean 'relu'\?"),
        (W8A8, "acc + bias", "clip(acc + bias, 0)", "clip takes 3 arguments, not 2"),
        (W8A8, "acc + bias", "acc + bias[0]", "no indexing"),
        (W8A8, "acc + bias", "acc ^ bias", ":9: fusion: 'acc . bias' is not allowed"),
        (W8A8, "  bias:", "  x_scale:", "taken by part of the grid of x"),
        (W8A8, "  y:", "  x:", "taken by an input"),
        (W8A8, "  bias:", "  biás:", ":6: inputs.biás: .*ASCII"),
        (W8A8, "linear_w8a8", "../up", ":1: op: .*cannot be a name"),
        (W8A8, "linear_w8a8", "a_{format}", "no tensor has a `format`"),
        (W8A8, "fusion", "launch: {cuda: {tile_k: 1}}\nfusion", "launch.cuda.tile_k: unknown setting"),
        (W8A8, "fusion", "launch: {gpu: {}}\nfusion", "no settings for 'gpu'"),
        (W8A8, "fusion", "launch: {cuda: {stages: [0]}}\nfusion", "greater than 0"),
        (W8A8, "[M, K]", "[M, K], compute: i8", "`compute` is for"),
        (FLOAT, "q4_k", "q4k", r":5: inputs.w.format: unknown format 'q4k'. Did you mean 'q4_k'\?"),
        (FLOAT, "q4_k", "gone.yaml", "no such format file"),
        (FLOAT, "q4_k", "[q4_k, q8_0]", r"op: test_\{format\}"),
        (FLOAT, "q4_k", "q4_k, dtype: u8", "Remove `dtype`"),
        (FLOAT, "[f32, f16]", "[f32, i8]", "a list may hold"),
        (FLOAT, "[f32, f16]", "x", "unknown dtype 'x'"),
        (FLOAT, "dtype: x", "dtype: [f32, f16]", "only x may list types"),
        (FLOAT, "[M, K]", "[M, K], compute: f16", "can be quantized to i8, e4m3"),
        (FLOAT, "[M, K]", "[M, K], compute: {dtype: i8, block: 48}", "Use one of: 32, 64, 128, 256"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_spec_names_its_line_key_and_fix(text, old, new, message):
    assert old in text
    with pytest.raises(SpecError, match=message):
        op_from(text.replace(old, new, 1))


def test_a_spec_with_words_swapped_is_an_op_or_a_spec_error():
    texts = [path.read_text() for path in sorted(ROOT.glob("specs/ops/*.yaml")) if "_F" not in path.name] + [FLOAT]
    words = sorted({word for text in texts for word in re.findall(r"\w+", text)} | {"[]", "{}", "", "3", "dequantize"})
    rng, accepted = random.Random(0), 0
    for _ in range(1500):
        parts = re.split(r"(\w+)", rng.choice(texts))
        for _ in range(rng.choice([1, 1, 2])):
            parts[rng.randrange(1, len(parts), 2)] = rng.choice(words)
        try:
            op = op_from("".join(parts))
        except SpecError as error:
            assert re.search(r"op\.yaml:\d+: ", str(error))
            continue
        accepted += 1
        assert op_from(op_text(op)) == op
        assert op.is_decode or epilogue(op)
    assert accepted > 50


def test_reserved_words_as_names():
    whole = "dtype: f32, layout: [M, N]"
    op = op_from(spec_text("elementwise", whole, **{"in": whole}))
    assert op_from(op_text(op)) == op
    with pytest.raises(SpecError, match="'lambda' is a reserved word"):
        op_from(spec_text("elementwise", whole, "x * lambda", x=whole, **{"lambda": whole}))
    with pytest.raises(SpecError, match="the name u8 is taken by a dtype"):
        op_from(spec_text("elementwise", whole, u8=whole))
