"""The small floats of the MX family, and division by a tensor's scale."""

import pytest
from float_formats import float_format
from gpu_bench import Case

from kgen.ops.library import op_for_format


@pytest.mark.parametrize("name", ["fp6_e2m3", pytest.param("fp8_e5m2", marks=pytest.mark.slow)])
def test_small_floats_and_division(name, tmp_path):
    fmt = float_format(name, tmp_path)
    Case(op_for_format("dequantize_{format}", fmt), (1, 19, 96)).check()
    Case(op_for_format("linear_{format}", fmt), (3, 19, 96)).check()
