"""The examples in the manual run as they are written."""

import re

import numpy as np
from commands import ROOT
from op_specs import op_from

from kgen.ops.library import load_op, load_ops


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_specs(tmp_path):
    whole, several, launch, family = blocks("specs.md", "yaml")
    for name, text in {"whole": whole, "launch": whole + launch, "family": family}.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    assert load_op(tmp_path / "whole.yaml") == load_op("linear_w8a8")
    assert load_op(tmp_path / "launch.yaml").allowed("cuda", "stages") == (3, 4)
    assert [slot.name for slot in op_from(several).output_slots] == ["h", "y", "y_scale"]
    assert [op_from(text).name for text in blocks("ops.md", "yaml")] == ["scores", "embedding_q4"]
    assert [op.name for op in load_ops(tmp_path / "family.yaml")] == ["gate_q4_k", "gate_q6_k"]


def test_the_python():
    [code], names = blocks("python.md", "python"), {}
    exec(code, names)
    exact = names["x"] @ names["kgen"].load_format("q4_k").dequantize(names["blocks"]).T
    assert np.linalg.norm(names["y"] - exact) < 0.01 * np.linalg.norm(exact)


def test_attention():
    [code], [spec], names = blocks("attention.md", "python"), blocks("attention.md", "yaml"), {}
    exec(code, names)
    assert np.linalg.norm(names["close"] - names["y"]) < 0.03 * np.linalg.norm(names["y"])
    assert op_from(spec).kind == "attention"
