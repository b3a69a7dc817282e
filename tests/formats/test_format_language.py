"""What each part of the language means, and what a mistake in it is told."""

import numpy as np
import pytest
from format_samples import declare, write_format

import kgen

ONE = np.float16(1).tobytes()


@pytest.mark.parametrize(
    ("value", "layout", "data", "expected"),
    [
        ("q", ["q: u4[4]"], b"\x21\x43", [1, 2, 3, 4]),
        ("q", ["q: i4[4]"], b"\x87\x0f", [7, -8, -1, 0]),
        ("q", ["q: u6[4]"], (1 | 2 << 6 | 3 << 12 | 63 << 18).to_bytes(3, "little"), [1, 2, 3, 63]),
        ("q", ["q: u4[8] stripe 2"], b"\x20\x31\x64\x75", list(range(8))),
        ("a + 10 * b", ["a, b: (u6, u2)[2]"], b"\x45\xc1", [15, 31]),
        ("s * q", ["s: u4[2]", "q: u2[4]"], b"\xa1\x99", [1, 2, 10, 20]),
        ("concat(b, a)", ["a: u8[1]", "b: u8[2]"], b"\x01\x02\x03", [2, 3, 1]),
        ("(1 - 2 * n) * q", ["q, n: (u3, u1)[2]"], b"\xd3", [3, -5]),
        ("q", ["q: e2m1[4]"], b"\x71\xfb", [0.5, 6, -1.5, -6]),
        ("s * q", ["s: ue8m0", "q: u4[2]"], b"\x7d\x21", [0.25, 0.5]),
        ("s * q", ["s: bf16", "q: u4[2]"], b"\x40\xc0\x21", [-3, -6]),
        ("wrap(q + 1, 4)", ["q: u4[2]"], b"\xf3", [4, 0]),
        ("digits(q, 3, 5)", ["q: u8"], bytes([2 + 3 + 2 * 27]), [2, 1, 0, 2, 0]),
        ("q", ["q: trit[5]"], bytes([-(-(2 * 81 + 27 + 2) * 256 // 243)]), [2, 1, 0, 0, 2]),
        ("even_signs(s)", ["s: u3", "padding: u5"], b"\x01", [-1, 1, 1, -1]),
        ("f16(lo, hi) * q", ["hi: u8", "lo: u8", "q: u4[2]"], ONE[::-1] + b"\x21", [1, 2]),
    ],
)
def test_meaning(tmp_path, value, layout, data, expected):
    fmt = declare(tmp_path, value, *layout, weights=len(expected))
    assert fmt.dequantize(np.frombuffer(data, np.uint8)[None]).tolist() == [expected]


def test_a_table_of_vectors(tmp_path):
    fmt = declare(tmp_path, "t[q]", "q: u1[8]", weights=16, more="tables:\n  t: [[1, 2], [-3, 0.5]]\n")
    assert fmt.dequantize(np.uint8([[0b10]]))[0, :6].tolist() == [1, 2, -3, 0.5, 1, 2]


def test_a_field_per_row_is_stored_once_in_its_place(tmp_path):
    fmt = declare(tmp_path, "s * q + m", "s: u8 per row", "q: u4[2]", "m: i8 per row", weights=2)
    assert fmt.dequantize(np.uint8([[2, 0x21, 0x43, 0xFF]])).tolist() == [[1, 3, 5, 7]]


def test_parameters():
    by_keyword, by_text = kgen.load_format("nf4", group=128), kgen.load_format("nf4(group=128)")
    assert (by_keyword.name, by_keyword.weights, by_keyword.bits_per_weight) == ("nf4_group128", 128, 4.25)
    assert by_keyword.op() == by_text.op() != kgen.load_format("nf4").op()
    assert kgen.load_format("nf4", group=64).name == "nf4"


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("q4k", {}, "unknown format 'q4k'. Did you mean 'q4_k'"),
        ("gptq", {"group_size": 64}, "no parameter 'group_size'. Did you mean 'group'"),
        ("gptq", {"group": -1}, "group.*'-1'"),
        ("gptq", {"relative_to": 1}, "no parameter 'relative_to'"),
        ("gptq(64)", {}, r"name\(parameter=value"),
        ("missing.yaml", {}, "missing.yaml: no such format file"),
        (None, {}, "name or path"),
    ],
)
def test_bad_request(name, parameters, message):
    with pytest.raises(kgen.KgenError, match=message):
        kgen.load_format(name, **parameters)


@pytest.mark.parametrize(
    ("value", "layout", "named"),
    [
        ("d * (a * q + b * r)", ["d: f16", "a: f16", "b: f16", "q: u4[32]", "r: u4[32]"], "a * q + b * r"),
        ("d * (lo + 256 * hi)", ["d: f16", "lo: u8[32]", "hi: u2[32]"], "lo + 256 * hi"),
        ("d * s * q", ["d: f16", "s: f16[32]", "q: u4[32]"], "s"),
    ],
)
def test_a_value_that_does_not_reduce_names_the_subexpression(tmp_path, value, layout, named):
    with pytest.raises(kgen.KgenError) as error:
        declare(tmp_path, value, *layout)
    assert f"mine.yaml:{4 + len(layout)}: value: `{named}` does not reduce" in str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "place", "fix"),
    [
        ("weights:", "weight:", ":2: weight:", "Did you mean 'weights'"),
        ("weights: 32", "weights: 0", ":2: weights:", "from 1 to 65536"),
        ("weights: 32", "weights: $group", ":2: weights:", "parameters"),
        ("weights: 32", "weights: 64", ":6: value:", "u4[64]"),
        ("format: mine", "format: a*/b", ":1: format:", "letters, digits and _"),
        ("  - ", "  ", ":3: layout:", "Start each line with `- `"),
        ("d: f16", "d: fp16", ":4: layout[0].d:", "Did you mean 'f16'"),
        ("d: f16", "d: u3", ":3: layout:", "padding: u5"),
        ("d: f16", "q: f16", ":5: layout[1].q:", "Rename one"),
        ("d: f16", "d, e: f16", ":4: layout[0].d, e:", "(u6, u2)[4]"),
        ("d: f16", "d: f16[3]", ":6: value:", "do not cover 32 weights"),
        ("d: f16", "d: f16 transposed", ":4: layout[0].d:", "storage: split"),
        ("u4[32]", "u4[32] stripe 5", ":5: layout[1].q:", "not a multiple of 10"),
        ("u4[32]", "u3[32] stripe 4", ":5: layout[1].q:", "1, 2, 4 or 8 bits"),
        ("u4[32]", "u4[32] striped", ":5: layout[1].q:", "stripe S"),
        ("u4[32]", "u4[999999999]", ":5: layout[1].q:", "from 1 to 65536"),
        ("d * q", "dd * q", ":6: value:", "Did you mean 'd'"),
        ("d * q", "q / d", ":6: value:", "Multiply instead"),
        ("d * q", "d * t[q]", ":6: value:", "unknown table 't'"),
        ("d * q", "d * t[q]\ntables: {t: [1, 2]}", ":6: value:", "must be 0 to 1"),
        ("d * q", "d * abs(q)", ":6: value:", "unknown function 'abs'"),
        ("d * q", "__import__('os').getcwd()", ":6: value:", ""),
        ("d * q", "d * q\ntables: {t: [[1, 2], [3]]}", ":7: tables.t[1]:", "the first has 2"),
        ("d * q", "d * q\nlet: {a: a + 1}", ":7: let.a:", "unknown name 'a'"),
        ("value: d * q", "", ":1:", "'value' is missing"),
    ],
)
def test_a_bad_spec_names_its_file_line_key_and_fix(tmp_path, old, new, place, fix):
    path = write_format(tmp_path, "d * q", "d: f16", "q: u4[32]")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(kgen.KgenError) as error:
        kgen.load_format(path)
    assert f"{path}{place}" in str(error.value) and fix in str(error.value)


def test_lets_that_double_are_refused_before_they_grow(tmp_path):
    lets = "let:\n  a0: q\n" + "".join(f"  a{i + 1}: a{i} + a{i}\n" for i in range(60))
    with pytest.raises(kgen.KgenError, match="500 parts"):
        declare(tmp_path, "a60", "q: u4[32]", more=lets)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("---\n" + text.replace("u4[32]", '"u4 [ 32 ]"').replace("d * q", ">\n  d *\n  q")).encode(),
    ],
)
def test_how_a_spec_is_saved_does_not_matter(tmp_path, saved):
    path = write_format(tmp_path, "d * q", "d: f16", "q: u4[32]")
    (tmp_path / "saved.yaml").write_bytes(saved(path.read_text()))
    assert kgen.load_format(tmp_path / "saved.yaml").op() == kgen.load_format(path).op()
