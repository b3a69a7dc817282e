"""What quantized programs are lowered to."""

from dataclasses import replace

import numpy as np
import pytest
from bench_stablehlo import twins
from header_programs import AS_C, HeaderProgram
from ml_dtypes import float8_e4m3fn
from stablehlo_kit import FORMS, assert_same, codes, constant, interpreted, one_op, program, quant, ran, saved, tensor

import kgen


def steps(model):
    compiled = kgen.compile(model, target="reference")
    return compiled.plan({name: port.shape for name, port in compiled.inputs.items()}).program.steps


@pytest.mark.parametrize("through_i32", [False, True])
@pytest.mark.parametrize("shapes", [((5, 40), (40, 24)), ((2, 6, 6, 8), (3, 3, 8, 16))])
def test_a_product_is_the_op_of_its_onnx_twin(tmp_path, shapes, through_i32):
    text, proto, x = twins(*shapes, through_i32)
    [ours], [theirs] = steps(path := saved(tmp_path, text)), steps(proto)
    # The one difference is that StableHLO adds the zero point before it rounds.
    output = replace(ours.op.output, encoding=replace(ours.op.output.grid, zero_point_first=False))
    assert (ours.layer.precision, replace(ours.op, outputs=(output,))) == ("int8", theirs.op)
    assert_same(ran(path, x), ran(proto, x))


@pytest.mark.parametrize("ending", ["sums", "bytes", "both"])
def test_a_bias_and_a_relu_on_the_accumulator_join_its_layer(tmp_path, ending):
    rng = np.random.default_rng(0)
    x, w, sums = tensor((3, 8), quant(0.5, 3)), tensor((8, 4), quant(0.25)), tensor((3, 4), quant(0.125, 0, "i32"))
    small = tensor((3, 4), quant(32, -100))
    lines = [
        constant("w", codes(rng, (8, 4)), w),
        constant("b", rng.integers(-999, 999, (3, 4), np.int32), sums, "i32"),
        f"%zero = stablehlo.constant() {{value = dense<0> : tensor<3x4xi32>}} : () -> {sums}",
        f"%0 = stablehlo.dot_general %a0, %w, contracting_dims = [1] x [0] : ({x}, {w}) -> {sums}",
        f"%1 = stablehlo.add %0, %b : {sums}",
        f"%sums = stablehlo.maximum %1, %zero : {sums}",
        f"%bytes = stablehlo.uniform_quantize %sums : ({sums}) -> {small}",
        f"%again = stablehlo.uniform_quantize %bytes : ({small}) -> {sums}",
        f"%both = stablehlo.subtract %again, %sums : {sums}",
    ]
    text = program([x], lines, small if ending == "bytes" else sums).replace(f"%{ending}", "%y")
    path, given = saved(tmp_path, text), codes(rng, (3, 8))
    for form in FORMS:
        assert_same(ran(kgen.decompose(path, form), given), interpreted(text, given))
    assert [step.layer.precision for step in steps(path)][: 1 if ending == "both" else None] == ["int8"]


def test_plain_bytes_are_multiplied_as_they_are(tmp_path):
    dot = "stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [0]"
    for element, dtype, result, precision in (
        ("i8", np.int8, "i32", "int8"),
        ("f8E4M3FN", float8_e4m3fn, "f32", "fp8"),
    ):
        path = saved(tmp_path, one_op(dot, *[tensor((2, 2), element)] * 2, tensor((2, 2), result)))
        x = np.array([[1, -2], [3, 14]])
        assert [step.layer.precision for step in steps(path)] == [precision]
        assert ran(path, x.astype(dtype), x.astype(dtype)).tolist() == (x @ x).tolist()


def test_a_header_computes_what_the_interpreter_does(tmp_path):
    text, _, x = twins((1, 5, 5, 8), (3, 3, 8, 16), through_i32=True)
    header = HeaderProgram(saved(tmp_path, text), {"arg0": x}, tmp_path / "header")
    header.build(("cc", *AS_C))
    assert_same(header.run({"arg0": x}, ())["result0"], interpreted(text, x))
