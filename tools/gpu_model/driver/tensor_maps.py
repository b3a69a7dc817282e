"""cuTensorMapEncodeTiled, with the rules that cuda.h states for it."""

import ctypes
import struct
from ctypes import c_uint32, c_uint64

from ..abi import Unsigned, call, read
from ..codes import TENSOR_MAP_MAGIC, Status
from ..errors import require
from ..state import state
from .devices import current_device

_ELEMENT_SIZES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)  # CUtensorMapDataType, up to BFLOAT16
_SWIZZLE_WIDTHS = (16, 32, 64, 128)  # CUtensorMapSwizzle; the first is none
_LAYOUT = struct.Struct("<4Q5Q5Q5H6x")  # TensorMap in csrc/bulk_copies.c


def _rule(condition: object, message: str) -> None:
    require(condition, Status.INVALID_VALUE, message)


def _modelled(condition: object, feature: str) -> None:
    require(condition, Status.NOT_SUPPORTED, f"{feature} is not modelled")


@call("cuTensorMapEncodeTiled")
def encode_tiled(
    out: int,
    data_type: Unsigned,
    rank: Unsigned,
    base: int,
    sizes_pointer: int,
    strides_pointer: int,
    box_pointer: int,
    steps_pointer: int,
    interleave: Unsigned,
    swizzle: Unsigned,
    l2_promotion: Unsigned,
    fill: Unsigned,
) -> None:
    current_device()
    require(state.settings.architecture.major >= 9, Status.NOT_SUPPORTED, "tensor maps need sm_90 or later")
    _rule(out and out % 64 == 0, "the tensor map is not aligned to 64 bytes")
    _rule(1 <= rank <= 5, f"the rank is {rank}, not 1 to 5")
    _rule(base and base % 16 == 0, f"the tensor's address {base:#x} is not a multiple of 16")
    _rule(l2_promotion <= 3, f"{l2_promotion} is not an L2 promotion")
    _modelled(data_type < len(_ELEMENT_SIZES), f"data type {data_type}")
    _modelled(swizzle < len(_SWIZZLE_WIDTHS), f"swizzle {swizzle}")
    _modelled(not interleave and not fill, "an interleaved layout or a NaN fill")

    element, width = _ELEMENT_SIZES[data_type], _SWIZZLE_WIDTHS[swizzle]
    sizes, box = list(read(c_uint64 * rank, sizes_pointer)), list(read(c_uint32 * rank, box_pointer))
    strides = list(read(c_uint64 * (rank - 1), strides_pointer)) if rank > 1 else []
    steps = list(read(c_uint32 * rank, steps_pointer))
    _rule(all(1 <= size <= 2**32 for size in sizes), f"the sizes {sizes} are not from 1 to 2^32")
    _rule(all(s % 16 == 0 and s < 2**40 for s in strides), f"the strides {strides} are not multiples of 16 below 2^40")
    strides.insert(0, element)
    nested = all(strides[d + 1] >= strides[d] * sizes[d] for d in range(rank - 1))
    _rule(nested, f"the strides {strides[1:]} are too short for the sizes {sizes}")
    _rule(all(1 <= side <= 256 for side in box), f"the box {box} has a side that is not from 1 to 256")
    _rule(all(1 <= step <= 8 for step in steps), f"the element strides {steps} are not from 1 to 8")
    row_bytes = box[0] * element
    _rule(row_bytes % 16 == 0, f"the box's inner side is {row_bytes} bytes, not a multiple of 16")
    _rule(not swizzle or row_bytes <= width, f"the box's inner side is {row_bytes} bytes, above the swizzle's {width}")
    _modelled(not swizzle or row_bytes == width, "a box narrower than its swizzle")
    _modelled(set(steps[1:]) <= {1}, "an element stride above 1")

    padding = [0] * (5 - rank)
    encoded = _LAYOUT.pack(TENSOR_MAP_MAGIC, base, rank, width, *sizes, *padding, *strides, *padding, *box, *padding)
    ctypes.memmove(out, encoded, len(encoded))
