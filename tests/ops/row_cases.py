"""Ops with row functions, scatters or outputs in a format, at ragged shapes. Each target's tests run them."""

import itertools

import numpy as np
from op_specs import op_from, spec_text

from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op, op_for_format
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs

LENGTHS = (1, 2, 7, 8, 18, 33, 64, 130, 300)
_WILD = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-42, 3e38, 65504, 1e7])

CACHE_WRITE = """
op: cache_write
kind: reduce
inputs:
  x: {dtype: bf16, layout: [B, T, H, D]}
  weight: {dtype: f32, layout: [D]}
  cos: {dtype: f16, layout: [T, R]}
  sin: {dtype: f32, layout: [T, R]}
  slots: {dtype: i32, layout: [B, T], indexes: S}
output:
  cache: {format: q4_1, layout: [H, S, D]}
over: D
fusion: hadamard(rope_interleaved(rms_norm(x, 1e-6) * weight, cos, sin), 32)
"""


def _reduce(y, fusion, **inputs):
    return op_from(spec_text("reduce", y, fusion, **inputs) + "over: D\n")


def _rotated_codes():
    """A prologue's work: the rows lie across x, and a reduction follows the rotation."""
    codes = "dtype: i8, layout: [T, D], grid: {per: T, dynamic: true}"
    return _reduce(codes, "hadamard(x, 4)", x="dtype: f16, layout: [D, T]")


def _least_integers():
    inputs = {"x": "dtype: i64, layout: [T, D]"}
    return op_from(
        spec_text("reduce", "dtype: i64, layout: [T, K]", "bottom_k(x)", **inputs) + "over: D\narithmetic: integer\n"
    )


def _sums_by_segment():
    ids = "dtype: i32, layout: [T], indexes: S"
    return _reduce("dtype: f32, layout: [S]", "y + sum(x)", x="dtype: f32, layout: [T, D]", ids=ids)


def _elements_to_fp8():
    """An index for each element, as in ONNX's ScatterElements."""
    inputs = {"x": "dtype: f32, layout: [T, C]", "ids": "dtype: i32, layout: [T, C], indexes: S"}
    return op_from(spec_text("map", "dtype: e4m3, layout: [S, C], grid: per_tensor", "max(x, y)", **inputs))


def _pairs(length):
    return sorted({0, length // 2, length // 3})


# For each case: its op, and the sizes to run it at. A "k" among them is the attribute.
CASES = {
    "rope": (lambda: load_op("rope"), [{"...": (3,), "H": 2, "D": d, "R": r} for d in LENGTHS for r in _pairs(d)]),
    "hadamard": (
        lambda: load_op("hadamard"),
        [{"...": (rows,), "D": 2**n} for n in (*range(11), 14) for rows in (1, 3)],
    ),
    "top_k": (lambda: load_op("top_k"), [{"...": (5,), "N": n, "k": k} for n in LENGTHS for k in {0, 1, n // 2, n}]),
    "route": (lambda: load_op("route_renormalized"), [{"...": (70,), "E": e, "k": k} for e, k in ((8, 2), (128, 9))]),
    "scatter_add": (
        lambda: load_op("scatter_add"),
        [{"...": row, "T": t, "S": s} for row in ((), (3,), (2, 70)) for t, s in ((0, 2), (1, 1), (70, 5), (9, 200))],
    ),
    "cache_write": (
        lambda: op_from(CACHE_WRITE),
        [{"B": b, "T": t, "H": 3, "D": d, "R": r, "S": 11} for b, t, d, r in ((1, 1, 32, 16), (2, 40, 96, 13))],
    ),
    "rotated_codes": (_rotated_codes, [{"T": t, "D": d} for t in (1, 20) for d in (4, 12, 260)]),
    "least_integers": (_least_integers, [{"T": 3, "D": d, "k": min(d, 5)} for d in (1, 9, 300)]),
    "sums_by_segment": (_sums_by_segment, [{"T": 50, "D": d, "S": 4} for d in (1, 9, 300)]),
    "elements_to_fp8": (_elements_to_fp8, [{"T": 40, "C": c, "S": 3} for c in (1, 9)]),
}
QUICK_CASES = ("cache_write", "top_k", "scatter_add")


def check_case(name, runner):
    """`runner(op, **attributes)` gives a function from a call's arrays to its outputs, by slot."""
    make, shapes = CASES[name]
    op = make()
    for seed, sizes in enumerate(shapes):
        given = {"k": sizes["k"]} if "k" in sizes else {}
        attributes = read_attributes(op, given)
        arrays = sample_inputs(op, sizes, attributes, seed)
        if name == "top_k":  # ties, and what has no order
            arrays["x"] = np.where(arrays["x"] > 1.2, np.resize(_WILD, arrays["x"].shape), arrays["x"].round(1))
        assert (fault := mismatch(op, arrays, runner(op, **given)(arrays), attributes)) is None, (sizes, fault)


def check_format(fmt, runner):
    """Ordinary rows of several sizes, rows of one sign or one value, and rows with values at the ends of float32."""
    op, rng = op_for_format("quantize_F", fmt), np.random.default_rng(0)
    run = runner(op)
    for k in {fmt.weights, 3 * fmt.weights, 2 * fmt.weights - fmt.k_multiple}:
        rows = [rng.standard_normal(k) * size for size in (1, 0.02, 300, 1e-6, 0)] + [rng.random(k), -np.ones(k)]
        rows += [
            np.where(np.arange(k) == place, value, rows[0]) for value, place in zip(_WILD, itertools.cycle((0, k - 1)))
        ]
        arrays = {"x": np.float32(rows)}
        assert (fault := mismatch(op, arrays, run(arrays))) is None, (k, fault)
