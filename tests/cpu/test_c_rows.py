"""Row functions, scatters and outputs in a format, on each instruction set."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from cpu_targets import RUNNABLE, prepared, run_guarded
from random_formats import draw_format
from row_cases import CASES, QUICK_CASES, check_case, check_format

from kgen.runtime import dispatch, prepare
from kgen.spec.format import read_format
from kgen.toolchain import cc

BEST = cc.host_isa()
OTHERS = [isa for isa in RUNNABLE if isa != BEST]


def runner(isa, op, **attributes):
    with mock.patch("cpu_targets.prepare", partial(prepare, **attributes)):
        return partial(run_guarded, prepared(op, {}, isa))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_CASES)) for name in CASES]
)
def test_a_case(name):
    check_case(name, partial(runner, BEST))


@pytest.mark.slow
@pytest.mark.parametrize("isa", OTHERS)
def test_what_moves_across_lanes_on_other_instruction_sets(isa):
    check_case("cache_write", partial(runner, isa))


@pytest.mark.parametrize(
    "name", ["q4_k", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tq1_0", "iq2_xxs", "nvfp4_modelopt"))]
)
def test_a_shipped_format_has_the_bytes_of_the_reference(name):
    check_format(read_format(name), partial(runner, BEST))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(8)])
def test_a_random_format_has_the_bytes_of_the_reference(seed, tmp_path):
    check_format(read_format(draw_format(seed, tmp_path)), partial(runner, RUNNABLE[seed % len(RUNNABLE)]))


def test_threads_keep_the_order_of_repeated_indices():
    rng, layer = np.random.default_rng(0), prepare("scatter_add", {})
    x, ids = rng.standard_normal((3000, 300), np.float32), rng.integers(0, 3, 3000)
    expected = np.zeros((3, 300), np.float32)
    np.add.at(expected, ids, x)
    tensors = {"x": x, "ids": ids, "y": np.zeros_like(expected)}
    for choice in layer.candidates(tensors):
        np.testing.assert_array_equal(dispatch(layer.pinned(choice), tensors, out=np.empty_like(expected)), expected)
