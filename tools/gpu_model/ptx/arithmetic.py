"""Opcodes that compute on a lane's own registers."""

from ..codes import CLASSES, PERMUTATIONS, ROUNDINGS, TYPES, Flag, Outcome
from .form import Form, Modifiers

_LESS, _EQUAL, _GREATER = Outcome.LESS, Outcome.EQUAL, Outcome.GREATER
_ORDERED = {"eq": _EQUAL, "ne": _LESS | _GREATER, "lt": _LESS, "le": _LESS | _EQUAL, "gt": _GREATER}
_ORDERED["ge"] = _GREATER | _EQUAL
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | Outcome.UNORDERED for name, outcomes in _ORDERED.items()},
    **{"lo": _LESS, "ls": _LESS | _EQUAL, "hi": _GREATER, "hs": _GREATER | _EQUAL},
    **{"num": _LESS | _EQUAL | _GREATER, "nan": Outcome.UNORDERED},
}


def _floating(m: Modifiers, op: str, kind: str) -> Form:
    m.flag("ftz", "sat", "relu", "NaN")
    m.take("approx", "full")
    return Form(op, kind, mode=m.rounding())


def _float_only(m: Modifiers) -> Form:
    return _floating(m, m.name, m.type())


def _number(m: Modifiers) -> Form:
    kind = m.type()
    if TYPES[kind] >= TYPES["e4m3"]:
        return _floating(m, "fma" if m.name == "mad" else f"f{m.name}", kind)
    if m.name in ("mul", "mad"):
        return Form(f"{m.name}_{m.need('lo', 'hi', 'wide')}", kind)
    if m.name in ("min", "max"):
        m.flag("relu")
    return Form(f"{m.name}_sat" if m.name in ("add", "sub") and m.take("sat") else m.name, kind)


def _plain(m: Modifiers) -> Form:
    return Form(m.name, m.type())


def _bfind(m: Modifiers) -> Form:
    m.flag("shiftamt")
    return _plain(m)


def _narrow_product(m: Modifiers) -> Form:
    m.flag("hi")
    m.take("lo")
    return Form("mul24", m.type())


def _field(m: Modifiers) -> Form:
    m.flag("clamp")
    m.take("wrap")
    return _plain(m)


def _prmt(m: Modifiers) -> Form:
    return Form("prmt", m.type(), mode=PERMUTATIONS.index(m.take(*PERMUTATIONS) or "free"))


def _funnel_shift(m: Modifiers) -> Form:
    m.flag_as("l", Flag.LEFT)
    m.take("r")
    return _field(m)


def _two_types(m: Modifiers) -> Form:
    m.flag("hi", "ftz")
    m.take("lo")
    return Form(m.name, m.type(), m.type())


def _compare(m: Modifiers) -> Form:
    outcomes = _COMPARISONS[m.need(*_COMPARISONS)]
    m.flag("and", "or", "xor", "ftz")
    result = m.type() if m.name == "set" else "pred"
    return Form(m.name, m.type(), result, outcomes)


def _testp(m: Modifiers) -> Form:
    return Form("testp", m.type(), mode=m.index(CLASSES))


def _cvt(m: Modifiers) -> Form:
    m.flag("sat")
    if m.take("pack"):
        m.take("b32")
        return Form("cvt_pack", m.type(), m.type())
    m.flag("ftz", "relu", "satfinite")
    if integral := m.take("rni", "rzi", "rmi", "rpi"):
        m.flags |= Flag.INTEGRAL
    return Form("cvt", m.type(), m.type(), ROUNDINGS.index(integral[:2]) if integral else m.rounding())


DECODERS = {
    **dict.fromkeys(("add", "sub", "mul", "mad", "div", "min", "max", "abs", "neg"), _number),
    **dict.fromkeys(("fma", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh", "copysign"), _float_only),
    **dict.fromkeys(("mov", "selp", "rem", "sad", "and", "or", "xor", "not", "cnot", "shl", "shr"), _plain),
    **dict.fromkeys(("popc", "clz", "brev", "bfe", "bfi", "lop3"), _plain),
    **{"mul24": _narrow_product, "mad24": _narrow_product, "bmsk": _field, "szext": _field, "prmt": _prmt},
    **dict.fromkeys(("dp4a", "dp2a", "slct"), _two_types),
    **{"set": _compare, "setp": _compare, "testp": _testp, "cvt": _cvt, "bfind": _bfind, "shf": _funnel_shift},
}
