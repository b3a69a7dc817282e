"""Every op is a module."""

import copy
import pickle

import numpy as np
import pytest
from op_specs import op_from, spec_text

import kgen
from kgen import KgenError
from kgen.ir.attributes import read_attributes
from kgen.ir.axes import axis_names, roles
from kgen.ir.op import REST
from kgen.ir.rows import usual_row_sizes
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch
from kgen.spec.search import BUILT_IN
from kgen.tuning.workbench import as_given

torch = pytest.importorskip("torch")
from kgen.torch import Layer  # noqa: E402
from kgen.torch.state import copied  # noqa: E402

SHIPPED = [
    path.stem.replace("_F", "_q8_0") for path in sorted((BUILT_IN / "ops").glob("*.yaml")) if "scatter" not in path.stem
]
ADD_NORM = """
op: add_norm
kind: reduce
over: N
inputs:
  x: {dtype: f32, layout: [M, N]}
  r: {dtype: f32, layout: [M, N]}
  g: {dtype: f32, layout: [N]}
output:
  h: {dtype: f32, layout: [M, N]}
  y: {dtype: f32, layout: [M, N]}
fusion: {h: x + r, y: "rms_norm(h, 1e-6) * g"}
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def sampled(name):
    """A module of a shipped op, its inputs, and the outputs of the reference."""
    op = load_op(name)
    attributes = {"pool": {"window": 2}, "convolution": {"stride": 2, "padding": 1}}.get(op.kind, {})
    small = {REST: (2,), **dict.fromkeys(roles(op).taps, 3), **dict.fromkeys(roles(op).spatial, 5)}
    attributes = {"k": 3} if op.output_axis else attributes
    size = max(32, op.format.weights if op.format else 0)
    sizes = usual_row_sizes(op, {axis: small.get(axis, size) for axis in axis_names(op)})
    arrays = sample_inputs(op, sizes, read_attributes(op, attributes))
    constants, tensors = as_given(op, arrays)
    expected = dispatch(op, arrays, target="reference", **attributes)
    inputs = {key: copied(*given.values() if isinstance(given, dict) else [given]) for key, given in tensors.items()}
    return Layer(op, constants, **attributes), inputs, list(map(copied, listed(expected)))


def listed(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", SHIPPED)
def test_on_the_meta_device_an_op_gives_the_types_and_shapes_of_its_outputs(name):
    layer, inputs, expected = sampled(name)
    got = listed(layer.to("meta")(**{key: tensor.to("meta") for key, tensor in inputs.items()}))
    assert [(y.is_meta, y.dtype, y.shape) for y in got] == [(True, y.dtype, y.shape) for y in expected]


@pytest.mark.parametrize(("name", "reason"), [("scatter", "in place"), ("quantize_gptq", "a dict of arrays")])
def test_an_op_that_no_operator_can_stand_for_is_refused(name, reason):
    with pytest.raises(KgenError, match=reason):
        Layer(name, {})


@pytest.mark.parametrize("name", ["conv2d_w8a8", "max_pool2d_u8", "embedding_i8", "matmul_f32", "dequantize_q8_0"])
def test_an_op_runs_from_a_pickle_and_through_its_operator(name):
    layer, inputs, [expected] = sampled(name)
    layer = pickle.loads(pickle.dumps(layer))
    torch.testing.assert_close(layer(**inputs), expected, atol=1e-5, rtol=1e-5)
    [y] = torch.ops.kgen.run(layer.handle, list(inputs.values()), " ".join(inputs), layer._key)
    torch.testing.assert_close(y, expected, atol=1e-5, rtol=1e-5)


def test_a_convolution_compiles_for_any_image_and_takes_vmap():
    layer, inputs, _ = sampled("conv2d_w8a8")
    graphs = []
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for shape in ((2, 9, 7), (3, 12, 20)):
        x = torch.randint(256, (*shape, 32), dtype=torch.uint8)
        assert torch.equal(run(x), layer(x))
    assert len(graphs) == 1
    assert torch.equal(torch.vmap(layer)(x[:, None])[:, 0], layer(x))
    with pytest.raises(KgenError, match="takes x; it was given x, w"):
        layer(inputs["x"], w=x)


def test_several_outputs_with_any_leading_axes():
    x, r, g = torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8)
    layer = Layer(op_from(ADD_NORM), {"g": g})
    expected = x + r, torch.nn.functional.rms_norm(x + r, (8,), g, 1e-6)
    for run in (layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")):
        torch.testing.assert_close(run(x, r=r), expected)
    with pytest.raises(KgenError, match="no gradient"):
        layer(x.requires_grad_(), r=r)[1].sum().backward()


@pytest.mark.parametrize("name", ["q8_0", "gptq(group=32)"])
def test_batched_weights_in_a_format_are_constants_or_inputs(name):
    fmt, x = kgen.load_format(name), torch.randn(2, 3, 32)
    operands = {"x": "dtype: f32, layout: [E, M, K]", "w": f"format: {name}, layout: [E, N, K]"}
    op = op_from(spec_text("matmul", "dtype: f32, layout: [E, M, N]", **operands))
    w, other = (fmt.quantize(torch.randn(2, 8, 32).numpy()) for _ in range(2))
    expected = x @ torch.from_numpy(fmt.dequantize(w)).mT
    layer = Layer(op, {"w": other})
    layer.load_state_dict(Layer(op, {"w": w}).state_dict())
    torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=0)
    arrays = {"w": w} if isinstance(w, np.ndarray) else {f"w_{key}": array for key, array in w.items()}
    inputs, taking = {key: copied(array) for key, array in arrays.items()}, Layer(op, {})
    torch.testing.assert_close(taking(x, **inputs), expected, atol=1e-4, rtol=0)
    if isinstance(w, dict):
        whole = {key: copied(array) for key, array in w.items()}
        torch.testing.assert_close(taking(x, w=whole), expected, atol=1e-4, rtol=0)
    assert taking.to("meta")(x.to("meta"), **{key: t.to("meta") for key, t in inputs.items()}).shape == (2, 3, 8)


@pytest.mark.parametrize("name", ["linear_fp8", "conv2d_fp8"])
@pytest.mark.parametrize("again", [lambda layer: pickle.loads(pickle.dumps(layer)), copy.deepcopy])
def test_fp8_constants_are_pickled_and_copied(name, again):
    layer = sampled(name)[0]
    w, copied_w = layer.w, again(layer).w
    assert copied_w.dtype == w.dtype and copied_w.data_ptr() != w.data_ptr()
    assert torch.equal(copied_w.view(torch.uint8), w.view(torch.uint8))


def test_the_positional_input_is_x_wherever_the_spec_lists_it():
    row = "dtype: f32, layout: [N]"
    layer, a, x = Layer(op_from(spec_text("map", row, "a - x", a=row, x=row)), {}), torch.randn(5), torch.randn(5)
    assert torch.equal(layer(x, a=a), a - x) and torch.equal(layer(a=a, x=x), a - x)


def test_one_row_in_a_format_gains_no_axis():
    fmt, rows = kgen.load_format("q8_0"), "layout: [..., K]"
    op = op_from(spec_text("map", f"dtype: f32, {rows}", "x + e", x=f"dtype: f32, {rows}", e=f"format: q8_0, {rows}"))
    blocks, x = fmt.quantize(torch.randn(1, 32).numpy()), torch.randn(32)
    torch.testing.assert_close(Layer(op, {"e": blocks[0]})(x), x + torch.from_numpy(fmt.dequantize(blocks)[0]))
