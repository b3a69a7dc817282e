"""The kinds of field that the records of Python and C are made of."""

import ctypes
from typing import Any

MOST_SLOTS = 48  # twelve inputs and an output, each with its grid, and what `prepare` folds


class FunctionPointer(ctypes.c_void_p):
    """To a kernel that returns nothing."""

    parameters = ""


def function(parameters: str) -> type[FunctionPointer]:
    return type("FunctionPointer", (FunctionPointer,), {"parameters": parameters})


def numbers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]
