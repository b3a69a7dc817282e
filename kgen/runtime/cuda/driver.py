"""The driver's calls, with every status checked."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from kgen.errors import TargetError

__all__ = ["call", "cu", "failure"]


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """What the function gives besides its status: None, one value or a tuple."""
    status, *results = function(*arguments)
    if status:
        raise failure(function.__name__, status)
    return results[0] if len(results) == 1 else tuple(results) or None


def failure(action: str, status: Any) -> TargetError:
    _, text = cu.cuGetErrorString(status)
    return TargetError(f"{action} failed with {status.name}: {(text or b'').decode(errors='replace')}")
