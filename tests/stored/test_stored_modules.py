"""The PyTorch states and pickles in v1/ are as the first release wrote them. Never change them."""

import copy
from pathlib import Path

import numpy as np
import pytest

import kgen

torch = pytest.importorskip("torch")
from kgen.torch import Layer, Linear  # noqa: E402

V1 = Path(__file__).parent / "v1"


def opened(folder, fresh):
    """From the pickle, from the state with and without `assign`, and from each of those as it is stored today."""
    models = [torch.load(V1 / folder / "modules.pt", weights_only=False), fresh(), fresh()]
    models[1].load_state_dict(torch.load(V1 / folder / "state.pt"))
    models[2].load_state_dict(dict(torch.load(V1 / folder / "state.pt")), assign=True)
    (again := fresh()).load_state_dict(models[0].state_dict())
    return [*models, again, copy.deepcopy(models[0])]


def test_modules_give_the_results_that_they_gave():
    def fresh():
        own = Linear(32, 4, bias=False, format=V1 / "specs/packed.yaml", a8=True)
        layer = Layer("quantize_i8", {"y_scale": 1.0, "y_zero_point": 0})
        return torch.nn.ModuleDict({"padded": Linear(40, 4, format="q8_0"), "own": own, "layer": layer})

    results = torch.load(V1 / "torch/results.pt")
    for model in opened("torch", fresh):
        for name, module in model.items():
            torch.testing.assert_close(module(results["x"][:, : getattr(module, "in_features", 40)]), results[name])


def test_gptq_weights_keep_their_values():
    def fresh():
        formats = {f"bits{bits}": kgen.load_format("gptq", group=32, bits=bits) for bits in (2, 3, 4, 5)}
        modules = {name: Linear(64, 8, bias=False, format=fmt) for name, fmt in formats.items()}
        return torch.nn.ModuleDict(modules | {"nvfp4": Linear(48, 8, bias=False, format="nvfp4_modelopt")})

    weights = np.load(V1 / "gptq/weights.npz")
    for model in opened("gptq", fresh):
        for name, module in model.items():
            np.testing.assert_array_equal(module.dequantize(), weights[name], name)


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
def test_bare_gptq_arrays_are_read_with_the_documented_parameters(bits):
    state = torch.load(V1 / "gptq/state.pt")
    arrays = {key.rpartition("_")[2]: tensor for key, tensor in state.items() if key.startswith(f"bits{bits}.")}
    fmt = kgen.load_format("gptq", group=32, bits=bits, borrow=0, planes_from=8)
    np.testing.assert_array_equal(fmt.dequantize(arrays), np.load(V1 / "gptq/weights.npz")[f"bits{bits}"])
