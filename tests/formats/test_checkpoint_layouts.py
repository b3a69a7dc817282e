"""Checkpoints as their tools write them: borrows, bit planes, act-order and short last blocks."""

import checkpoints
import ml_dtypes
import numpy as np
import pytest
from format_samples import declare, gaussian, relative_error

import kgen
from kgen.runtime import dispatch, load, prepare, save, tpc
from kgen.spec.format_arrays import stored_arrays

LABELS = {"gptq": {}, "gptq_v2": {"zero_shift": 0}, "gptq_p": {"zero_shift": 0, "planes_from": 3}}


def assert_read_and_written(fmt, arrays, weights):
    """What kgen writes back is what it was given, but for a g_idx that says nothing."""
    np.testing.assert_array_equal(fmt.dequantize(arrays), weights, strict=True)
    spec = fmt.op().format
    written = stored_arrays(spec, spec.check_arrays("w", {"w": arrays})[2])
    assert arrays.keys() - written.keys() <= {"g_idx"}
    for name, array in written.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
    np.testing.assert_array_equal(fmt.dequantize(written), weights)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("bits", range(2, 9))
def test_gptq(label, bits):
    for group, k, order in [
        (128, 256, "plain"),
        (64, 160, "plain"),
        (32, 96, "act"),
        (128, 32, "plain"),
        (64, 288, "uneven"),
    ]:
        fmt = kgen.load_format("gptq", bits=bits, group=group, **LABELS[label])
        assert_read_and_written(fmt, *checkpoints.gptq(288, k, bits, group, label, order))


def test_a_zero_point_of_0_borrows_from_the_next_column():
    arrays = {
        "qweight": np.zeros((16, 8), np.int32),
        "qzeros": np.array([[0x777776F7]], np.int32),
        "scales": -np.ones((1, 8), np.float16),
    }
    assert kgen.load_format("gptq").dequantize(arrays)[:, 0].tolist() == [8, 0, 8, 8, 8, 8, 8, 8]
    assert kgen.load_format("gptq", borrow=0).dequantize(arrays)[:, 0].tolist() == [8, 0, 7, 8, 8, 8, 8, 8]


@pytest.mark.parametrize(
    ("name", "make", "sizes"),
    [
        ("awq", checkpoints.awq, (256,)),
        ("nvfp4_modelopt", checkpoints.modelopt, (256, 48, 16)),
        ("int8_row", checkpoints.int8_row, (256, 176, 1)),
        ("f8_e4m3(scaled=1)", checkpoints.ggml_fp8, (256, 33, 1)),
    ],
)
def test_other_layouts_with_whole_and_short_blocks(name, make, sizes):
    for k in sizes:
        assert_read_and_written(kgen.load_format(name), *make(16, k))


@pytest.mark.parametrize(("name", "n", "k"), [("gptq", 5, 136), ("gptq(bits=6)", 37, 144), ("nvfp4_modelopt", 3, 48)])
def test_the_quantizer_writes_short_blocks(name, n, k):
    fmt, values = kgen.load_format(name), np.abs(gaussian(n, k))  # whose zero points are 0
    assert relative_error(fmt.dequantize(fmt.quantize(values)), values) < 0.12
    with pytest.raises(kgen.KgenError, match=f"a row of {k - 1} values is not a multiple of"):
        fmt.quantize(values[:, 1:])


@pytest.mark.parametrize("target", ["c", "reference"])
@pytest.mark.parametrize("case", checkpoints.IRREGULAR)
def test_kernels_take_x_in_the_order_of_the_checkpoint(case, target):
    name, make = checkpoints.IRREGULAR[case]
    fmt, (arrays, weights) = kgen.load_format(name), make()
    np.testing.assert_array_equal(dispatch(fmt.op("dequantize_F"), {"w": arrays}, target=target), weights)
    for family, limit in [("linear_F", 1e-6), ("linear_F_a8", 1e-2)][: 1 + (name == "gptq")]:
        layer = prepare(fmt.op(family), {"w": arrays}, target=target)
        for rows in (1, 40):
            x = gaussian(rows, weights.shape[1])
            workspace = np.full(layer.workspace_bytes({"x": x}) + 1, 255, np.uint8)[1:]
            for given in (None, workspace, workspace):
                assert relative_error(dispatch(layer, {"x": x}, workspace=given), x @ weights.T.astype(float)) < limit


def test_padding_does_not_spread_an_infinity():
    arrays, weights = checkpoints.modelopt(8, 48)
    x = np.ones((2, 48), ml_dtypes.bfloat16)
    x[0, [0, -1]] = np.inf
    y = dispatch("linear_nvfp4_modelopt", {"x": x, "w": arrays}, target="reference")
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y.astype(float), x.astype(float) @ weights.T, rtol=2**-7)


@pytest.mark.filterwarnings("ignore:.*packed again")
@pytest.mark.parametrize("case", ["uneven groups", "short group"])
def test_a_saved_layer_keeps_its_columns(case, tmp_path):
    arrays, weights = checkpoints.IRREGULAR[case][1]()
    save(tmp_path / "layer.kgen", "linear_gptq", arrays)
    x = gaussian(1, weights.shape[1])
    for target in ("c", "reference"):
        assert relative_error(dispatch(load(tmp_path / "layer.kgen", target=target), {"x": x}), x @ weights.T) < 1e-6


@pytest.mark.parametrize(
    ("case", "what"), [("act-order", r"act-order \(g_idx\)"), ("short group", "a short last block")]
)
def test_gaudi_refuses_by_name(case, what):
    arrays, _ = checkpoints.IRREGULAR[case][1]()
    for attempt in (
        lambda: tpc.pack("linear_gptq", arrays),
        lambda: prepare("linear_gptq", arrays, target="tpc:model"),
    ):
        with pytest.raises(kgen.KgenError, match=f"Gaudi.*{what}"):
            attempt()


@pytest.mark.parametrize(
    ("g_idx", "message"),
    [
        (np.arange(256) // 64, "column 128 is in group 2, but there are 2 groups"),
        (np.arange(256) // 128 - 1, "column 0 is in group -1"),
        (np.zeros(255, np.int32), r"expected int32 \[256\]"),
        (np.zeros(256, np.float32), "got float32"),
    ],
)
def test_a_bad_group_index(g_idx, message):
    with pytest.raises(kgen.KgenError, match=f"g_idx: .*{message}"):
        prepare("linear_gptq", checkpoints.gptq(8, 256)[0] | {"g_idx": g_idx}, target="reference")


def test_act_order_needs_one_scale_for_a_block(tmp_path):
    fmt = declare(tmp_path, "s * q", "q: u4[32]", "s: f16[2]", more="storage: split\ngroup_index: g\n")
    with pytest.raises(kgen.KgenError, match="Act-order needs"):
        fmt.dequantize({"q": np.zeros((1, 32), np.uint8), "s": np.ones((1, 4), np.float16), "g": np.arange(64) % 2})


@pytest.mark.parametrize(
    ("line", "more", "message"),
    [
        ("q: u4[32] stripe 16", "last_block: short\n", "cannot stop inside a block"),
        ("q: u5[32] planes from 5", "", "`planes from` is for an unsigned integer that is `transposed`"),
        ("q: u4[32] transposed less 1", "", "`less` takes a value of the field"),
        ("q: u4[32] transposed packed along N less 16", "", "`less` takes a value of the field"),
        ("q: u4[32] transposed packed along N borrow 1", "", "needs `less`"),
    ],
)
def test_options_that_make_no_sense(tmp_path, line, more, message):
    with pytest.raises(kgen.KgenError, match=message):
        declare(tmp_path, "s * q", line, "s: f16", more=f"storage: split\n{more}")
