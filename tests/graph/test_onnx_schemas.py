"""Nodes drawn from the schemas of every op that kgen converts, against ONNX Runtime and ONNX's reference."""

import contextlib
import re

import numpy as np
import onnx
import onnx_decoder_draws  # noqa: F401
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_draws import HALVES, MICROSOFT, Draw, is_float

import kgen
from kgen.graph.onnx.call import CONVERTERS

LOOPS = ("If", "Loop", "Scan", "RNN", "GRU", "LSTM", "DynamicQuantizeLSTM")  # test_loops.py has these
OPS = sorted(key for key in CONVERTERS if key[0] in ("", MICROSOFT) and key[1] not in LOOPS)
# All that a drawn node may be refused for.
REFUSALS = (
    "training_mode=1|weight_prepacked=1|a stash_type of float64|only its first 1 output|runtimes disagree"
    "|the attribute (sparse_value|value_strings?)|alpha and beta must be whole|needs an exponent of integers"
    r"|\((Erf|ReduceL2|ReduceLogSum|ReduceLogSumExp)\): tensors of type u?int"
)
SUMS = "Sum|Mean|Norm|Gemm|Conv|Einsum|MatMul|Average|Resize|Upsample|Sample|Roi|LogSoftmax|Gelu|Attention|Rotary|MoE"
RUNTIME_OPSET = 24  # the newest that ONNX Runtime is asked to run


def expected(draw):
    """ONNX Runtime's outputs, or the reference's for what it has no kernel for. None for a node that is not valid."""
    model, feed = draw.model(in_float32=True, opset=min(draw.opset, RUNTIME_OPSET))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    except Exception as error:
        if draw.domain or (draw.opset <= RUNTIME_OPSET and "NOT_IMPLEMENTED" not in str(error)):
            return None
    model, feed = draw.model(in_float32=True)
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        return ReferenceEvaluator(model).run(None, feed)
    return None


def assert_matches(draw, got, want):
    want = want.view(got.dtype) if got.dtype.name.startswith("float8") else want  # ONNX Runtime gives the bytes
    assert got.shape == want.shape, (got.shape, want.shape)
    assert got.dtype == want.dtype or (got.dtype in HALVES and want.dtype == np.float32), (got.dtype, want.dtype)
    if not is_float(got.dtype):
        is_rounded = draw.op.startswith(("QLinear", "QGemm")) or draw.attributes.get("mode") in ("linear", "cubic")
        np.testing.assert_allclose(got.astype(np.int64), want.astype(np.int64), rtol=0, atol=is_rounded)
        return
    step = {"float16": 2.0**-10, "bfloat16": 2.0**-7}.get(got.dtype.name, 2.0**-14)
    with np.errstate(over="ignore"):
        got, want = got.astype(np.float64), want.astype(got.dtype).astype(np.float64)
    # A sum is as uncertain as its largest terms.
    largest = np.abs(want[np.isfinite(want)]).max(initial=0) if re.search(SUMS, draw.op) else 0
    np.testing.assert_allclose(got, want, rtol=step, atol=2e-7 + step * largest)


def check(draw, target):
    """Whether the node was valid. It then gave the oracle's outputs, or was refused by name."""
    if (wanted := expected(draw)) is None:
        return False
    model, feed = draw.model()
    try:
        try:
            outputs = kgen.compile(model, target=target).run(feed)
        except kgen.KgenError as error:
            if not re.search(REFUSALS, str(error)):
                raise
            return True
        for got, want in zip(outputs.values(), wanted, strict=True):
            assert_matches(draw, got, np.asarray(want))
    except Exception as error:
        error.add_note(repr(draw))
        raise
    return True


@pytest.mark.parametrize(("domain", "op"), OPS)
def test_drawn_nodes_match_the_oracle_or_are_refused_by_name(domain, op):
    count = 4 + min(len(Draw(domain, op, 0).schema.attributes), 9) ** 2
    assert sum(check(Draw(domain, op, seed), "reference") for seed in range(count)) >= count // 4


# Compiling is what takes the time. The ops that are left out share their kernels' templates with these.
@pytest.mark.parametrize(("domain", "op"), [key for key in OPS if re.search(SUMS, key[1]) or key in OPS[::12]])
def test_a_drawn_node_matches_the_oracle_in_generated_c(domain, op):
    assert any(check(Draw(domain, op, seed), "c") for seed in range(100, 120))
