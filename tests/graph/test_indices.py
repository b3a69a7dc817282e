"""An index out of range is an error, wherever it comes from. NumPy's indexing is the oracle."""

import numpy as np
import pytest
from graph_kit import Net
from header_programs import AS_C, HeaderProgram

import kgen
from kgen.errors import TensorError

TABLE = np.arange(30, dtype=np.float32).reshape(5, 6)
CODES = np.arange(30, dtype=np.int8).reshape(5, 6)


def computed(net, x):
    return net.Max(x, np.int64(-(2**40)))


def every_other(net, x):
    return net.Slice(x, np.int64([0]), np.int64([9]), np.int64([0]), np.int64([2]))


# Each has x of shape [3, 2], a model, what it gives, and the length of the axis that x[0, 1] indexes.
CASES = {
    "Gather": (lambda net, x: net.Gather(TABLE, computed(net, x), axis=1), lambda x: TABLE[:, x], 6),
    "a strided view": (lambda net, x: net.Gather(TABLE, every_other(net, x)), lambda x: TABLE[x[::2]], 5),
    "codes": (lambda net, x: net.Gather(net.DequantizeLinear(CODES, 2.0), computed(net, x)), lambda x: 2 * TABLE[x], 5),
    "GatherElements": (
        lambda net, x: net.GatherElements(TABLE, computed(net, x), axis=1),
        lambda x: np.take_along_axis(TABLE[:3], x, 1),
        6,
    ),
    "GatherND": (lambda net, x: net.GatherND(TABLE, x), lambda x: TABLE[x[:, 0], x[:, 1]], 6),
}
GOOD = np.int64([[-4, 4], [0, -1], [3, 2]])


def with_index(index):
    x = GOOD.copy()
    x[0, 1] = index
    return x


def built(case):
    net = Net()
    return net.model(CASES[case][0](net, net.input(GOOD)))


@pytest.mark.parametrize("target", ["c", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_an_index_out_of_range_raises(case, target):
    _, oracle, length = CASES[case]
    model = kgen.compile(built(case), target=target)
    for index in (length, -length - 1, 2**32, 2**63 - 1):
        with pytest.raises(TensorError, match=f"index {index} is outside a table of {length} entries"):
            model.run({"x": with_index(index)})
    for index in (length - 1, -length):
        np.testing.assert_array_equal(*model.run({"x": with_index(index)}).values(), oracle(with_index(index)))


def test_a_table_of_one_entry():
    net = Net()
    model = kgen.compile(net.model(net.Gather(TABLE[:1], computed(net, net.input(np.int64([0, -1]))))))
    np.testing.assert_array_equal(*model.run(net.feed).values(), TABLE[[0, 0]])
    with pytest.raises(TensorError, match="index 1 is outside"):
        model.run({"x": np.int64([0, 1])})


def test_what_a_strided_view_skips_is_no_index():
    x = GOOD * [[1], [99], [1]]
    np.testing.assert_array_equal(*kgen.compile(built("a strided view")).run({"x": x}).values(), TABLE[x[::2]])


def test_a_header_returns_bad_index(tmp_path):
    program = HeaderProgram(built("GatherND"), {"x": GOOD}, tmp_path, target="c:portable")
    program.build(("cc", *AS_C))
    np.testing.assert_array_equal(*program.run({"x": GOOD}).values(), TABLE[GOOD[:, 0], GOOD[:, 1]])
    with pytest.raises(RuntimeError, match="returned 3"):
        program.run({"x": with_index(6)})
