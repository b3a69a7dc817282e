"""Whatever users call their tensors, ops, formats and folders, it stays text in generated code and in paths."""

import numpy as np
import pytest
from commands import kgen
from layers import Sample
from op_specs import op_from, spec_text

from kgen.errors import SpecError
from kgen.runtime import dispatch

FORMAT = """
# */ #error a comment
format: void
weights: 32
layout:
  - double: f16
  - NULL: u4[32]
value: double * (NULL - 8)
"""
OP = """
op: main
kind: matmul
inputs:
  int: {dtype: f32, layout: [auto, long], compute: i8}
  float: {format: "f */ #error ??/f.yaml", layout: [case, long]}
  linux: {dtype: f32, layout: [case]}
  M: {dtype: i8, layout: [auto, case], grid: per_tensor}
  threadIdx: {dtype: f32, layout: [auto]}
  n: {dtype: f32, layout: []}
  x: {dtype: f32, layout: [case]}
output:
  sum: {dtype: f32, layout: [auto, case]}
fusion: acc + linux + M * threadIdx - n * x
"""


def test_keywords_macros_and_marks_compile_and_run(tmp_path):
    folder = tmp_path / "a */ b\n#error $(x) '\"{{ 量 }}\\"
    (folder / "f */ #error ??").mkdir(parents=True)
    (folder / "f */ #error ??/f.yaml").write_text(FORMAT)
    (spec := folder / "op.yaml").write_text(OP)
    out = kgen("build", spec, "-o", folder / "out", "-j", 1).out
    assert "Skipped" not in out
    sources = [path for suffix in ("c", "cu") for path in folder.rglob(f"*.{suffix}")]
    assert sources and not any("#error" in path.read_text() for path in sources)
    sample = Sample(spec)
    np.testing.assert_allclose(dispatch(sample.prepare(), sample.tensors), sample.expected, atol=1e-5)


@pytest.mark.parametrize("name", ["../up", "a*/b", "a\\nb", "a\\n", "a;b", "{{7*7}}", "-o", "_x", "é", "x" * 65, ""])
@pytest.mark.parametrize("place", ["op: test", "  x:", "  y:"])
def test_anything_but_a_plain_name_is_refused(name, place):
    text = spec_text("elementwise", "dtype: f32, layout: [M, N]", x="dtype: f32, layout: [M, N]")
    written = f'op: "{name}"' if place == "op: test" else f'  "{name}":'
    with pytest.raises(SpecError, match="cannot be a name"):
        op_from(text.replace(place, written))
