"""Experts, several weights and prologues on the C target, against the reference."""

import pickle
import random

import checkpoints
import numpy as np
import pytest
from cpu_targets import EVERY_ISA, RUNNABLE, prepared, run_guarded
from fused_ops import FLOAT, IDS, contraction, experts, mixture, projections, sizes, tensor
from random_formats import draw_format

import kgen
from kgen.emitters.c.isa import ISAS
from kgen.errors import TensorError
from kgen.ops.library import load_op
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import planner
from kgen.spec.format import read_format
from kgen.tuning.workbench import as_given

Q8_0 = {"format": "q8_0"}


def check(op, shapes, isa=RUNNABLE[0], stages=1, change=dict):
    for seed, shape in enumerate(shapes):
        arrays = change(sample_inputs(op, shape, seed=seed))
        constants, tensors = as_given(op, arrays)
        layer = prepared(op, constants, isa)
        assert len(layer.stages) == stages
        fault = mismatch(op, arrays, run_guarded(layer, tensors))
        assert fault is None, (shape, fault)


def ragged(rng, block, count):
    """The first has one token, and the second more rows than experts."""
    tokens = [1, 11, *(rng.randint(0, 40) for _ in range(count - 2))]
    return [
        sizes(t, block * rng.randint(1, 5), rng.randint(1, 50), rng.randint(1, 4), rng.randint(4, 9)) for t in tokens
    ]


def test_a_mixture_at_ragged_shapes():
    check(mixture(Q8_0, Q8_0, compute="i8"), ragged(random.Random(0), 32, 12))


@pytest.mark.slow
@pytest.mark.parametrize("isa", EVERY_ISA)
def test_random_formats(isa, tmp_path):
    seed = 2 * list(ISAS).index(isa)
    paths = [draw_format(seed + number, tmp_path) for number in range(2)]
    first, second = ({"format": str(path)} for path in paths)
    block = int(np.lcm(*(read_format(path).weights for path in paths)))
    check(mixture(first, first, compute="i8"), ragged(random.Random(seed), block, 2), isa)
    if isa == RUNNABLE[0]:
        check(projections(first, second), [sizes(7, block)], isa)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [
        lambda: mixture({"dtype": "bf16"}, Q8_0, compute="i8"),
        lambda: experts({"dtype": "e4m3", "grid": {"per": ["E", "N"]}}, {"dtype": "f16"}, "TSK", {"dtype": "bf16"}),
        lambda: experts({"dtype": "u8", "grid": {"per": ["E"]}}, {"dtype": "u8", "grid": {"per": ["T"]}}),
        lambda: projections(*[{"dtype": "i8", "grid": "per_tensor"}] * 2, {"dtype": "u8", "grid": "per_tensor"}),
    ],
    ids=["bf16 beside a format", "fp8 experts", "u8 experts", "i8 projections"],
)
def test_weights_in_no_format(op):
    check(op(), ragged(random.Random(1), 32, 3))


@pytest.mark.slow
def test_experts_scaled_in_blocks_stay_packed():
    w = {"dtype": "e4m3", "grid": {"per": ["E", "N", "K"], "block": [1, 16, 32]}}
    x = {"dtype": "e4m3", "grid": {"per": ["T", "K"], "block": [1, 32]}}
    check(experts(w), [sizes(9, 80)])
    check(experts(w, x), [sizes(9, 80)], stages=2)


@pytest.mark.slow
def test_rows_shorter_than_a_vector_or_empty():
    check(mixture(FLOAT, FLOAT), [sizes(9, 3), sizes(9, 1), sizes(9, 0)])
    with pytest.raises(TensorError, match="each token needs at least one expert"):
        check(mixture(FLOAT, FLOAT), [sizes(9, 5, slots=0)])


@pytest.mark.slow
def test_any_other_layout_runs_in_stages():
    inputs = {"x": tensor("KT"), "w": tensor("EKN"), "ids": IDS | {"dtype": "i64"}, "router": tensor("TE")}
    check(contraction("acc * router", {"y": tensor("TN")}, **inputs), [sizes(4, 7)], stages=4)


def test_neither_threads_nor_blocks_nor_uneven_experts_change_a_result(monkeypatch):
    op = mixture(Q8_0, Q8_0, compute="i8")
    arrays = sample_inputs(op, sizes(150, 96, 70, count=7))
    arrays["ids"][5:, :2] = 6, 2  # nearly all rows go to two experts, and none to another
    arrays["ids"][arrays["ids"] == 3] = 6
    constants, tensors = as_given(op, arrays)
    results, plan_job = [], planner.plan_job
    for threads in ("1", "3"):
        monkeypatch.setenv("KGEN_NUM_THREADS", threads)
        layer = prepare(op, constants)
        results += [run_guarded(layer.pinned(choice), tensors) for choice in layer.candidates(tensors)]

    def with_few_tokens_at_once(*arguments):
        job = plan_job(*arguments)
        job.gemm.mc = 16 * job.gemm.slots
        return job

    monkeypatch.setattr(planner, "plan_job", with_few_tokens_at_once)
    [(_, problem)], y = layer.signature(tensors).problems, np.empty_like(results[0]["y"])
    layer.backend.launcher(layer.layers[0], problem, layer.choice(tensors)).run(tensors | {"y": y}, None)
    assert mismatch(op, arrays, results[0]) is None
    assert {result["y"].tobytes() for result in results} == {y.tobytes()}


def test_a_bad_id_is_refused_also_after_calls_that_went_well():
    op = load_op("experts_q8_0_a8")
    constants, tensors = as_given(op, sample_inputs(op, sizes(1, 32) | {"...": (3,), "x": ()}))
    layer = prepare(op, constants)
    expected = dispatch(layer, tensors)
    for stray in (5, -1):
        with pytest.raises(TensorError, match=f"ids holds {stray}; expected 0 to 4"):
            dispatch(layer, tensors | {"ids": np.int32([[0, stray, 1]])})
    with pytest.raises(TensorError, match="a row of x for each token, or for each of ids"):
        dispatch(layer, {"x": np.zeros((1, 3, 32), np.float32), "ids": np.int32([0])})
    each_slot = tensors | {"x": tensors["x"][:, None].repeat(3, 1)}
    assert np.array_equal(dispatch(pickle.loads(pickle.dumps(layer)), each_slot), expected)


@pytest.mark.slow
def test_act_order_experts_each_have_their_own_order(tmp_path):
    each = [checkpoints.gptq(24, 384, order=order) for order in ("act", "plain", "uneven")]
    stack = {key: np.stack([arrays[key] for arrays, _ in each]) for key in each[0][0]}
    kgen.runtime.save(tmp_path / "layer", "experts_gptq", {"w": stack})
    rng, weights = np.random.default_rng(0), np.stack([weights for _, weights in each]).astype(np.float64)
    for tokens, target in ((1, "c"), (9, "c"), (2, "reference")):
        x, ids = rng.standard_normal((tokens, 384), np.float32), rng.integers(0, 3, (tokens, 2), np.int32)
        y = dispatch(kgen.runtime.load(tmp_path / "layer", target=target), {"x": x, "ids": ids})
        np.testing.assert_allclose(y, np.einsum("tk,tsnk->tsn", x, weights[ids]), atol=1e-4)
