"""Arrays that do not hold weights in a format are refused by name."""

import numpy as np
import pytest
from format_samples import gaussian

import kgen
from kgen.runtime import prepare


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (np.zeros((4, 287), np.uint8), "w: a row of uint8 .4, 287. has 287 bytes, which is not whole blocks of q4_k"),
        (np.zeros((4, 18), np.uint8), "144 bytes for every 256 weights. Is the buffer truncated"),
        (np.zeros(288, np.uint8), r"w: expected q4_k weights as uint8 \[N, bytes a row\], got uint8 \[288\]"),
        (np.zeros((4, 144), np.float32), "w: expected q4_k weights.*got float32.*quantize"),
        (b"\0" * 144, "w is a bytes"),
    ],
)
def test_bad_blocks(blocks, message):
    with pytest.raises(kgen.KgenError, match=message):
        prepare("linear_q4_k", {"w": blocks}, target="reference")
    with pytest.raises(kgen.KgenError, match="blocks"):
        kgen.load_format("q4_k").dequantize(blocks)


@pytest.mark.parametrize("name", ["gptq", "awq", "int4_g128", "matmul_nbits", "int8_row", "nvfp4_modelopt"])
def test_every_array_of_a_split_format_is_checked(name):
    fmt = kgen.load_format(name)
    arrays = fmt.quantize(gaussian(16, 512))
    for key, array in arrays.items():
        for axis in range(array.ndim - (name == "int8_row" and key == "weight")):  # whose rows may have any length
            with pytest.raises(kgen.KgenError, match=r"blocks\['\w+'\]: "):
                fmt.dequantize(arrays | {key: np.delete(array, range(array.shape[axis] // 2), axis)})
        if key != "zero_points":  # which has a default
            with pytest.raises(kgen.KgenError, match=f"{key}: missing"):
                fmt.dequantize({other: array for other, array in arrays.items() if other != key})


def test_a_scale_is_never_rounded_to_fit_its_field():
    fmt = kgen.load_format("awq")
    arrays = fmt.quantize(gaussian(8, 128))
    wider = arrays | {"scales": arrays["scales"].astype(np.float32)}
    np.testing.assert_array_equal(fmt.dequantize(wider), fmt.dequantize(arrays))
    with pytest.raises(kgen.KgenError, match=r"scales.*f16 does not hold exactly"):
        fmt.dequantize(wider | {"scales": wider["scales"] * np.float32(1.0001)})


def test_views_decode_as_their_copies_do():
    fmt = kgen.load_format("q5_0")
    blocks = fmt.quantize(gaussian(6, 96))
    expected = fmt.dequantize(blocks)
    np.testing.assert_array_equal(fmt.dequantize(np.asfortranarray(blocks)), expected)
    np.testing.assert_array_equal(fmt.dequantize(blocks[::-2, 22:]), expected[::-2, 32:])
