import copy
import io
import shutil
import sys

import numpy as np
import pytest
from commands import ROOT, finish, start
from layers import Sample

import kgen
from kgen import KgenError
from kgen.runtime import dispatch
from kgen.spec.search import list_specs

torch = pytest.importorskip("torch")
nn = torch.nn
from kgen.torch import Layer, Linear, replace_linears  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def network(fmt="q8_0", **options):
    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 24, bias=False))
    replace_linears(model, fmt, **options)
    return model


def is_close(got, exact, error):
    return (got.float() - exact).norm() <= error * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
def test_a_linear_multiplies_by_its_weights(device, dtype, error):
    plain = nn.Linear(40, 24)  # 40 is not whole blocks
    layer = Linear.from_float(plain, "q8_0")
    weights = layer.dequantize()
    assert is_close(weights, plain.weight, 0.01)
    layer.to(device, dtype)
    x = torch.randn(2, 3, 40).to(device, dtype)
    for view in (x, x, x[:, ::2], x.transpose(0, 1), x[0, 0], x[:0]):
        y = layer(view)
        assert (y.dtype, y.device.type, y.shape) == (dtype, device, (*view.shape[:-1], 24))
        assert is_close(y.cpu(), view.cpu().float() @ weights.T + plain.bias, error)
    assert torch.equal(layer.float().cpu().dequantize(), weights)


@pytest.mark.parametrize("name", list_specs("format"))
def test_every_format_passes_through_a_state_dict(name):
    fmt = kgen.load_format(name)
    sample = Sample(f"dequantize_{name}", (1, 8, 2 * fmt.weights))
    op = fmt.op("linear_F")
    layer = Linear(2 * fmt.weights, 8, bias=False, format=name)
    assert not layer.dequantize().any()
    layer.load_state_dict(Layer(op, sample.constants).state_dict())
    np.testing.assert_array_equal(layer.half().float().dequantize(), sample.expected)


def test_loading_changes_the_result_and_a_bad_checkpoint_does_not():
    first, second, x = network(), network(), torch.randn(3, 40)
    before = first(x)
    assert list(first.state_dict()) == ["0.w_q8_0", "0._extra_state", "0.bias", "2.w_q8_0", "2._extra_state"]
    with pytest.raises(RuntimeError, match=r"2\.w_q8_0 is torch.uint8\[23, 68\]; expected torch.uint8\[24, 68\]"):
        first.load_state_dict(first.state_dict() | {"2.w_q8_0": first.state_dict()["2.w_q8_0"][1:]})
    assert torch.equal(first(x), before)
    first.load_state_dict(state := second.state_dict())
    assert torch.equal(first(x), second(x)) and len(state) == 5
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.w_iq4_nl"):  # its blocks are as long as Q4_0's
        network("iq4_nl").load_state_dict(network("q4_0").state_dict())


def test_a_float_checkpoint_loads_into_a_model_with_no_memory():
    plain, x = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 24, bias=False)), torch.randn(3, 40)
    with torch.device("meta"):
        model = network()
    assert model(x.to("meta")).shape == (3, 24)
    model.load_state_dict(plain.state_dict(), assign=True)
    replace_linears(plain, "q8_0")
    assert torch.equal(model(x), plain(x))


def test_copies_and_pickles_stand_alone(tmp_path):
    spec = shutil.copy(ROOT / "examples/my_format.yaml", tmp_path)
    model, x = network(spec), torch.randn(3, 40)
    expected, saved = model(x), io.BytesIO()
    (tmp_path / "my_format.yaml").unlink()
    torch.save(copy.deepcopy(model), saved)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    model.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()})
    assert not model(x).any()
    assert all(torch.equal(other(x), expected) for other in copies)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_model_of_a_shape_and_every_row_count(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    run = torch.compile(lambda model, x: model(x.to(model[0].weight.dtype)), fullgraph=True, backend=backend)
    for model in (network().to(device), network().to(device)):
        for rows in (3, 7, 2):
            torch._dynamo.mark_dynamic(x := torch.randn(rows, 40, device=device), 0)
            assert torch.equal(run(model, x), model(x))
    model.load_state_dict(network().state_dict())
    assert torch.equal(run(model, x), model(x))
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.kgen.run") == 2


def test_the_operators_pass_pytorchs_own_checks():
    layer, dynamic, x = network()[2], Layer("quantize_i8_dynamic", {}), torch.randn(2, 3, 64)
    for module in (layer, dynamic):
        torch.library.opcheck(torch.ops.kgen.run, (module.handle, [x], "x", module._key))
    torch.library.opcheck(torch.ops.kgen.run_linear, (layer.handle, x, torch.randn(24), None, 24))
    torch.library.opcheck(torch.ops.kgen.weight, (layer.handle, 24, 64))


@pytest.mark.filterwarnings("ignore")
def test_tracers_see_the_operator_and_a_graph_needs_its_module():
    model, x = network(), torch.randn(3, 40)
    traced = [torch.jit.trace(model, x), torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)]
    assert all(torch.equal(graph(2 * x), model(2 * x)) for graph in traced)
    with pytest.raises(KgenError, match="trace it again"):
        torch.ops.kgen.run(model[0].handle + 1, [x], "x", model[0]._key)


def test_any_op_is_a_module():
    sample, x = Sample("linear_w8a8_dynamic", (5, 24, 64)), torch.randn(5, 64)
    quantize, linear = Layer("quantize_i8_dynamic", {}), copy.deepcopy(Layer(sample.op, sample.constants))

    def both(x):
        codes, scales = quantize(x)
        return linear(codes, x_scale=scales)

    codes, scales = dispatch("quantize_i8_dynamic", {"x": x})
    expected = dispatch(sample.prepare(), {"x": codes, "x_scale": scales})
    assert torch.equal(both(x), expected)
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), expected)
    with pytest.raises(KgenError, match="takes x, x_scale"):
        linear(codes)


def test_code_that_reads_a_linears_weight_still_works():
    plain = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    model, x = copy.deepcopy(plain), torch.randn(2, 5, 32)
    assert replace_linears(model, "q8_0", skip="self_attn") == ["linear1", "linear2"]
    with torch.no_grad():
        assert is_close(model(x), plain(x), 0.01)
    weight = model.linear1.weight
    assert (weight.shape, weight.dtype) == ((64, 32), torch.float32)
    assert torch.equal(weight.data.T * 1, model.linear1.dequantize().T)


def test_replacing_is_all_or_nothing():
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict({"a": shared, "b": shared, "head": nn.Sequential(nn.Linear(32, 8))})
    with pytest.raises(KgenError, match="matches 'heads'"):
        replace_linears(model, "q8_0", skip=["heads"])
    model["head"][0].weight.data[0, 0] = torch.nan
    with pytest.raises(KgenError, match=r"head\.0: "):
        replace_linears(model, "q8_0")
    assert model["a"] is shared
    assert replace_linears(model, "q8_0", skip="head") == ["a", "b"]
    assert isinstance(model["a"], Linear) and model["a"] is model["b"]


@pytest.mark.parametrize(
    "x", [torch.ones(3, 64), torch.ones(3, 39), torch.ones(3, 40, dtype=torch.float64), [1.0] * 40]
)
def test_a_bad_input_is_named(x):
    with pytest.raises(KgenError, match=r"x is .*expected"):
        network()(x)


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_kernels_run_on_pytorchs_threads_and_after_a_fork():
    script = """
import os, torch
from kgen.torch import Linear
torch.set_num_threads(3)
x, plain = torch.randn(64, 512), torch.nn.Linear(512, 512)
exact, layer = plain(x), Linear.from_float(plain, "q8_0")
y = layer(x)
assert (y - exact).norm() < 0.01 * exact.norm()
threads = len(os.listdir("/proc/self/task"))
os.environ["KGEN_NUM_THREADS"] = "7"
wider = Linear(512, 512, format="q8_0")
wider.load_state_dict(layer.state_dict())
assert torch.equal(wider(x), y) and len(os.listdir("/proc/self/task")) == threads
layer.bias = None
y = layer(x).numpy()
if not (child := os.fork()):
    os._exit(int((layer(x).numpy() != y).any()))
assert os.waitpid(child, 0)[1] == 0
"""
    finish(start("-W", "ignore", "-c", script, KGEN_NUM_THREADS=2))


@pytest.mark.parametrize("k", [64, 40])
def test_a_checkpoint_with_act_order_or_a_short_group_loads(k):
    fmt, x = kgen.load_format("gptq", group=32), torch.randn(3, k)
    arrays = fmt.quantize(torch.rand(8, k))  # with zero points of 0, which borrow
    layer = Linear(k, 8, bias=False, format=fmt)
    for groups in (torch.randperm(k, dtype=torch.int32) // 32, torch.arange(k, dtype=torch.int32) // 32):
        arrays["g_idx"] = groups.numpy()
        weights = torch.from_numpy(fmt.dequantize(arrays))
        layer.load_state_dict({f"w_gptq_group32_{name}": torch.from_numpy(array) for name, array in arrays.items()})
        for module in (layer, copy.deepcopy(layer), copy.deepcopy(Layer(fmt.op(), {"w": arrays}))):
            assert is_close(module(x), x @ weights.T, 1e-5)
