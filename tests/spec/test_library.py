import shutil
from pathlib import Path

import pytest

from kgen.errors import SpecError
from kgen.ops.library import is_built_in, list_specs, load_op, load_ops, op_for_format, op_names
from kgen.spec.format import read_format

ROOT = Path(__file__).parents[2]


@pytest.fixture
def own(tmp_path):
    return Path(shutil.copytree(ROOT / "examples", tmp_path / "my specs"))


def test_every_format_has_three_ops_and_each_loads_by_its_name():
    ops = {op.name: op for op in load_ops(ROOT / "specs", *(ROOT / "specs/ops").glob("*_F*"))}
    assert sorted(ops) == sorted(op_names())
    for name in list_specs("format"):
        assert {f"linear_{name}", f"linear_{name}_a8", f"dequantize_{name}"} <= set(ops)
    assert all(load_op(name) == op and is_built_in(op) for name, op in ops.items())


def test_a_format_in_kgen_path_gets_the_standard_ops(own, monkeypatch):
    (own / "broken.yaml").write_text("op: [")
    monkeypatch.setenv("KGEN_PATH", str(own))
    op = load_op("linear_my_format_a8")
    assert (op.format.name, op.x.compute_block, is_built_in(op)) == ("my_format", 64, False)
    assert op == op_for_format("linear_{format}_a8", read_format(own / "my_format.yaml"))
    assert load_op("ffn_up").format == op.format
    with pytest.raises(SpecError, match=r"broken\.yaml:.*not valid YAML"):
        load_op("broken")


def test_nothing_comes_from_the_current_folder_unless_it_is_named(own, monkeypatch):
    monkeypatch.chdir(own)
    monkeypatch.setenv("KGEN_PATH", ":")
    with pytest.raises(SpecError, match="unknown op 'ffn_up'"):
        load_op("ffn_up")
    assert load_op("ffn_up.yaml").name == "ffn_up"


def test_an_op_is_kept_until_its_file_or_its_format_changes(own):
    path, weights = own / "ffn_up.yaml", own / "my_format.yaml"
    first = load_op(path)
    assert load_op(str(path)) is first
    path.write_text(path.read_text().replace("silu", "sigmoid"))
    assert str(load_op(path).fusion) == "sigmoid(acc + bias)"
    weights.write_text(weights.read_text().replace("- 16", "- 8"))
    assert load_op(path).format != first.format


def test_kgen_path_comes_before_built_in_ops(own, monkeypatch):
    monkeypatch.setenv("KGEN_PATH", str(own))
    assert is_built_in(load_op("linear_q4_k"))
    (own / "mine.yml").write_text((own / "ffn_up.yaml").read_text().replace("ffn_up", "linear_q4_k"))
    assert load_op("linear_q4_k").format.name == "my_format"


def test_a_family_over_listed_formats(own, monkeypatch):
    path = own / "ffn_up.yaml"
    path.write_text(
        path.read_text().replace("ffn_up", "up_{format}").replace("my_format.yaml", "[q8_0, my_format.yaml]")
    )
    assert [op.name for op in load_ops(path)] == ["up_q8_0", "up_my_format"]
    with pytest.raises(SpecError, match="family"):
        load_op(path)
    monkeypatch.setenv("KGEN_PATH", str(own))
    assert load_op("up_my_format").format.weights == 64
    with pytest.raises(SpecError, match="unknown op"):
        load_op("up_q4_k")


def test_a_folder_gives_its_ops_and_those_of_its_formats(own):
    (own / "._ffn_up.yaml").write_bytes(b"\0\5\26\7")
    names = {op.name for op in load_ops(own)}
    examples = {"ffn_up", "residual_gelu", "qkv", "experts_gated", "experts_down"}
    assert names == {*examples, "linear_my_format", "linear_my_format_a8", "dequantize_my_format"}


def test_two_different_ops_may_not_share_a_name(own):
    (own / "copy.yaml").write_text((own / "ffn_up.yaml").read_text().replace("silu", "relu"))
    with pytest.raises(SpecError, match=r"ffn_up\.yaml: the op ffn_up is also declared, differently, by .*copy"):
        load_ops(own)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("linear_q4k_a8", "Did you mean 'linear_q4_k_a8'"),
        ("gone/op.yaml", "no such op file"),
        ("nul\0.yaml", "cannot be the path"),
        (ROOT / "specs/formats/q4_k.yaml", "this is a format spec"),
        (None, "expected the name or path"),
    ],
)
def test_an_op_that_is_not_there(name, message):
    with pytest.raises(SpecError, match=message):
        load_op(name)


def test_a_folder_has_the_shipped_families_of_language_models_in_one_format():
    def experts(path):
        return [op.name for op in load_ops(path) if op.name.startswith("experts_q") and not op.name.endswith("a8")]

    assert experts(ROOT / "specs") == ["experts_q8_0"]
    assert {"experts_q4_k", "experts_q8_0"} < set(experts(ROOT / "specs/ops/experts_F.yaml"))
