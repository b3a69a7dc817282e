"""How far a GPU's float sums may stray beyond float32's own rounding, as a share of sum(abs(x) * abs(w)).

A tensor core lines a few products up under the largest, and cuts off the bits that do not fit. So unlike rounding
errors its errors have one sign, and they add up where the products have one sign too.
"""

from kgen.ir.op import Op
from kgen.spec.dtypes import BF16, F16

_LOSS_OF_A_PRODUCT = 2.0**-23  # of 16-bit floats; sm_80 keeps 24 bits, and cuts each sum of eight once more
_LOSS_OF_FP8 = 2.0**-5  # 13 bits are kept, and at most 128 products are added before they join a float32
_LOSS_OF_A_SUB_BLOCK = 2.0**-14  # 128 weights, each of which is up to six products


def may_round_weights(op: Op) -> bool:
    """Weights in a format may be rounded to x's type where the output is rounded as coarsely anyway."""
    coarse = op.output.dtype in (op.x.dtype, BF16) or op.output.dtype.is_fp8
    return op.format is not None and op.x.dtype in (F16, BF16) and coarse and not op.x.compute_block


def rounding_tolerance(op: Op) -> float:
    """For a matmul on sampled inputs, whose signs are mixed."""
    if not op.is_gemm:
        return 0.0
    if op.x.dtype.is_fp8:
        return 2.0**-10
    # A weight, its scale and its offset are each rounded once at most.
    return 4 * (2.0**-8 if op.x.dtype == BF16 else 2.0**-11) if may_round_weights(op) else 0.0


def error_bound(op: Op, k: int) -> float:
    """For any inputs, with k products in a sum."""
    if not op.is_gemm or op.sum_type.is_integer:
        return 0.0
    if op.x.dtype.is_fp8:
        return _LOSS_OF_FP8
    if op.format and not may_round_weights(op):
        return _LOSS_OF_A_SUB_BLOCK
    return rounding_tolerance(op) + k * _LOSS_OF_A_PRODUCT if op.x.dtype in (F16, BF16) else 0.0
