"""Experts, several weights and prologues: the reference against PyTorch, the judge, and what a spec may not say."""

from pathlib import Path

import numpy as np
import pytest
from fused_ops import FLOAT, IDS, contraction, experts, mixture, projections, sizes, tensor

from kgen.errors import SpecError, TargetError, TensorError
from kgen.formats.definition import dequantize
from kgen.ir.fused import fuses_nothing
from kgen.ops.library import load_op
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.reference.cases import run_reference
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.reference.backend import ReferenceBackend
from kgen.tuning.workbench import as_given

torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[2] / "examples"
Q4_0 = {"format": "q4_0"}


def in_torch(op, arrays):
    def values(name):
        fmt = next((tensor.format for tensor in op.formatted if tensor.name == name), None)
        if not fmt:
            return arrays[name]
        [blocks] = arrays[name].items()
        return dequantize(fmt, {blocks[0]: blocks[1].reshape(-1, blocks[1].shape[-1])}).reshape(
            *blocks[1].shape[:-1], -1
        )

    given = {name: torch.from_numpy(values(name)) for name in arrays}
    return {name: array.double() if array.is_floating_point() else array.long() for name, array in given.items()}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected.numpy(), atol=2e-6 * float(expected.abs().max()))


def test_a_mixture_is_pytorchs():
    op = mixture(Q4_0, FLOAT)
    arrays = sample_inputs(op, sizes(6, 64))
    t = in_torch(op, arrays)
    x = torch.nn.functional.rms_norm(t["x"] + t["residual"], (64,), t["norm"], 1e-6)
    gate, up = (torch.einsum("tk,tsnk->tsn", x, t[name][t["ids"]]) for name in ("gate", "up"))
    terms = torch.nn.functional.silu(gate + t["bias"][t["ids"]]) * up * t["shares"][..., None]
    assert_close(run_reference(op, arrays)["y"], terms.sum(1) * t["scale"][:, None])


def test_each_output_has_its_own_weights():
    op = projections(Q4_0, {"format": "q8_0"})
    arrays = sample_inputs(op, sizes(3, 64))
    t, got = in_torch(op, arrays), run_reference(op, arrays)
    assert_close(got["q"], t["x"] @ t["wq"].T)
    assert_close(got["k"], torch.nn.functional.linear(t["x"], t["wk"], t["bias"]))


@pytest.mark.parametrize("rows", [(), (1,), (3,)])
def test_experts_take_a_row_for_each_token_or_for_each_slot(rows):
    op = load_op("experts_q4_0")
    arrays = sample_inputs(op, sizes(4, 64) | {"...": (3,), "x": rows})
    t, (constants, tensors) = in_torch(op, arrays), as_given(op, arrays)
    expected = torch.einsum("tsk,tsnk->tsn", t["x"].reshape(4, -1, 64).expand(4, 3, 64), t["w"][t["ids"]])
    assert_close(dispatch(prepare(op, constants, target="reference"), tensors), expected)


def test_the_judge_sees_a_wrong_expert_slot_or_weight():
    op = mixture(Q4_0, Q4_0)
    arrays = sample_inputs(op, sizes(6, 64))
    assert mismatch(op, arrays, run_reference(op, arrays)) is None
    swapped = {"gate": arrays["up"], "up": arrays["gate"]}
    for changed in ({"ids": arrays["ids"][:, ::-1]}, {"shares": arrays["shares"] * np.float32(1.001)}, swapped):
        assert mismatch(op, arrays, run_reference(op, arrays | changed))


@pytest.mark.parametrize("stray", [5, -1])
def test_an_id_out_of_range_is_refused_by_name(stray):
    op = experts(Q4_0)
    arrays = sample_inputs(op, sizes(2, 32))
    arrays["ids"][1, 2] = stray
    with pytest.raises(TensorError, match=f"ids: the index {stray} is outside a table of 5"):
        run_reference(op, arrays)
    with pytest.raises(TensorError, match=f"ids holds {stray}; expected 0 to 4"):
        dispatch(op, arrays, target="reference")


@pytest.mark.parametrize("convert", [np.int64, np.uint8, np.ndarray.tolist, lambda ids: torch.tensor(ids).long()])
def test_ids_may_be_any_integers(convert):
    op = experts(Q4_0)
    arrays = sample_inputs(op, sizes(2, 32))
    expected, ids = dispatch(op, arrays, target="reference"), {"ids": convert(arrays.pop("ids"))}
    np.testing.assert_array_equal(dispatch(op, arrays | ids, target="reference"), expected)
    np.testing.assert_array_equal(dispatch(prepare(op, ids, target="reference"), arrays), expected)
    with pytest.raises(TensorError, match="ids holds 4294967296"):
        dispatch(op, arrays | {"ids": np.full((2, 3), 2**32)}, target="reference")


def test_specs_read_back_as_they_were_written():
    for op in (mixture(Q4_0, FLOAT, compute="i8"), *map(load_op, (EXAMPLES / "qkv.yaml", "gated_q6_k_a8"))):
        assert op_from_specs(*op_specs(op)) == op


X, W, Y = tensor("TK"), tensor("ENK"), {"y": tensor("TSN")}


@pytest.mark.parametrize(
    ("fusion", "output", "inputs", "message"),
    [
        ("acc", Y, {"x": X, "w": tensor("NK"), "ids": IDS}, "ids indexes E, so the weights have that axis"),
        ("acc", {"y": tensor("TSEN")}, {"x": X, "w": W, "ids": IDS}, "ids picks along E"),
        ("acc", Y, {"x": X, "w": W, "ids": IDS | FLOAT}, "indices are i32 or i64"),
        ("a * a", Y, {"x": X, "a": W, "b": W, "ids": IDS}, "inputs.b: nothing reads this input"),
        ("a * c", Y, {"x": X, "a": W, "b": W, "ids": IDS}, "cannot read 'c'"),
        ("acc", Y, {"x": X | {"prologue": "x * g"}, "w": W, "ids": IDS}, "inputs.x.prologue: .*cannot read 'g'"),
        ("acc", Y, {"x": X | {"prologue": "x"}, "w": W | {"prologue": "w"}, "ids": IDS}, "only the activations"),
        ("acc", {"y": tensor("TSN", {"dtype": "i32"})}, {"x": X, "w": W, "ids": IDS}, "floats, or codes on a grid"),
    ],
)
def test_a_spec_with_no_meaning_is_refused(fusion, output, inputs, message):
    with pytest.raises(SpecError, match=message):
        contraction(fusion, output, **inputs)


ONE = tensor("NK", Q4_0)
ROWS = {"y": tensor("TN")}


@pytest.mark.parametrize(
    ("fusion", "output", "inputs"),
    [
        ("acc", ROWS, {"x": X, "w": W, "ids": IDS | {"layout": []}}),
        ("acc + ids", {"y": tensor("SNT")}, {"x": X, "w": tensor("NEK"), "ids": IDS}),
        ({"y": "acc * r", "z": "relu(acc)"}, ROWS | {"z": Y["y"]}, {"x": X, "w": W, "ids": IDS, "r": tensor("TS")}),
        ({"y": "a * b", "z": "a"}, ROWS | {"z": tensor("TN")}, {"x": tensor("TK", Q4_0), "a": ONE, "b": ONE}),
        (
            "a * sigmoid(b)",
            ROWS,
            {"x": X | {"prologue": "hadamard(x, 32)", "compute": "i8"}, "a": ONE, "b": tensor("K")},
        ),
    ],
)
def test_the_stages_of_a_target_that_fuses_nothing_mean_the_same(monkeypatch, fusion, output, inputs):
    monkeypatch.setattr(ReferenceBackend, "fuses", staticmethod(fuses_nothing))
    op = contraction(fusion, output, **inputs)
    arrays = sample_inputs(op, sizes(5, 64))
    constants, tensors = as_given(op, arrays)
    layer = prepare(op, constants, target="reference")
    results = dispatch(layer, tensors)
    assert not any(stage.op.is_fused for stage in layer.stages)
    assert mismatch(op, arrays, dict(zip(output, results if len(output) > 1 else [results], strict=True))) is None


def test_gaudi_names_what_it_cannot_run():
    op = load_op("experts_q4_0")
    with pytest.raises(TargetError, match="no Gaudi kernel"):
        prepare(op, as_given(op, sample_inputs(op, sizes(2, 32) | {"...": (2,)}))[0], target="tpc:model")
