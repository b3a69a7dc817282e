"""The small floats of the MX family, in weights and activations, and division by a tensor's scale."""

import pytest
from float_formats import float_format
from gpu_bench import Case

from kgen.ops.library import load_op, op_for_format
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.tuning.workbench import as_given


@pytest.mark.parametrize("name", ["fp6_e2m3", pytest.param("fp8_e5m2", marks=pytest.mark.slow)])
def test_small_floats_and_division(name, tmp_path):
    fmt = float_format(name, tmp_path)
    Case(op_for_format("dequantize_{format}", fmt), (1, 19, 96)).check()
    Case(op_for_format("linear_{format}", fmt), (3, 19, 96)).check()


@pytest.mark.parametrize(
    "name",
    ["linear_nvfp4_a4", *(pytest.param(n, marks=pytest.mark.slow) for n in ("linear_mxfp4_a4", "linear_fp8_block"))],
)
def test_activations_in_small_floats(name):
    op = load_op(name)
    arrays = sample_inputs(op, (5, 130, 320), extreme=True)
    constants, tensors = as_given(op, arrays)
    assert mismatch(op, arrays, {"y": dispatch(prepare(op, constants, target="cuda"), tensors)}) is None
