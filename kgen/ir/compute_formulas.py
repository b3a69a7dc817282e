"""`compute` in floats, as fusions of reduces over a row and over each of its blocks, for the stages of any target."""

from kgen.ir.compute import CODE_TYPES, LEAST_POWER, LEAST_ROW_SCALE, CodeType, Compute
from kgen.spec.expr import Expr, substituted
from kgen.spec.parse import parse_expression

_E4M3 = CODE_TYPES["e4m3"]


def _formula(text: str, **terms: Expr) -> Expr:
    return substituted(parse_expression(text, compares=True), terms)


def _power_below(size: Expr) -> Expr:
    """The power of two at or below a normal float under 2^100, by Rump's "unit in the first place"."""
    return _formula(f"abs(q - q * {1 - 2.0**-24})", q=_formula(f"size * {2**23 + 1}", size=size))


def _any_power_below(size: Expr) -> Expr:
    lift = _formula(f"where(size > 1, {2.0**-32}, {2.0**32})", size=size)
    return _formula("power / lift", power=_power_below(_formula("size * lift", size=size, lift=lift)), lift=lift)


def _power_above(size: Expr, least: float) -> Expr:
    return _formula(f"max(power * (1 + (power < size)), {least})", power=_any_power_below(size), size=size)


def _nearest(value: Expr, code: CodeType) -> Expr:
    """Adding a float whose last place is the spacing of the codes rounds half to even."""
    value = _formula(f"clip(value, {-code.largest}, {code.largest})", value=value)
    power = _power_below(_formula(f"max(abs(value), {2.0**code.least_exponent})", value=value))
    rounder = _formula(f"power * {1.5 * 2 ** (23 - code.mantissa)}", power=power)
    return _formula("value + rounder - rounder", value=value, rounder=rounder)


def row_scale(compute: Compute, x: Expr) -> Expr:
    size = _formula(f"amax(abs(x)) / {_E4M3.largest * compute.code_type.largest}", x=x)
    return _power_above(size, LEAST_ROW_SCALE)


def _block_scale(compute: Compute, x: Expr, row: Expr) -> Expr:
    """Infinity times 0 gives the NaN scale of a block that is not finite."""
    code, peak = compute.code_type, _formula("amax(abs(x))", x=x)
    scale = _formula(f"peak / {code.largest}", peak=peak)
    if compute.scale == "e4m3":
        scale = _formula("units * row", units=_nearest(_formula("scale / row", scale=scale, row=row), _E4M3), row=row)
    elif compute.scale == "ue8m0":
        scale = _formula(f"max(power / {code.top_power}, {LEAST_POWER})", power=_any_power_below(peak))
    elif compute.scale == "ue8m0_up":
        scale = _power_above(scale, LEAST_POWER)
    return _formula("scale + peak * 0", scale=scale, peak=peak)


def quantized_value(compute: Compute, x: Expr, row: Expr) -> Expr:
    """`row` is the scale of the row, or 1."""
    scale = _block_scale(compute, x, row)
    code = _nearest(_formula("where(scale > 0, x / scale, 0)", x=x, scale=scale), compute.code_type)
    return _formula("code * scale", code=code, scale=scale)
