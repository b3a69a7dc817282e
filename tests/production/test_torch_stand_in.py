"""A kgen Linear does what the `torch.nn.Linear` that it stands in for would do, or raises."""

import copy
import io
import pickle

import numpy as np
import pytest

import kgen
from kgen import KgenError, KgenWarning
from kgen.runtime import dispatch

torch = pytest.importorskip("torch")
nn = torch.nn
from torch.autograd import forward_ad  # noqa: E402
from torch.func import functional_call  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402

from kgen.torch import Layer, Linear, replace_linears  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::kgen.KgenWarning", "ignore::FutureWarning")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
X = torch.randn(3, 40, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def stand_in(fmt="q8_0"):
    """It has run, so its weights are packed."""
    module = Linear.from_float(nn.Linear(40, 24), fmt)
    module(X)
    return module


def assert_close(got, exact):
    assert got.dtype == exact.dtype and (got - exact).float().norm() <= 0.02 * exact.float().norm()


def compiled(module):
    return torch.compile(module, fullgraph=True, backend="aot_eager")


# Hooks, pruning and norms


@pytest.mark.parametrize(
    "change",
    [
        lambda linear: prune.l1_unstructured(prune.l1_unstructured(linear, "weight", 0.5), "bias", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
    ],
)
def test_a_weight_that_is_computed_is_quantized_as_it_is_now(change):
    trained, loaded = (nn.Sequential(change(nn.Linear(40, 24))) for _ in "ab")
    trained(X)
    loaded.eval().load_state_dict(trained.eval().state_dict())
    alone = Linear.from_float(loaded[0], "q8_0")
    assert replace_linears(loaded, "q8_0") == ["0"]
    loaded.load_state_dict(state := loaded.state_dict())
    assert set(state) == {"0.w_q8_0", "0._extra_state", "0.bias"}
    assert_close(loaded(X), trained(X))
    assert_close(alone(X), trained(X))


def test_hooks_go_on_running_and_their_handles_still_remove_them():
    model, seen = nn.Sequential(linear := prune.identity(nn.Linear(40, 24), "weight")), []
    linear.register_buffer("gain", torch.tensor(3.0))
    handles = [
        linear.register_forward_pre_hook(lambda module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True),
        linear.register_forward_hook(lambda module, args, y: y * module.gain),
        linear.register_load_state_dict_pre_hook(
            lambda module, state, *_: state.update({"0.w_q8_0": state.pop("0.w")})
        ),
        linear.register_state_dict_post_hook(lambda module, state, *_: seen.append(module)),
    ]
    expected, alone = model(X), Linear.from_float(linear, "q8_0")
    replace_linears(model, "q8_0")
    state = model.state_dict()
    state["0.w"] = state.pop("0.w_q8_0")
    model.load_state_dict(state)
    assert seen == [model[0]]
    assert_close(model(X), expected)
    for handle in handles:
        handle.remove()
    assert_close(model(X), nn.functional.linear(X, linear.weight, linear.bias))
    assert_close(alone(X), expected)


def test_pruning_a_stand_in_takes_effect_or_raises():
    module = stand_in()
    y = module(X)
    for change in (nn.utils.weight_norm, parametrizations.weight_norm, lambda m: prune.identity(m, "weight")):
        with pytest.raises((KgenError, KeyError, TypeError, ValueError)):
            change(module)
    assert torch.equal(module(X), y)
    prune.l1_unstructured(module, "bias", 1.0)
    torch.testing.assert_close(module(X), y - module.bias_orig)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_is_left_in_float_is_reported():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("plain", "patched", "custom", "head")})
    model.update({"doubled": Doubled(8, 8), "embedding": nn.Embedding(4, 8), "experts": nn.Module()})
    model.experts.up = nn.Parameter(torch.ones(16, 8, 8))
    model.patched.forward = torch.neg
    parametrize.register_parametrization(model.custom, "weight", nn.Dropout())
    with pytest.warns(KgenWarning, match=r"left 91% .* experts\.up \(Module is not an nn\.Linear\)"):
        replaced = replace_linears(copy.deepcopy(model), "q8_0", skip="head")
    assert replaced == ["plain"]
    assert replaced.left == {
        "patched.weight": "it has a forward of its own",
        "custom.parametrizations.weight.original": "it has a parametrization that is not PyTorch's",
        "head.weight": "it is skipped",
        "doubled.weight": "Doubled is a subclass of nn.Linear",
        "embedding.weight": "it is an embedding",
        "experts.up": "Module is not an nn.Linear",
    }
    with pytest.raises(KgenError, match="forward of its own"):
        Linear.from_float(model.doubled, "q8_0")
    assert replace_linears(model, "q8_0", skip=["patched", "custom", "doubled", "exp*"]) == ["plain", "head"]


# Writing and swapping weights


def write_all(write):
    return lambda module, state, other: [write(state[key], value) for key, value in other.state_dict().items()]


def write_buffers(module, state, other):
    for own, theirs in zip(module.buffers(), other.buffers(), strict=True):
        own.copy_(theirs)
    module.bias.copy_(other.bias)


def assign(module, state, other):
    module.weight, module.bias = other.weight, other.bias


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        write_all(lambda own, theirs: own.copy_(theirs)),
        write_all(lambda own, theirs: own.data.copy_(theirs)),
        lambda module, _, other: write_all(lambda a, b: np.copyto(a.numpy(), b))(module, module.state_dict(), other),
        lambda module, _, other: module.load_state_dict(other.state_dict()),
        lambda module, _, other: module.load_state_dict(other.state_dict(), assign=True),
        write_buffers,
        assign,
    ],
)
def test_a_write_takes_effect(write, mode):
    with mode():
        module, other = stand_in("gptq"), stand_in("gptq")
        state = module.state_dict()
        module(X)
        write(module, state, other)
        assert torch.equal(module(X), other(X)) and torch.equal(copy.deepcopy(module)(X), other(X))


def test_a_write_reaches_a_compiled_graph_and_a_layers_constants():
    module = stand_in()
    run, state = compiled(module), module.state_dict()
    run(X)
    state["w_q8_0"].zero_()
    assert torch.equal(run(X), module.bias.expand(3, 24))
    layer = Layer("quantize_i8", {"y_scale": 1.0, "y_zero_point": 0})
    layer(X)
    layer.state_dict()["y_scale"].fill_(1e9)
    assert not layer(X).any()


def test_functional_call_swaps_weights_and_puts_them_back():
    module, other, plain = stand_in(), stand_in(), nn.Linear(40, 24)
    y, buffers = module(X), dict(other.named_parameters()) | dict(other.named_buffers())
    for swapped in (other.state_dict(), buffers, copy.deepcopy(buffers)):
        assert torch.equal(functional_call(module, swapped, X), other(X))
    assert_close(functional_call(module, dict(plain.named_parameters()), X), plain(X))
    with pytest.raises(KgenError, match="the format q4_0"):
        functional_call(module, stand_in("q4_0").state_dict(), X)
    assert torch.equal(module(X), y) and list(dict(module.named_parameters())) == ["bias"]
    stacked = torch.func.stack_module_state([module, other])
    assert torch.equal(
        torch.vmap(lambda *state: functional_call(module, state, X))(*stacked), torch.stack([y, other(X)])
    )


def test_compiled_code_swaps_a_state_and_refuses_a_float_weight():
    module, other = stand_in(), stand_in()
    y, run = module(X), torch.compile(lambda state: functional_call(module, state, X), backend="eager")
    assert torch.equal(run(other.state_dict()), other(X))
    with pytest.raises(KgenError, match="in compiled code"):
        run({"weight": other.dequantize()})
    assert torch.equal(module(X), y)


@pytest.mark.parametrize("write", [lambda w: w.zero_(), lambda w: w.data[:8].mul_(2), lambda w: w.T.__setitem__(0, 1)])
def test_compiled_code_reads_the_weight_and_cannot_write_it(write):
    module = stand_in()
    assert torch.equal(compiled(lambda: module.weight.clone().mul_(2))(), 2 * module.dequantize())
    with pytest.raises(RuntimeError, match="frozen storage"):
        torch.compile(lambda x: (write(module.weight), module(x))[1], backend="aot_eager")(X)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_to_the_decoded_weight_is_lost(mode):
    module = stand_in()
    values = module.dequantize()
    writes = [
        lambda w: w.zero_(),
        lambda w: w.data[:8].zero_(),
        lambda w: w.detach().T.data.view(40, 24).float().mul_(2),
        lambda w: w.chunk(2)[1].fill_(1),
        lambda w: w.__setitem__(0, 1),
        lambda w: w.__iadd__(1),
        lambda w: setattr(w, "data", values),
        lambda w: w.requires_grad_(),
        lambda w: w.numpy().fill(0),
        lambda w: nn.init.normal_(w),
        lambda w: nn.init.orthogonal_(w),
        lambda w: nn.functional.relu(w, inplace=True),
        lambda w: torch.add(values, 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: torch.utils.swap_tensors(w, values.clone()),
    ]
    with mode():
        for write in writes:
            with pytest.raises((KgenError, ValueError, RuntimeError), match=r"Linear's weight|read-only|weakref"):
                write(module.weight)
        weight = module.weight.requires_grad_(False)
        copies = [weight.clone(), weight + 0, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight.T)).T]
        assert all(torch.equal(own.mul_(2), 2 * values) for own in (*copies, torch.empty(24, 40).copy_(weight)))


@pytest.mark.parametrize("through", [dict, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_state_loads_only_into_the_same_format_and_shape(through, tmp_path):
    text = "format: two\nweights: 32\nlayout:\n  - d: f16\n  - q: u2[32]\nvalue: d * (q - %d)\n"
    for name, spec in {"a": text % 1, "b": text % 2, "c": "# The same.\n" + text % 1}.items():
        (tmp_path / f"{name}.yaml").write_text(spec)
    saved = Linear.from_float(nn.Linear(40, 24), tmp_path / "a.yaml")
    state = through(saved.state_dict())
    for columns, name, message in [(40, "b", "another format of that name"), (64, "a", "40 columns, not 64")]:
        module = Linear(columns, 24, format=tmp_path / f"{name}.yaml")
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state, strict=False)
        assert not module.dequantize().any()
    module = Linear(40, 24, format=tmp_path / "c.yaml", a8=True)
    module.load_state_dict(state)
    assert torch.equal(module.dequantize(), saved.dequantize())


def test_a_state_is_stored_as_plain_tensors():
    safetensors = pytest.importorskip("safetensors.torch")
    saved, file = stand_in("gptq"), io.BytesIO()
    torch.save(saved.state_dict(), file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state in (stored, safetensors.load(safetensors.save(saved.state_dict())), copy.deepcopy(saved.state_dict())):
        module = stand_in("gptq")
        module.load_state_dict(state)
        assert torch.equal(module(X), saved(X)) and {type(tensor) for tensor in state.values()} == {torch.Tensor}


# Tied weights


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(24, 40), nn.Linear(40, 40), nn.Linear(40, 24, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.body(self.embedding(ids)))


IDS = torch.arange(5)
ties = pytest.mark.skipif(torch.__version__ < "2.8", reason="tied weights stay in float")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.embedding.weight.neg_(),
        lambda model: model.embedding.weight.data[12:].zero_(),
        lambda model: model.head.weight[12:].zero_(),
        lambda model: setattr(model.embedding.weight, "data", X.repeat(8, 1)),
        lambda model: model.load_state_dict({"embedding.weight": X.repeat(8, 1)}, strict=False),
        lambda model: model.load_state_dict({"head.weight": X.repeat(8, 1)}, strict=False),
        lambda model: setattr(model.head, "weight", nn.Parameter(X.repeat(8, 1))),
    ],
)
@torch.no_grad()
@ties
def test_a_head_stays_tied_to_its_embedding(change):
    plain = Tied()
    model = copy.deepcopy(plain)
    assert replace_linears(model, "q8_0") == ["body", "head"] and model.head.weight is model.embedding.weight
    models = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    change(plain)
    for model in models:
        model(IDS)
        change(model)
        assert_close(model(IDS), plain(IDS))


@torch.no_grad()
@ties
def test_a_tie_holds_in_graphs_and_functional_calls_and_is_not_saved():
    plain = Tied()
    replace_linears(model := copy.deepcopy(plain), "q8_0")
    graphs, swapped = (
        [compiled(model), torch.export.export(model, (IDS,)).module()],
        {"embedding.weight": X.repeat(8, 1)},
    )
    assert_close(functional_call(model, swapped, IDS), functional_call(plain, swapped, IDS))
    for graph in graphs:
        graph(IDS)
        for each in (model, plain):
            each.embedding.weight.data[12:].neg_()
        assert_close(graph(IDS), plain(IDS))
    weights = model.head.dequantize()
    assert torch.equal(model.bfloat16().float().head.dequantize(), weights)
    assert [key for key in model.state_dict() if "head" in key] == ["head.w_q8_0", "head._extra_state"]


@torch.no_grad()
@ties
def test_loading_codes_reaches_a_tied_weight_unless_its_floats_are_loaded_too():
    model, other = Tied(), Tied()
    with torch.device("meta"):
        empty = Tied()
    for each in (model, other, empty):
        replace_linears(each, "q8_0")
    model.head.load_state_dict(other.head.state_dict())
    assert torch.equal(model.embedding.weight, other.head.dequantize())
    for each in (model, empty.to_empty(device="cpu")):
        each.load_state_dict(other.state_dict())
        assert torch.equal(each(IDS), other(IDS)) and torch.equal(each.embedding.weight, other.embedding.weight)
        assert_close(each.head.weight, other.head.weight)


@ties
def test_linears_that_share_a_weight_or_a_bias_go_on_sharing():
    model = nn.ModuleList(nn.Linear(40, 24) for _ in "abc")
    model[1].weight, model[2].bias = nn.Parameter(model[0].weight), model[0].bias
    assert not replace_linears(model, "q8_0").left
    for first, second, third in (model, copy.deepcopy(model)):
        assert first.prepared is second.prepared and first.bias is third.bias
        first.load_state_dict(stand_in().state_dict())
        assert torch.equal(second(X), functional_call(first, {"bias": second.bias}, X))
        first.weight = third.weight
        assert not torch.equal(first.dequantize(), second.dequantize())


@ties
@torch.no_grad()
def test_a_model_with_no_memory_is_loaded_and_tied_again():
    plain = Tied()
    with torch.device("meta"):
        replace_linears(model := Tied(), "q8_0")
    state = {key: tensor for key, tensor in plain.state_dict().items() if "head" not in key}
    model.load_state_dict(state, strict=False, assign=True)
    model.head.weight = model.embedding.weight
    assert_close(model(IDS), plain(IDS))


def test_a_tie_that_cannot_be_followed_stays_in_float():
    model = nn.ModuleList([nn.Linear(40, 24), nn.Linear(24, 40)])
    model[1].weight = nn.Parameter(model[0].weight.T)
    with pytest.warns(KgenWarning, match="shares memory"):
        assert replace_linears(model, "q8_0") == []


# Derivatives, autocast and rounding


def dual(module):
    with torch.no_grad(), forward_ad.dual_level():
        return module(forward_ad.make_dual(X, X))


def backward(module):
    x = X.clone().requires_grad_()
    y = module(x)
    assert torch.equal(y, module(X))
    (y.sum() + x.sum()).backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_no_derivative_is_taken_to_be_zero():
    module = stand_in()
    ways = [backward, dual, lambda f: torch.func.jvp(f, (X,), (X,)), lambda f: torch.func.jacrev(f)(X)]
    graphs = [torch.export.export(module, (X,)).module(), torch.fx.symbolic_trace(module)]
    cases = [(way, f) for way in ways for f in (module, Layer("quantize_e4m3_dynamic", {}), *graphs)]
    for way, function in cases:
        with pytest.raises(KgenError, match="no gradient"):
            way((lambda x, f=function: f(x)[1]) if type(function) is Layer else function)
    for function in (compiled(module), torch.jit.trace(module, X)):
        with pytest.raises(KgenError, match="no gradient"):
            backward(function)


@ties
def test_a_tied_weight_gets_no_partial_gradient():
    replace_linears(tied := Tied(), "q8_0")
    with pytest.raises(KgenError, match="no gradient"):
        (tied.head(X).sum() + tied.embedding(IDS).sum()).backward()


def test_the_bias_has_its_derivative_and_vmap_works():
    module = stand_in()
    assert torch.equal(torch.vmap(module, 1, 1)(X.expand(2, 3, 40)), module(X.expand(2, 3, 40)))
    tangent = torch.func.jvp(lambda bias: functional_call(module, {"bias": bias}, X), (module.bias,), (X[0, :24],))[1]
    assert torch.equal(tangent, X[0, :24].expand(3, 24))
    module.requires_grad_()(X.half()).sum().backward()
    assert module.bias.grad.tolist() == [3] * 24


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_gives_the_type_that_a_linear_gives(device):
    plain, x = nn.Linear(40, 24, device=device), X.to(device)
    module = Linear.from_float(plain, "q8_0")
    for function in (module, compiled(module), torch.export.export(module, (x,)).module()):
        with torch.autocast(device, torch.bfloat16):
            assert_close(function(x), plain(x))
        assert_close(function(x), plain(x))
    with torch.autocast(device, torch.float16):
        assert_close(module(x.bfloat16()), plain(x.bfloat16()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "bias"), [(torch.float16, -60000), (torch.bfloat16, -101376)])
def test_the_bias_is_added_before_rounding(device, dtype, bias):
    plain = nn.Linear(64, 1).requires_grad_(False)
    plain.weight.fill_(127 / 8), plain.bias.fill_(bias)
    module, x = Linear.from_float(plain, "q8_0").to(device, dtype), torch.full((1, 64), 100, device=device, dtype=dtype)
    for function in (module, torch.fx.symbolic_trace(module)):
        assert function(x).item() == 101600 + bias


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lazily_negated_tensor_has_its_values(device, dtype):
    module, x = Linear.from_float(nn.Linear(64, 8, bias=False), "q8_0").to(device), torch.randn(3, 64).to(device, dtype)
    lazy, y = torch._neg_view(-x), module(x)
    assert torch.equal(module(lazy), y) and torch.equal(dispatch(module.prepared, {"x": lazy}), y)
    fmt = kgen.load_format("q8_0")
    np.testing.assert_array_equal(fmt.quantize(lazy), fmt.quantize(x))
    with pytest.raises(KgenError, match="out is a lazily negated"):
        dispatch(module.prepared, {"x": x}, out=torch._neg_view(y))
    with pytest.raises(KgenError, match="x is a FakeTensor"):
        dispatch(module.prepared, {"x": torch._subclasses.FakeTensorMode().from_tensor(x)})
