"""A small part of what tools/sanitize.py runs."""

import pytest
import sanitize
from commands import ROOT

from kgen.toolchain import cc

OVERRUN = """
import numpy as np
from kgen.runtime import prepare

layer = prepare("dequantize_i8", {"x_scale": 1.0, "x_zero_point": 0}, target="c:portable")
x = np.zeros((9, 500), np.int8)
plan = layer._planned({"x": x})[2]
plan.run({"x": x, "y": np.empty(x.size - 1, np.float32)}, None)
"""


def needs(sanitizer):
    if not sanitize.library(sanitizer):
        pytest.skip(f"gcc has no {sanitizer} sanitizer here")


@pytest.mark.parametrize(
    ("sanitizer", "op", "isa", "shape"),
    [("address", "linear_w8a8", cc.host_isa(), "67x13x515"), ("thread", "dequantize_i8", "portable", "M=67,N=3001")],
)
def test_kernels_and_the_pool_are_clean(sanitizer, op, isa, shape):
    needs(sanitizer)
    arguments = [op, "--isa", isa, "--shape", shape, "--inside"]
    done = sanitize.under(sanitizer, [str(ROOT / "tools/sanitize.py"), *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_sanitizer_sees_one_element_too_many():
    needs("address")
    done = sanitize.under("address", ["-c", OVERRUN], capture_output=True, text=True)
    assert done.returncode and "AddressSanitizer" in done.stderr and "WRITE of size" in done.stderr
