"""Tensors in which every write shows.

PyTorch counts the writes to a tensor in its version, but gives `tensor.data` a count of its own. These do not.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor


class _CountsData:
    @property
    def data(self: Any) -> Tensor:
        return self.detach()

    @data.setter
    def data(self: Any, values: Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, values)


class WatchedTensor(_CountsData, Tensor):  # type: ignore[misc]
    """Whatever is made of it, a copy or a pickle too, is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """On the host, and in the same memory if it can be. A tensor made in inference mode has no version."""
        with torch.inference_mode(False):
            return tensor.detach().to("cpu", copy=tensor.is_inference()).as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach(), memo)


class _WatchedParameter(_CountsData, torch.nn.Parameter):  # type: ignore[misc]
    pass


def can_watch(parameter: Tensor) -> bool:
    return type(parameter) in (torch.nn.Parameter, _WatchedParameter) and not parameter.is_inference()


def watch(parameter: Tensor) -> None:
    """It must stay the same object, since other modules and optimizers hold it."""
    if can_watch(parameter):
        parameter.__class__ = _WatchedParameter


def stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes when the tensor is written to or given other memory."""
    return tensor._version, tensor.data_ptr()
