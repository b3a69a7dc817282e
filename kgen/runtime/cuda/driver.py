"""The driver's calls, with every status checked."""

from collections.abc import Callable
from typing import Any

from kgen.errors import TargetError
from kgen.runtime.backend import Unusable

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise TargetError(f'no GPU for target="cuda": it needs Linux and the package cuda-bindings ({error})') from error

__all__ = ["Refused", "call", "cu", "failure", "launch_failure"]

# What a launch gets that asks for more than the GPU, or this partition of it, has. The context stays usable.
_REFUSALS = ("INVALID_VALUE", "LAUNCH_OUT_OF_RESOURCES", "INVALID_CLUSTER_SIZE", "NOT_SUPPORTED")


class Refused(TargetError, Unusable):
    """A launch that this GPU does not take. While a kernel is being chosen, the next candidate is tried."""


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """What the function gives besides its status: None, one value or a tuple."""
    status, *results = function(*arguments)
    if status:
        raise failure(function.__name__, status)
    return results[0] if len(results) == 1 else tuple(results) or None


def failure(action: str, status: Any) -> TargetError:
    _, text = cu.cuGetErrorString(status)
    return TargetError(f"{action} failed with {status.name}: {(text or b'').decode(errors='replace')}")


def launch_failure(kernel: str, status: Any) -> TargetError:
    error = failure(f"the launch of {kernel}", status)
    return Refused(str(error)) if status.name.removeprefix("CUDA_ERROR_") in _REFUSALS else error
