import codecs
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen.errors import SpecError
from kgen.spec.document import MAX_BYTES, read_document
from kgen.spec.expr import Binary, Call, Lookup, Name, Number
from kgen.spec.parse import parse_expression

CLEAN = "op: a\nlist:\n  - 1\n  - {k: v}\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "spec.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # 量化 — квант\n"),
        CLEAN.replace("\n", "\t# note\n"),
        CLEAN.rstrip(),
        f"---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        f"version: 1\n{CLEAN}",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content).data == {"op": "a", "list": [1, {"k": "v"}]}


def test_scalars_follow_yaml_1_2(read):
    data = read("N: [N, y, no, on, 1e-3, 010, 0x10, -2.5, true, '1', 12:30, ~]\n1: 2").data
    assert data == {"N": ["N", "y", "no", "on", 0.001, 10, 16, -2.5, True, "1", "12:30", None], "1": 2}


def test_aliases_and_merges(read):
    assert read("a: &t {x: 1, y: 2}\nb: {<<: *t, y: 3}\nc: *t").data["b"] == {"x": 1, "y": 3}


def test_an_error_names_the_line_of_the_nearest_key(read):
    assert str(read(CLEAN).error(("list", 1, "gone"), "why")).endswith("spec.yaml:4: list[1].gone: why")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3", ":3: a: duplicate key, first given on line 1"),
        ("a:\n\tb: 1", ":2: this line is indented with a tab"),
        ("```yaml\na: 1\n```", ":1: this line is a Markdown fence"),
        ("a:\xa01\nb: 2", ":1: this line has a no-break space"),
        ("a: 1\nb:2\nc: 3", ":2: this line needs a space after its colon"),
        ("a: [1, 2\nb: 3", "not valid YAML"),
        ("a: 1\n# caf\xe9 x\n".encode("latin-1"), ":2: not text .* UTF-8"),
        ("", "a spec is a list of"),
        ("a: 1\n---\nb: 2", "second document"),
        ("a: !!python/object/apply:os.system [x]", "YAML tags"),
        ("a: &r [*r]", "no finished anchor"),
        ("? [a]\n: 1", "a key must be plain text"),
        ("version: 2", "reads version 1, not 2"),
    ],
)
def test_the_cause_is_named(read, content, message):
    with pytest.raises(SpecError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * MAX_BYTES + "\n", "at most"),
        ("a: " + "[" * 100_000, "levels deep|nesting depth"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "levels deep"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)), "aliases expanded"),
    ],
    ids=["size", "depth", "depth by aliases", "aliases"],
)
def test_limits_refuse_quickly(read, content, message):
    start = time.process_time()
    with pytest.raises(SpecError, match=message):
        read(content)
    assert time.process_time() - start < 1


def test_an_expression_becomes_a_tree():
    negated = Binary("*", Number(-1), Lookup("t", Name("q")))
    assert parse_expression(" -t[q] +\n f(1e-3, -2)") == Binary("+", negated, Call("f", (Number(0.001), Number(-2))))


@pytest.mark.parametrize(
    "text",
    [
        *("", "a +", "a ** 2", "a.b", "__import__('os')", "f(a=1)", "f(*a)", "a if b else c", "True", "1j", "t[1:2]"),
        *("1e999", "9" * 400, "a \u2212 b", "a # b", "(" * 900 + "a" + ")" * 900, "-" * 1500 + "a", "a+" * 2000 + "a"),
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused(text):
    with pytest.raises(SpecError):
        parse_expression(text)


@settings(max_examples=300)
@given(st.text("ab1.e+-*/()[], ", max_size=12))
def test_an_expression_reads_back_from_its_text(text):
    try:
        tree = parse_expression(text)
    except SpecError:
        return
    assert parse_expression(str(tree)) == tree


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ("op: a\nfusion:\n", "2: fusion"),
        ("op: a\nfusion:  # relu(acc)\nkind: map\n", "2: fusion"),
        ("x:\n  grid:\n  per: N\n", "2: x.grid"),
        ("x: {dtype: i8, grid}\n", "1: x.grid"),
    ],
)
def test_a_key_with_no_value_is_refused(read, content, place):
    with pytest.raises(SpecError, match=f"{place}: this key has no value"):
        read(content)
