"""Activations in FP8 and FP4, and weights with scales in blocks, on every instruction set."""

import numpy as np
import pytest
from cpu_targets import EVERY_ISA, RUNNABLE, check, check_inputs
from op_specs import matmul
from random_formats import draw_format

from kgen.errors import SpecError
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import prepare
from kgen.spec.format import read_format
from kgen.tuning.workbench import as_given

BEST = RUNNABLE[0]
OTHERS_SLOW = [
    pytest.param(*isa.values, marks=[*isa.marks, *[pytest.mark.slow] * (isa.values != (BEST,))]) for isa in EVERY_ISA
]


def check_awkward(op, isa, shape):
    arrays = sample_inputs(op, shape, extreme=True)
    x = arrays["x"]
    x[0] = np.random.default_rng(0).integers(-24, 25, shape[2]) / 4
    x[2:4] *= np.float32([[1e-20], [1e20]])[: len(x[2:4])]
    x[4:5, 1], x[5:6, -1] = np.nan, np.inf
    check_inputs(op, isa, arrays)


@pytest.mark.parametrize("name", ["linear_nvfp4_a4", "linear_mxfp4_a4"])
@pytest.mark.parametrize("isa", OTHERS_SLOW)
def test_four_bit_activations(name, isa):
    check_awkward(load_op(name), isa, (19, 37, 320))
    if isa == BEST:
        check_awkward(load_op(name), isa, (1, 37, 64))


@pytest.mark.parametrize("isa", OTHERS_SLOW)
def test_linear_fp8_block(isa):
    for shape in [(19, 130, 300), (17, 8, 128), (20, 260, 7), *[(1, 129, 384)] * (isa == BEST)]:
        check(load_op("linear_fp8_block"), isa, shape)


def test_block_scaled_weights_take_a_byte_each_and_are_not_decoded_to_memory():
    op = load_op("linear_fp8_block")
    constants, tensors = as_given(op, sample_inputs(op, (1, 512, 1024)))
    layer = prepare(op, constants, target="c")
    assert layer.packed_bytes < 1.04 * 512 * 1024
    assert layer.workspace_bytes(tensors) < 512 * 1024 / 8


@pytest.mark.parametrize(
    ("compute", "w"),
    [
        ("e4m3", "dtype: e4m3, grid: {per: [N, K], block: [128, 128]}"),
        ("{dtype: e4m3, block: row}", "format: f8_e4m3"),
        pytest.param("i8", "dtype: i8, grid: {per: K, block: 64, symmetric: true}", marks=pytest.mark.slow),
        pytest.param("{dtype: e4m3, scale: ue8m0_up}", "dtype: f16", marks=pytest.mark.slow),
    ],
)
def test_float_activations_by_bytes(compute, w):
    check_awkward(matmul(f"dtype: f32, compute: {compute}", w, "dtype: f32"), BEST, (19, 130, 288))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_random_formats(seed, tmp_path):
    path = draw_format(seed, tmp_path)
    codes = ["e2m1, scale: e4m3", "e2m3, scale: ue8m0", "e5m2", "nvfp4", "e3m2, scale: ue8m0_up", "mxfp8"][seed]
    try:
        op = matmul(f"dtype: f32, compute: {{dtype: {codes}, block: 32}}", f"format: {path}", "dtype: f32")
    except SpecError:
        op = matmul(f"dtype: f32, compute: {{dtype: {codes}, block: row}}", f"format: {path}", "dtype: f32")
    check_awkward(op, BEST, (19, 21 + seed, read_format(path).weights * (3 + seed)))
