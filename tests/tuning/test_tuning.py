"""The search, on a target whose candidates have known faults and known speeds."""

import json

import numpy as np
import pytest
from commands import kgen
from layers import Sample
from op_specs import spec_text

import kgen.runtime.reference.backend as reference
from kgen import KgenWarning
from kgen.errors import TargetError
from kgen.ir.problem import Choice, MatrixShape
from kgen.ops.library import load_op
from kgen.runtime import dispatch, records, timer
from kgen.runtime.backend import Unusable
from kgen.tuning import tune
from kgen.tuning.shapes import shape_for
from kgen.tuning.workbench import Workbench

SHAPE = (6, 20, 64)


class Staged:
    """The reference under several names. A name says what is wrong with the candidate."""

    def __init__(self):
        self.seconds = {"usual": 3.0, "half_written": 0.1, "off_by_one": 0.1, "fast": 1.0, "slow": 9.0}
        self.key = "first compiler"
        self.ran, self.timed = [], []

    def open(self, backend):
        plain = backend.launcher

        def launcher(layer, problem, choice):
            if choice.kernel == "unusable":
                raise Unusable("it needs too many registers")
            planned = plain(layer, problem, choice)
            right = planned.run
            planned.run = lambda tensors, workspace: self.run(choice.kernel, right, tensors)
            return planned

        backend.launcher, backend.tuning_key = launcher, lambda *_: self.key
        backend.candidates = lambda *_: [Choice(name) for name in self.seconds]
        return backend

    def run(self, name, right, tensors):
        self.ran.append(name)
        y = np.empty_like(tensors["y"])
        right(tensors | {"y": y}, None)
        y[-1, -1] ^= name == "off_by_one"
        rows = slice(len(y) // 2 if name == "half_written" else None)
        tensors["y"][rows] = y[rows]

    def time_calls(self, calls):
        calls[0]()
        self.timed.append(self.ran[-1])
        return self.seconds[self.ran[-1]]

    def dispatched(self, layer, rows=6):
        dispatch(layer, {"x": np.zeros((rows, 64), np.uint8)})
        return self.ran[-1]


@pytest.fixture(autouse=True)
def no_records(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "records")


@pytest.fixture
def staged(monkeypatch):
    staged, real = Staged(), reference.open_backend
    monkeypatch.setattr(reference, "open_backend", lambda *arguments: staged.open(real(*arguments)))
    monkeypatch.setattr(timer, "time_calls", staged.time_calls)
    return staged


def tuned():
    return tune("linear_w8a8", SHAPE, target="reference", isolate=False)


def new_layer(shape=SHAPE):
    return Sample("linear_w8a8", shape).prepare("reference")


def test_a_wrong_candidate_is_rejected_and_never_timed(staged):
    result = tuned()
    assert (str(result.default), str(result.best), result.gain) == ("usual", "fast", 3)
    assert set(map(str, result.rejected)) == {"half_written", "off_by_one"}
    assert result.rejected[Choice("off_by_one")].startswith("y[5, 19] is ")
    assert set(staged.timed) == {"usual", "fast", "slow"}


def test_the_dispatcher_uses_the_winner_within_its_bucket(staged):
    earlier = new_layer()
    assert staged.dispatched(earlier) == "usual"
    tuned()
    for layer in (earlier, new_layer()):
        assert [staged.dispatched(layer, rows) for rows in (4, 5, 6, 8, 9)] == ["usual", *["fast"] * 3, "usual"]
    assert staged.dispatched(new_layer((6, 21, 64))) == "usual"


def test_a_record_is_of_no_use_with_another_key_or_once_its_choice_is_gone(staged):
    tuned()
    staged.key = "second compiler"
    assert staged.dispatched(new_layer()) == "usual"
    tuned()
    del staged.seconds["fast"]
    assert staged.dispatched(new_layer()) == "usual"


@pytest.mark.parametrize(
    "damage", [lambda text: text[:40], lambda _: "[]", lambda text: json.dumps(json.loads(text) | {"version": 2})]
)
def test_a_damaged_record_is_a_miss_and_is_replaced(staged, damage):
    tuned()
    path = records.record_path(staged.key, MatrixShape(*SHAPE))
    path.write_text(damage(path.read_text()))
    assert staged.dispatched(new_layer()) == "usual"
    tuned()
    assert staged.dispatched(new_layer()) == "fast"


def test_a_gain_within_the_noise_keeps_the_default(staged):
    staged.seconds = {"usual": 1.0, "fast": 0.99}
    assert str(tuned().best) == "usual"


def test_an_unusable_candidate_gives_way(staged):
    staged.seconds = {"unusable": 0.1, "usual": 1.0}
    with pytest.warns(KgenWarning, match="passes over unusable: it needs too many registers"):
        assert staged.dispatched(new_layer()) == "usual"
    assert list(map(str, tuned().rejected)) == ["unusable"]


def test_with_no_right_candidate_nothing_is_stored_or_shown(staged):
    staged.seconds = {"off_by_one": 0.1}
    with pytest.raises(TargetError, match=r"no candidate .* is usable; off_by_one: y\[5, 19\]"):
        tuned()
    assert records.lookup(staged.key, MatrixShape(*SHAPE)) is None
    ran = kgen("bench", "linear_w8a8", "--shape", "6x20x64", "--target", "reference", status=1)
    assert "does not agree with the reference" in ran.err
    assert not staged.timed


def test_autotune_then_explain(staged):
    arguments = ("linear_w8a8", "--shape", "M=6,N=20,K=64", "--target", "reference")
    assert "* usual  (chosen: the cost model" in kgen("explain", *arguments).out
    out = kgen("autotune", *arguments, "--no-isolate").out
    assert "fast, 1.00 s (3.00x the default, usual; 3 candidates)" in out and "rejected half_written" in out
    assert "* fast  (chosen: a tuning record for up to 8 rows" in kgen("explain", *arguments).out


def test_every_real_candidate_is_right_and_the_winner_is_used(monkeypatch):
    sample = Sample("linear_w8a8", (40, 100, 128))
    layer = sample.prepare()
    last = layer.candidates(sample.tensors)[-1]
    monkeypatch.setattr(Workbench, "seconds", lambda _, choice: 1.0 if choice == last else 2.0)
    assert not tune(sample.op, (40, 100, 128), isolate=False).rejected
    assert layer.choice(sample.tensors) == last
    np.testing.assert_array_equal(dispatch(layer, sample.tensors), sample.expected)


@pytest.mark.parametrize(
    "text", ["M=1,N=20,K=64", "1x20x64", " k = 64, m=1 , n=20", "M=1 N=20 K=64", "1,20,64", "1 \xd7 20 \xd7 64"]
)
def test_shapes_as_people_type_them(text):
    assert str(shape_for(load_op("linear_w8a8"), text)) == "M=1,N=20,K=64"


def test_each_stage_of_a_general_op_is_tuned_and_its_record_is_used(tmp_path):
    layouts = {"x": "dtype: i8, layout: [M, K], grid: per_tensor", "w": "format: q8_0, layout: [N, K]"}
    (path := tmp_path / "op.yaml").write_text(spec_text("matmul", "dtype: f32, layout: [M, N]", **layouts))
    shape = ("--shape", "M=3,N=7,K=96")
    out = kgen("autotune", path, *shape, "--no-isolate", "--again").out
    assert "K=96 stage 1 on c" in out and "K=96 stage 2 on c" in out and "Stored 2 records" in out
    bench = Workbench(load_op(path), (3, 7, 96))
    for bench.stage in (0, 1):
        assert records.lookup(bench.tuning_key, bench.planned) == str(bench.layer.choice(bench.tensors, bench.stage))
    assert "M=3,N=7,K=96" in kgen("bench", path, *shape).out
