"""The attributes of an op, checked, and the windows that they make."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.errors import KgenError
from kgen.ir.axes import roles
from kgen.ir.dims import Dim, Symbolic, ceil_div, maximum, minimum
from kgen.ir.op import Op
from kgen.ir.problem import Window
from kgen.ir.reductions import SELECTIONS
from kgen.ir.rows import calls_of
from kgen.spec.document import brief, suggest
from kgen.spec.dtypes import F32

MAX_ATTRIBUTE = 2**20

_SAME = ("same_upper", "same_lower")
_SLIDING = ("stride", "padding", "dilation")


@dataclass(frozen=True)
class Attributes:
    """Each tuple has an entry for each spatial axis. Attention has one `window`, or none."""

    stride: tuple[int, ...] = ()
    padding: tuple[tuple[Dim, Dim], ...] | str = ()  # or one of _SAME
    dilation: tuple[int, ...] = ()
    input_dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    reverse: tuple[int, ...] = ()  # 1 where the taps are taken last to first
    window: tuple[int, ...] = ()
    groups: int = 1
    ceil_mode: bool = False
    count_padding: bool = False
    causal: bool = True
    scale: float | None = None  # of the scores; None for the inverse root of the head size
    softcap: float = 0.0  # for none
    k: Dim = 0  # how many values a reduce selects


NO_ATTRIBUTES = Attributes()


def attribute_names(op: Op) -> tuple[str, ...]:
    if op.kind == "attention":
        return ("scale", "window", "softcap", "causal")
    if op.kind == "reduce" and calls_of(op, SELECTIONS):
        return ("k",)
    if op.kind == "convolution":
        return (*_SLIDING, "groups", "reverse", "output_padding" if op.transposed else "input_dilation")
    return ("window", *_SLIDING, "ceil_mode", "count_padding") if op.kind == "pool" else ()


def read_attributes(op: Op, given: Mapping[str, Any]) -> Attributes:
    """A single number stands for every axis."""
    known = attribute_names(op)
    if given and not known:
        raise KgenError(f"{op.name} takes no attributes, but was given {', '.join(given)}")
    if stray := next((name for name in given if name not in known), None):
        raise KgenError(f"{op.name} has no attribute {stray!r}. {suggest(stray, known)}")
    if not known:
        return NO_ATTRIBUTES
    if op.kind == "attention":
        return _of_attention({name: value for name, value in given.items() if value is not None})
    if op.kind == "reduce":
        if "k" not in given:
            raise KgenError(f"{op.name} needs to know how many values to select, as in k=8")
        return Attributes(k=k if isinstance(k := given["k"], Symbolic) else _number("k", k, 0, 2**31 - 1))
    if op.kind == "pool" and "window" not in given:
        raise KgenError(f"{op.name} needs a window, as in window=3")
    rank = len(roles(op).spatial)

    def each(name: str, least: int = 1, most: int = MAX_ATTRIBUTE) -> tuple[int, ...]:
        return tuple(_number(name, item, least, most) for item in _spread(name, given.get(name, least), rank))

    return Attributes(
        stride=each("stride"),
        padding=_padding(given.get("padding", 0), rank),
        dilation=each("dilation"),
        input_dilation=each("input_dilation"),
        output_padding=each("output_padding", 0),
        reverse=each("reverse", 0, 1),
        window=each("window"),
        groups=_number("groups", given.get("groups", 1), 1, 2**31 - 1),
        ceil_mode=bool(_number("ceil_mode", given.get("ceil_mode", 0), 0, 1)),
        count_padding=bool(_number("count_padding", given.get("count_padding", 0), 0, 1)),
    )


def _of_attention(given: Mapping[str, Any]) -> Attributes:
    window = _number("window", given.get("window", 0), 0, 2**31 - 1)
    return Attributes(
        window=(window,) if window else (),
        causal=bool(_number("causal", given.get("causal", 1), 0, 1)),
        scale=_real("scale", given["scale"], F32.low) if "scale" in given else None,
        softcap=_real("softcap", given.get("softcap", 0), 0),
    )


def _real(name: str, value: Any, least: float) -> float:
    """As float32 holds it."""
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not (is_number and least <= value <= F32.high and (value == 0 or abs(value) >= np.finfo(np.float32).tiny)):
        kind = "a number" if least else "0 or a positive number"
        raise KgenError(f"{name} holds {brief(value)}; expected {kind} in the range of float32")
    return float(np.float32(value)) + 0.0


def plain_attributes(given: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds them."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return {name: plain(value) for name, value in given.items()}


def _spread(name: str, value: Any, count: int) -> list[Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple):
        return [items] * count
    if len(items) != count:
        raise KgenError(f"{name} has {len(items)} entries in {brief(value)}; expected {count}, or one number")
    return list(items)


def _number(name: str, value: Any, least: int, most: int) -> int:
    value = bool(value) if isinstance(value, np.bool_) else value
    if not (isinstance(value, int | np.integer) and least <= value <= most):
        raise KgenError(f"{name} holds {brief(value)}; expected a whole number from {least} to {most}")
    return operator.index(value) + 0


def _padding(value: Any, rank: int) -> tuple[tuple[Dim, Dim], ...] | str:
    if isinstance(value, str):
        if value.lower() != "valid":
            if (mode := {"same": _SAME[0]}.get(value.lower(), value.lower())) in _SAME:
                return mode
            raise KgenError(f"unknown padding {brief(value)}. {suggest(value, (*_SAME, 'valid'))}")
        value = 0
    pairs = (_spread("padding", pair, 2) for pair in _spread("padding", value, rank))
    return tuple((_side(before), _side(after)) for before, after in pairs)


def _side(padding: Any) -> Dim:
    """A model's may follow its sizes."""
    return padding if isinstance(padding, Symbolic) else _number("padding", padding, -MAX_ATTRIBUTE, MAX_ATTRIBUTE)


def slide(op: Op, attributes: Attributes, axis: int, size: Dim, taps: Dim) -> tuple[Window, Dim]:
    """The window along one spatial axis of x, and the size of the output along it."""
    stride, dilation, spread = attributes.stride[axis], attributes.dilation[axis], attributes.input_dilation[axis]
    reach, extra = (taps - 1) * dilation, attributes.output_padding[axis]
    if op.transposed:
        stride, spread = 1, stride
    length = maximum((size - 1) * spread + 1, 0)
    if isinstance(attributes.padding, str):
        covering = maximum((ceil_div(length, stride) - 1) * stride + reach + 1 - length, 0)
        total = reach + 1 + extra - spread if op.transposed else covering
        before = total // 2 if attributes.padding == _SAME[0] else total - total // 2
        after = total - before
    else:
        before, after = attributes.padding[axis]
    if op.transposed:
        before, after = reach - before, reach - after + extra
    travel = length + before + after - reach - 1
    outputs = travel // stride + 1
    if attributes.ceil_mode:  # one more, if some of x is left over and that window starts within x
        more = minimum(minimum(travel % stride, 1), maximum(size + before - outputs * stride, 0))
        outputs += more * attributes.ceil_mode  # which the C library has as a symbol
    return Window(size, taps, stride, dilation, before, after, spread, attributes.count_padding), maximum(outputs, 0)
