"""The model catches faults that are planted in a kernel or its glue."""

import numpy as np
import pytest
from on_model import TARGET, faults

import kgen
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch
from kgen.runtime.tpc import libraries


def run_with(monkeypatch, name, old, new):
    op = load_op(name)
    texts = libraries.op_files(op)
    changed = {path: text.replace(old, new) for path, text in texts.items()}
    assert changed != texts
    monkeypatch.setattr(libraries, "op_library", lambda _: libraries.OpLibrary(op.name, changed))
    return faults(op, sample_inputs(op, (5, 600, 64 if op.yaml_kind != "elementwise" else 1)))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("dequantize_u8", "SW_LINEAR", "0"),
        ("quantize_u8", " | SW_LINEAR", ""),
        ("dequantize_e4m3", ", SW_UNPACK | SW_UNPCK_8_TO_32", ""),
        (
            "dequantize_q4_1",
            "v_convert_u8_to_f32_all_b(as_uchar256(codes))",
            "convert_uchar256_to_float256(as_uchar256(codes), SW_LINEAR)",
        ),
    ],
)
def test_swapping_interleaved_and_linear_order_is_caught(monkeypatch, name, old, new):
    [fault] = run_with(monkeypatch, name, old, new).values()
    assert "elements are wrong" in fault


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{F32, {{N, 0, 256, 256}", "{F32, {{N, 0, 256, 255}", "outside its access pattern"),
        ("row = first[1];", "row = 0;", "outside its access pattern"),
        ("row < end[1]; row++", "row < first[1] + 1; row++", "never stored"),
        ("place(column + 64, row, batch), ", "place(column + 63, row, batch), ", "stored twice"),
        ("t_y_scale, place(0, 0, batch)", "t_y_scale, place(0, 0, first[1] * 0 + 1)", "is unconfirmed"),
        ("t_y_scale, place(0, 0, batch))", "t_y_scale, place(0, 0, batch)); int unused", "unused"),
        ("127.0f", "float(127 - first[1])", "how the index space is split"),
        ("-128.0f", "-300.0f", "cannot hold it is unconfirmed"),
    ],
)
def test_a_planted_fault_is_named(monkeypatch, old, new, message):
    with pytest.raises(kgen.KgenError, match=message):
        run_with(monkeypatch, "dequantize_i8" if "stored" in message else "quantize_i8", old, new)


def test_a_result_that_depends_on_subnormals_is_refused():
    tensors = {"x": np.int8([[1, 2]]), "x_scale": 2.0**-140, "x_zero_point": 0}
    with pytest.raises(kgen.KgenError, match="subnormal"):
        dispatch("dequantize_i8", tensors, target=TARGET)


def test_a_subnormal_is_refused_only_where_it_matters():
    op = load_op("linear_q4_1")
    arrays = sample_inputs(op, (2, 5, 32))
    arrays["x"][0, 0] = 2.0**-140
    assert faults(op, arrays) == {}
    arrays["x"][0] = 2.0**-130
    for route in ("one_row", "matrix_engine"):
        with pytest.raises(kgen.KgenError, match="subnormal"):
            faults(op, arrays, only=route)
