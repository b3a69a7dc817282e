"""The layers in v1/ are as the first release saved them. Never change them: add a folder for a new version."""

from pathlib import Path

import numpy as np
import pytest

from kgen.runtime import dispatch, load

LAYERS = Path(__file__).parent / "v1/layers"

pytestmark = pytest.mark.filterwarnings("ignore:.*packed again")


def test_a_layer_in_a_format_of_its_own():
    x = np.zeros((2, 32), np.float32)
    x[:, :2] = [[127, 10], [-127, 10]]  # the weights are 0.5 * [1, 2, 0, ...]
    assert dispatch(load(LAYERS / "gate_packed.kgen"), {"x": x}).tolist() == [[73.5], [0]]


def test_weights_in_several_arrays():
    assert dispatch(load(LAYERS / "gptq.kgen"), {}).tolist() == [[(k % 8 - 2) / 2 for k in range(128)]] * 8


def test_a_convolution():
    x = np.array([9, 7], np.uint8).reshape(1, 1, 2, 1)  # [padding, -1, -3] by [3, -4], plus 1
    assert dispatch(load(LAYERS / "conv.kgen"), {"x": x}).ravel().tolist() == [105, 110]


@pytest.mark.parametrize("name", ["bits4", "bits5"])
def test_gptq_layers_are_read_by_the_spec_that_they_carry(name):
    """Today's gptq would take a borrow from their zero points of 0, and read 5 bits as planes."""
    folder = LAYERS.parent / "gptq"
    np.testing.assert_array_equal(dispatch(load(folder / f"{name}.kgen"), {}), np.load(folder / "weights.npz")[name])
