"""Programs as users save them, and those that are refused."""

import re

import numpy as np
import pytest
from commands import ROOT
from commands import kgen as command
from stablehlo_kit import assert_same, codes, constant, one_op, program, quant, ran, saved, stablehlo, tensor

import kgen

X, W = np.int8([[1, 2], [3, 4]]), np.int8([[5, 6], [7, 8]])
DOT = "stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [0]"
CONV = "stablehlo.convolution(%a0, %a1) dim_numbers = [b, f]x[i, o]->[b, f], window = {}"
CONV += " {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"
Q, HALF = quant(0.5), "!quant.uniform<i8:f16, 0.5>"
ROWS, COLUMNS = (quant([0.5, 0.25], axis=axis) for axis in (0, 1))


def square(op, *elements):
    return one_op(op, *(tensor((2, 2), element) for element in elements))


NOT_TEXT = r'"\FF"'
TEXT = square(DOT, Q, Q, quant(0.25))


def refused(path):
    with pytest.raises(kgen.KgenError) as caught:
        kgen.compile(path, target="reference")
    assert str(caught.value).startswith(str(path))
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("windows.MLIR", f"// déjà vu (\n{TEXT}".replace("\n", "\r\n").encode("utf-8-sig")),
        ("named.mlir", f"module @jit_f {{\n{TEXT.replace('@main', '@forward')}\n}}".encode()),
        ("current.bin", stablehlo.serialize_portable_artifact_str(TEXT, stablehlo.get_current_version())),
        ("old.mlir", stablehlo.serialize_portable_artifact_str(TEXT, "0.18.0")),
    ],
    ids=["windows", "named", "current", "old"],
)
def test_text_and_bytecode(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert_same(ran(tmp_path / name, X, W), X @ W)


def test_scales_keep_every_digit_and_unsigned_codes_their_bits(tmp_path):
    scales = [1e-7, 123456789.0, 0.1]
    kind = tensor([3], quant(scales, [0, 1, 200], "u8", axis=0))
    lines = [
        constant("w", np.uint8([255, 2, 201]), kind),
        f"%y = stablehlo.uniform_dequantize %w : ({kind}) -> tensor<3xf32>",
    ]
    assert_same(ran(saved(tmp_path, program([], lines, tensor([3])))), np.float32(scales) * np.float32([255, 1, 1]))


@pytest.mark.parametrize(
    ("op", "elements", "label"),
    [
        (DOT, (Q, "f32", Q), "C14"),
        (DOT, (Q, quant(0.5, 1), Q), "C15"),
        (DOT, (Q, ROWS, Q), "C16"),
        (DOT, (quant(0.5, 0, "u8"), Q, Q), "C17"),
        (DOT, (quant(0.5, 0, "i16"), Q, Q), "C17"),
        (DOT, (Q, Q, HALF), "C18"),
        (DOT, (Q, Q, COLUMNS), "C19"),
        (DOT, ("f32", HALF, "f32"), "C20"),
        (CONV, (Q, Q, "f32"), "C28"),
        (CONV, (Q, ROWS, Q), "C29"),
        (CONV, (Q, COLUMNS, ROWS), "C30"),
        (CONV, (quant(0.5, 0, "u8"), Q, Q), "C31"),
        (CONV, (HALF, Q, Q), "C32"),
        (CONV, (Q, Q, COLUMNS), "C33"),
        (CONV, ("f16", Q, "f16"), "C34"),
        ("stablehlo.add %a0, %a1", (Q, "f32", Q), "C2"),
        ("stablehlo.add %a0, %a1", (Q, Q, quant(1, 0, "i32")), "C3"),
        ("stablehlo.add %a0, %a1", (ROWS, Q, COLUMNS), "C6"),
        ("stablehlo.reshape %a0", (Q, quant(0.25)), "C1"),
        ("stablehlo.uniform_quantize %a0", ("f32", HALF), "C2"),
        ("stablehlo.uniform_quantize %a0", ("f32", quant(1, 0, "i8<1:5>")), "C7"),
        ("stablehlo.uniform_quantize %a0", ("f32", quant([1, 2], axis=2)), "C12"),
        ("stablehlo.uniform_quantize %a0", ("f32", quant([1, 2, 3], axis=0)), "C13"),
    ],
)
def test_a_broken_constraint_is_named_with_its_line(tmp_path, op, elements, label):
    assert re.search(rf"line 2\b.*breaks constraint .*\b{label}\b", refused(saved(tmp_path, square(op, *elements))))


@pytest.mark.parametrize("location", ["loc(unknown)", 'loc("jit(f)/dot"(callsite("f.py":9:1 at #a)))', "loc(#a)"])
def test_a_line_is_the_file_s_own(tmp_path, location):
    text = square(DOT, Q, quant(0.5, 1), Q).replace("\nreturn", f" {location}\nreturn")
    assert ": line 3: breaks constraint C15" in refused(saved(tmp_path, f'#a = loc("f.py":7:1)\n{text}'))


def test_unsupported_ops_are_listed_together(tmp_path):
    kind = tensor([2], "i32")
    lines = [
        f"%0 = stablehlo.popcnt %a0 : {kind}",
        f"%1 = stablehlo.custom_call @mine(%0) {{backend_config = {NOT_TEXT}}} : ({kind}) -> {kind}",
        f'%2 = "tfl.relu"(%1) : ({kind}) -> {kind}',
        f"%3 = stablehlo.xor %a0, %a0 : {kind}",
        f"%y = stablehlo.popcnt %2 : {kind}",
    ]
    listed = refused(saved(tmp_path, program([kind], lines, kind))).split("\n  ")[1:]
    assert listed == [
        "stablehlo.popcnt (line 2, line 6)",
        "stablehlo.custom_call @mine (line 3)",
        "tfl.relu (line 4)",
    ]


def doubling(depth):
    calls = (
        f"func.func private @f{i}() {{ call @f{i + 1}() : () -> ()\n call @f{i + 1}() : () -> ()\n return }}"
        for i in range(depth)
    )
    main = TEXT.replace("\nreturn", "\ncall @f0() : () -> ()\nreturn")
    return "\n".join([main, *calls, f"func.func private @f{depth}() {{ return }}"])


BYTECODE = stablehlo.serialize_portable_artifact_str(TEXT, stablehlo.get_current_version())
DAMAGED = {
    "holds no function": b"",
    "line 3: ": TEXT.replace("return %y", "return %z").encode(),
    "C5": square(DOT, Q, quant(0), Q).encode(),
    "UTF-8": TEXT.encode("utf-16"),
    "damaged": BYTECODE[: len(BYTECODE) // 2],
    "is damaged": BYTECODE.replace(b"return", b"re\xffurn"),
    "no function @main, but a, b": (TEXT.replace("main", "a") + TEXT.replace("main", "b")).encode(),
    "several modules": f"module {{{TEXT}}}\n// -----\nmodule {{{TEXT}}}".encode(),
    "nested more than": b"module attributes {a.b = " + b"[" * 100_000,
    "calls recur": doubling(1).replace("@f1() :", "@f0() :").encode(),
    "more than 1000000 ops": doubling(40).encode(),
    "complex": square("stablehlo.negate %a0", "complex<f32>", "complex<f32>").encode(),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_refused(tmp_path, capfd, message):
    (tmp_path / "model.mlir").write_bytes(DAMAGED[message])
    assert message in refused(tmp_path / "model.mlir")
    assert capfd.readouterr() == ("", "")


def test_names_in_bytecode_need_not_be_text(tmp_path):
    (tmp_path / "model.mlirbc").write_bytes(BYTECODE.replace(b"main", b"m\xffin").replace(b"-\0", b"\xff\0"))
    assert_same(ran(tmp_path / "model.mlirbc", X, W), X @ W)


def test_an_open_size_stays_symbolic(tmp_path):
    text = one_op(DOT, tensor(("?", 2), Q), tensor((2, 2), Q), tensor(("?", 2), quant(0.25, 0, "i32")))
    model, plans = kgen.compile(saved(tmp_path, text), target="reference"), []
    for rows in (0, 1, 5):
        x = codes(np.random.default_rng(rows), (rows, 2))
        assert_same(model.run({"arg0": x, "arg1": W})["result0"], x.astype(np.int32) @ W)
        plans.append(model.plan({"arg0": x.shape, "arg1": W.shape}))
    assert len({plan.program for plan in plans}) == 1


def test_the_manual_s_example(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "stablehlo.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, re.search(r"```mlir\n(.*?)```", page, re.DOTALL)[1])
    for form, printed in re.findall(r"\$ kgen decompose model.mlir --to (\w+)\n(.*?)```", page, re.DOTALL):
        assert command("decompose", "model.mlir", "--to", form).out == printed
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert "dot(" in capsys.readouterr().out
    assert_same(names["again"], names["y"])
    assert "integer" in command("decompose", "model.mlir", "--to", "integr", status=1).err
