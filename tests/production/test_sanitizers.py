"""A small part of what tools/sanitize.py runs."""

import pytest
import sanitize
from commands import ROOT

OVERRUN = """
import ctypes
import numpy as np
from kgen.emitters.source import Source
from kgen.toolchain.binaries import binary

source = Source(name="overrun", target="c", machine="portable", text="void overrun(float *y) { y[4000] = 1; }")
y = np.empty(4000, np.float32)
ctypes.CDLL(binary(source)).overrun(ctypes.c_void_p(y.ctypes.data))
"""


def needs(sanitizer):
    if not sanitize.library(sanitizer):
        pytest.skip(f"gcc has no {sanitizer} sanitizer here")


@pytest.mark.parametrize(
    ("sanitizer", "op", "isa", "shape"),
    [("address", "linear_w8a8", "portable", "7x13x67"), ("thread", "dequantize_i8", "portable", "M=67,N=3001")],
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
