"""Reads the `grid` of a tensor."""

from typing import Any

from kgen.ir.op import REST, Grid, Layout, Tensor
from kgen.ops.rules import Refusal
from kgen.ops.schema import GridSpec
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import BOOL, FLOATS, I32, DType

FIXED_POINT: dict[str, Any] = {"fixed_single": "single", "fixed_double": "double"}


def read_grid(keys: Keys, tensor: Tensor, spec: GridSpec | str, is_integer: bool) -> Grid:
    """`is_integer` says that the op is in integer arithmetic."""
    dtype, is_output = tensor.dtype, keys[0] == "output"
    if not isinstance(spec, GridSpec):
        if dtype != I32:
            raise Refusal(keys, f"codes on the accumulator's grid are i32, not {dtype}")
        return Grid(dtype.low, dtype.high, accumulator=True)
    if spec.snap != (dtype in FLOATS) or (spec.snap and not (is_output and spec.range and not spec.dynamic)):
        raise Refusal(
            keys,
            "a grid is for integer or FP8 codes. A float output can hold the values of codes, "
            "as in {snap: true, range: [-128, 127]}",
        )
    if dtype == BOOL or dtype.size > 4:
        raise Refusal(keys, f"{dtype} cannot hold codes. Remove the grid")
    if not (spec.saturate or (dtype.is_fp8 and is_output)):
        raise Refusal((*keys, "saturate"), "only an FP8 output can overflow. Remove this key")
    if dtype.is_fp8 and spec.symmetric is False:
        raise Refusal((*keys, "symmetric"), "FP8 grids have no zero point. Remove this key")
    fixed_point = FIXED_POINT.get(spec.rounding)
    if fixed_point and not (is_output and is_integer):
        raise Refusal((*keys, "rounding"), "fixed-point rounding is for the output of an op in integer arithmetic")
    if is_integer and not fixed_point and spec.rounding != "half_even":
        raise Refusal((*keys, "rounding"), "integer arithmetic rounds by fixed_single or fixed_double")
    rounding: Any = "half_even" if fixed_point else spec.rounding
    return Grid(
        *_code_range(keys, I32 if spec.snap else dtype, spec),
        *_block_shape(keys, tensor.layout, spec),
        symmetric=dtype.is_fp8 or (spec.dynamic if spec.symmetric is None else spec.symmetric),
        dynamic=spec.dynamic,
        rounding=rounding,
        zero_point_first=spec.zero_point == "before_rounding",
        scaled=not is_integer,
        fixed_point=fixed_point,
        saturate=spec.saturate,
        snapped=spec.snap,
    )


def _block_shape(keys: Keys, layout: Layout, spec: GridSpec) -> tuple[Layout, tuple[int, ...]]:
    """The layout of the scales, and the length of a block along each of its axes."""
    per = [] if spec.per == "tensor" else [spec.per] if isinstance(spec.per, str) else spec.per
    for axis in per:
        if axis not in layout:
            raise Refusal((*keys, "per"), f"this tensor has no axis {axis!r}. {suggest(axis, [*layout, 'tensor'])}")
    given = [1] * len(per) if spec.block is None else spec.block if isinstance(spec.block, list) else [spec.block]
    if len(given) != len(per) or (spec.block and len(set(per)) < len(per)):
        example = "as in {per: K, block: 32} or {per: [N, K], block: [128, 128]}"
        raise Refusal((*keys, "block"), f"give one length for each axis of `per`, {example}")
    lengths = (dict.fromkeys(layout, 1) if isinstance(spec.block, int) else {}) | dict(zip(per, given, strict=True))
    if lengths.get(REST, 1) > 1:
        raise Refusal((*keys, "block"), f"{REST} cannot be cut into blocks. Name the axis")
    axes = tuple(axis for axis in layout if axis in lengths)
    return axes, tuple(lengths[axis] for axis in axes) if max(given, default=1) > 1 else ()


def _code_range(keys: Keys, dtype: DType, spec: GridSpec) -> tuple[float, float]:
    if dtype.is_fp8:
        for key in ("narrow", "bits", "range", "rounding", "zero_point"):
            if getattr(spec, key) != GridSpec.model_fields[key].default:
                raise Refusal((*keys, key), f"{dtype} rounds half to even and saturates at {dtype.high:g}. Remove this")
        return dtype.low, dtype.high
    if spec.range:
        low, high = spec.range
        if spec.narrow or spec.bits is not None:
            raise Refusal((*keys, "range"), "`range` takes the place of `bits` and `narrow`. Give one or the other")
        if not dtype.low <= low < high <= dtype.high:
            raise Refusal((*keys, "range"), f"expected [low, high] within [{dtype.low}, {dtype.high}]")
        return low, high
    bits = 8 * dtype.size if spec.bits is None else spec.bits
    if not 1 <= bits <= 8 * dtype.size:
        raise Refusal((*keys, "bits"), f"{dtype} holds codes of 1 to {8 * dtype.size} bits, not {bits}")
    if bits == 1 and spec.narrow:
        raise Refusal((*keys, "narrow"), "a narrow range of one bit has only one code. Remove this key")
    if dtype.low < 0:
        return -(2 ** (bits - 1)) + spec.narrow, 2 ** (bits - 1) - 1
    return 0, 2**bits - 1 - spec.narrow
