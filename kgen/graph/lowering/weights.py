"""Integer weights for float activations, as a format that the matmul kernels decode on the fly."""

from typing import NamedTuple

import numpy as np

from kgen.graph.elementwise import F32
from kgen.ir.blocks import check_blocks
from kgen.ir.op import Tensor
from kgen.spec.dtypes import U8
from kgen.spec.format import Format, read_format
from kgen.spec.format_columns import groups_in_order, with_groups

_GROUPS = (256, 128, 64, 32, 16)


class FormatWeights(NamedTuple):
    format: Format
    arrays: dict[str, np.ndarray]  # as `prepare` takes them
    bits: int
    shape: tuple[int, int]


def packed(codes: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> FormatWeights | str:
    """For codes [N, K], with a grid that broadcasts against them. A text says why there is no format for them."""
    rows, depth = codes.shape
    if codes.dtype.kind not in "iu" or codes.itemsize > 1 or not codes.size:
        return f"the weights are {codes.dtype.name}{list(codes.shape)}"

    def grouped(parameter: np.ndarray, group: int) -> np.ndarray:
        """A short last block is filled up with its last value."""
        whole = np.broadcast_to(parameter, codes.shape)
        return (np.pad(whole, ((0, 0), (0, -depth % group)), "edge") if depth % group else whole).reshape(
            rows, -1, group
        )

    def is_level(group: int) -> bool:
        along_k = (grouped(parameter, group) for parameter in (scale, zero_point) if parameter.shape[-1] > 1)
        return all((values == values[..., :1]).all() for values in along_k)

    # Whole blocks come first. Otherwise the size counts, with about six bytes for a block's scale and zero point.
    by_size = sorted(_GROUPS, key=lambda group: depth % group and -(-depth // group) * (group + 6))
    if (group := next(filter(is_level, by_size), None)) is None:
        return f"the weights' scales change more often than once in {_GROUPS[-1]} columns"
    zeros = grouped(zero_point, group)[..., 0].astype(np.int16)
    low, high = min(int(codes.min()), zeros.min()), max(int(codes.max()), zeros.max())
    # The format's codes are unsigned, so signed ones move up by half their range.
    bits, lift = next(
        (bits, lift)
        for bits in (2, 4, 8)
        for lift in [2 ** (bits - 1) * (codes.dtype.kind == "i")]
        if low + lift >= 0 and high + lift < 2**bits
    )
    arrays = {
        "B": _bytes(grouped(codes, group).reshape(rows, -1).astype(np.int16) + lift, bits).reshape(*zeros.shape, -1),
        "scales": np.ascontiguousarray(grouped(scale, group)[..., 0], F32),
        "zero_points": _bytes(zeros + lift, bits),
    }
    fmt = read_format("matmul_nbits", group=group, bits=bits)
    blocks = check_blocks(Tensor("w", U8, ("N", "K"), fmt), {"w": arrays})[1]
    return FormatWeights(fmt, with_groups(fmt, blocks, groups_in_order(fmt, depth)), bits, (rows, depth))


def _bytes(values: np.ndarray, bits: int) -> np.ndarray:
    """Low bits first, with each row padded to whole bytes."""
    count = 8 // bits
    padded = np.pad(values.astype(np.uint8), ((0, 0), (0, -values.shape[1] % count)))
    return np.bitwise_or.reduce([padded[:, place::count] << np.uint8(place * bits) for place in range(count)])
