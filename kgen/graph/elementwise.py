"""The elementwise ops of a graph and what they compute. Operands broadcast, and share one type unless noted."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

BOOL, I8, U8, I32, I64, F32 = map(np.dtype, (np.bool_, np.int8, np.uint8, np.int32, np.int64, np.float32))


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "iub"


def limits(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest finite value."""
    if is_float(dtype):
        high = float(ml_dtypes.finfo(dtype).max)
        return -high, high
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _in_float64(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *operands: function(*(operand.astype(np.float64) for operand in operands))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round toward zero."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _away(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.ceil(np.abs(x)), x)


ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "half_even": np.rint,
    "half_away": lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, _away(x), np.rint(x)),
    "half_toward_zero": lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x), np.rint(x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "away": _away,
    "toward_zero": np.trunc,
}

_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])

# Those whose result is bool.
PREDICATES: dict[str, Callable[..., np.ndarray]] = {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}

# On integers. A shift is by the low six bits of its amount, in 64 bits; `bits.shifted` has each type's own.
BIT_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": lambda x, amount: x.astype(I64) << (amount.astype(I64) & 63),
    "shift_right": lambda x, amount: x.astype(I64) >> (amount.astype(I64) & 63),
}

FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,  # with the sign of the dividend
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "where": np.where,  # the first operand is bool
    "pow": _in_float64(np.power),
    "exp": _in_float64(np.exp),
    "log": _in_float64(np.log),
    "sin": _in_float64(np.sin),
    "cos": _in_float64(np.cos),
    **{name: _in_float64(getattr(np, name)) for name in ("expm1", "log1p", "sinh", "cosh")},
    **{f"a{name}": _in_float64(getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": _in_float64(_erf),
    "tanh": _in_float64(np.tanh),
    "sigmoid": _in_float64(_sigmoid),
    "softplus": _in_float64(lambda x: np.logaddexp(x, 0)),
    "gelu": _in_float64(lambda x: x * _erfc(x / -math.sqrt(2)) / 2),
    "gelu_tanh": _in_float64(lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
    **{f"round_{mode}": function for mode, function in ROUNDINGS.items()},
    **BIT_FUNCTIONS,
    **PREDICATES,
}

ELEMENTWISE = frozenset({*FUNCTIONS, "cast", "quantize", "dequantize", "center"})
MOVEMENT = frozenset({"reshape", "transpose", "broadcast", "slice", "pad", "concat", "gather"})
