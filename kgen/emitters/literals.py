"""Numbers and tables in C, which CUDA reads too."""

from collections.abc import Iterable, Sequence

import numpy as np


def literal(value: float) -> str:
    """The float32 nearest to a number, in C."""
    if np.isnan(value):
        return '__builtin_nanf("")'
    if np.isinf(value):
        return "-" * (value < 0) + "__builtin_inff()"
    return f"{float(np.float32(value))!r}f"


def table(kind: str, name: str, entries: Iterable[object]) -> str:
    """A constant array."""
    items = list(map(str, entries))
    width = max(1, 112 // (max(map(len, items)) + 2))
    rows = (", ".join(items[start : start + width]) for start in range(0, len(items), width))
    return f"static const {kind} {name}[{len(items)}] = {{\n    " + ",\n    ".join(rows) + "\n};"


def float_table(name: str, values: Sequence[float]) -> str:
    """Repeated to the length that a vector lookup reads."""
    return table("float", name, map(literal, list(values) * max(1, 16 // len(values))))
