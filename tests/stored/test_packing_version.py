"""A pickled layer opens in any release with the same PACKING_VERSION, so its packing may change only with that.

When the first test fails, raise PACKING_VERSION, and run this file to record the packings of the new version.
"""

import hashlib
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest

from kgen.emitters.c.isa import ISAS
from kgen.emitters.cuda.target import TARGET as CUDA
from kgen.emitters.target import PACKING_VERSION
from kgen.graph.headers.c import _bind_here
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.runtime import dispatch, prepare
from kgen.runtime.c.backend import CBackend
from kgen.runtime.checks import check_constants

FOLDER = Path(__file__).parent / f"packing_{PACKING_VERSION}"


def codes(*shape):
    """Bytes that are finite wherever a format reads them as float16."""
    return (np.arange(math.prod(shape)) ** 2 % 251 % 59).astype(np.uint8).reshape(shape)


def bytes_by_bytes(*shape):
    grids = {"w_scale": 0.25, "x_scale": 0.5, "x_zero_point": 3, "y_scale": 512.0, "y_zero_point": 7}
    return {"w": codes(*shape).view(np.int8) - 30, "bias": np.arange(shape[0]), **grids}


LAYERS = {
    "bytes": ("linear_w8a8", bytes_by_bytes(70, 37), {}, codes(3, 37)),
    "format": ("linear_q4_k_a8", {"w": codes(20, 288)}, {}, codes(3, 512).astype(np.float32)),
    "convolution": ("conv2d_w8a8", bytes_by_bytes(20, 3, 3, 5), {"stride": 2}, codes(1, 5, 5, 5)),
    "depthwise": ("conv2d_w8a8", bytes_by_bytes(20, 3, 3, 1), {"groups": 20}, codes(1, 4, 4, 20)),
}


def packings():
    found = {}
    for label, (name, given, attributes, _) in LAYERS.items():
        op = load_op(name)
        constants = check_constants(op, given, read_attributes(op, attributes))
        layers = {isa: CBackend(ISAS[isa], _bind_here).pack(op, constants) for isa in ISAS}
        packed = {isa: (layer.arrays, layer.facts) for isa, layer in layers.items()}
        packed["cuda"] = CUDA.family(op, constants.shapes, "sm_90a").pack(op, constants)
        for machine, (arrays, facts) in packed.items():
            content = json.dumps([facts, {key: array.tobytes().hex() for key, array in arrays.items()}], sort_keys=True)
            found[f"{label} {machine}"] = hashlib.sha256(content.encode()).hexdigest()[:16]
    return found


def portable(label):
    name, given, attributes, _ = LAYERS[label]
    return prepare(name, given, target="c:portable", **attributes)


def test_layers_are_packed_as_this_version_packed_them():
    assert packings() == json.loads((FOLDER / "checksums.json").read_text())


@pytest.mark.parametrize("label", LAYERS)
def test_a_pickle_of_this_version_opens(label):
    name, given, attributes, x = LAYERS[label]
    layer = pickle.loads((FOLDER / "layers.pickle").read_bytes())[label]
    expected = dispatch(name, given | {"x": x}, target="reference", **attributes)
    np.testing.assert_allclose(dispatch(layer, {"x": x}), expected, rtol=1e-4)


if __name__ == "__main__":
    FOLDER.mkdir()
    (FOLDER / "checksums.json").write_text(json.dumps(packings(), indent=1) + "\n")
    (FOLDER / "layers.pickle").write_bytes(pickle.dumps({label: portable(label) for label in LAYERS}, 4))
