"""Block-scaled FP8 and FP4 activations in the C library."""

import pytest
from c_caller import Library
from commands import kgen
from test_c_library import Call, pytestmark  # noqa: F401

from kgen.ops.library import load_op

SHAPES = {
    "linear_fp8_block": [(37, 130, 300), (1, 260, 128), (20, 8, 0)],
    "linear_nvfp4_a4": [(37, 20, 192), (1, 9, 64)],
}


@pytest.mark.slow
def test_the_bits_are_pythons(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_NUM_THREADS", "3")
    kgen("build", *SHAPES, "-o", tmp_path / "build", "--target", "c", "-j", 1)
    library = Library(tmp_path / "build")
    for name, shapes in SHAPES.items():
        for shape in shapes:
            Call(library, load_op(name), shape).check()
