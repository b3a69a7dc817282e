"""How far a GPU's float sums may stray beyond float32's own rounding, as a share of sum(abs(x) * abs(w)).

A tensor core lines a few products up under the largest, and cuts off the bits that do not fit. So unlike rounding
errors its errors have one sign, and they add up where the products have one sign too.
"""

from kgen.emitters.cuda.packing.forms import block_scales, e4m3_levels, has_weight_tiles, weight_layout
from kgen.emitters.cuda.schedule.attention.operands import attention_tolerance
from kgen.emitters.cuda.schedule.machine import GpuMachine, usual_machine
from kgen.ir.axes import matrix_form
from kgen.ir.fused import fused_form
from kgen.ir.op import Op
from kgen.spec.dtypes import BF16, E4M3, F16, I8

_LOSS_OF_A_PRODUCT = 2.0**-23  # of 16-bit floats; sm_80 keeps 24 bits, and cuts each sum of eight once more
_LOSS_OF_FP8 = 2.0**-5  # 13 bits are kept, and at most 128 products are added before they join a float32
_LOSS_OF_A_SUB_BLOCK = 2.0**-14  # 128 weights, each of which is up to six products
_HOPPER = usual_machine("sm_90a")
_USUAL_LOSS_OF_FP8, _USUAL_LOSS_OF_A_ROW = 2.0**-10, 2.0**-14


def may_round_weights(op: Op) -> bool:
    """Weights in a format may be rounded to x's type where the output is rounded as coarsely anyway."""
    op = matrix_form(op) or op
    x, coarse = op.x, all(y.dtype in (op.x.dtype, BF16) or y.dtype.is_fp8 for y in op.outputs)
    are_codes = all(w.format or (op.is_fused and w.dtype in (I8, E4M3)) for w in op.weights)
    # Short codes by scales of at most four bits are exact in bf16.
    is_exact = not x.compute_block or (x.dtype == BF16 and x.compute.fits_bytes and x.compute.scale != "f32")
    return op.is_gemm and are_codes and x.dtype in (F16, BF16) and coarse and is_exact and not op.prologue


def multiplies_fp8(op: Op, machine: GpuMachine) -> bool:
    """Whether `wgmma` can take a matmul's quantized activations and its levels as FP8."""
    if not (machine.has_wgmma and op.x.compute_block and op.x.compute.codes in ("e4m3", "e5m2")):
        return False
    layout = weight_layout(op) if has_weight_tiles(op) else None
    return bool(layout and layout.cell != 16 and layout.sub_block >= 32 and e4m3_levels(layout.form))


def _matmuls(op: Op) -> list[Op]:
    form = fused_form(op) if op.is_fused else None
    return [gemm.op for gemm in form.gemms] if form else [matrix_form(op) or op]


def _has_fp8_sums(op: Op, machine: GpuMachine) -> bool:
    return any(each.x.dtype.is_fp8 or multiplies_fp8(each, machine) for each in _matmuls(op))


def _sums_whole_rows(op: Op, machine: GpuMachine) -> bool:
    """On tensor cores, with no rounded operand."""
    return any(
        machine.has_scaled_mma and block_scales(each) if has_weight_tiles(each) else each.x.dtype in (F16, BF16)
        for each in _matmuls(op)
    )


def rounding_tolerance(op: Op, machine: GpuMachine) -> float:
    """For a matmul on sampled inputs, whose signs are mixed."""
    if not op.is_gemm:
        return 0.0
    if may_round_weights(op):  # a weight, its scale and its offset are each rounded once at most
        return 4 * (2.0**-8 if op.x.dtype == BF16 else 2.0**-11)
    return _USUAL_LOSS_OF_FP8 if _has_fp8_sums(op, machine) else _USUAL_LOSS_OF_A_ROW * _sums_whole_rows(op, machine)


def error_bound(op: Op, k: int, machine: GpuMachine = _HOPPER) -> float:
    """For any inputs, with k products in a sum."""
    if op.kind == "attention":  # for an f32 output, tensor cores add no more than a head's or a tile's products
        return attention_tolerance(op) + (_LOSS_OF_A_SUB_BLOCK if op.output.dtype.size == 4 else k * _LOSS_OF_A_PRODUCT)
    if not op.is_gemm or op.sum_type.is_integer:
        return 0.0
    if _has_fp8_sums(op, machine):
        return _LOSS_OF_FP8
    if may_round_weights(op):
        return rounding_tolerance(op, machine) + k * _LOSS_OF_A_PRODUCT
    in_sub_blocks = op.is_fused or _matmuls(op)[0].format is not None
    return _LOSS_OF_A_SUB_BLOCK * in_sub_blocks + k * _LOSS_OF_A_PRODUCT * _sums_whole_rows(op, machine)
