"""What a Linear gives as its `weight`: a tensor that can be read in every way, and that refuses every write."""

import weakref
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from kgen.errors import KgenError
from kgen.torch.packed import PackedModule

_FREE = frozenset(
    (
        *("shape", "size", "ndim", "dim", "numel", "nelement", "dtype", "layout", "is_floating_point"),
        *("device", "is_cuda", "is_cpu", "is_meta", "requires_grad", "grad", "grad_fn", "is_leaf"),
    )
)


class ReadOnly(Tensor):
    """A view of decoded weights, a write to which would be lost."""

    _pin: weakref.ref

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        view = tensor.as_subclass(cls)
        view._pin = weakref.ref(view)  # `torch.utils.swap_tensors` refuses a tensor that has one
        return view

    def decoded(self) -> Tensor:
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Writes are known by their effect, since PyTorch has many ways to make them."""
        kwargs, method = kwargs or {}, getattr(function, "__name__", "")
        name = function.__self__.__name__ if method in ("__get__", "__set__") else method
        if name in ("data", "detach") and method != "__set__":
            return args[0]
        if name == "requires_grad_" or (name, method) == ("requires_grad", "__set__"):
            if not (args[1] if len(args) > 1 else kwargs.get("requires_grad", True)):
                return args[0] if name == method else None
            raise KgenError("a kgen.torch.Linear's weight has no gradient. For a tensor of your own, clone it")
        if method == "__set__" and isinstance(args[0], ReadOnly) and name != "grad":
            raise _written()
        with torch._C.DisableTorchFunctionSubclass():
            if name in _FREE:
                return function(*args, **kwargs)
            versions: list[tuple[Tensor, int]] = []

            def decode(weight: ReadOnly) -> Tensor:
                with torch.inference_mode(False):
                    values = weight.decoded()
                versions.append((values, values._version))
                if name == "data_ptr":
                    vars(weight).setdefault("_addressed", []).append(values)  # or the address would be of freed memory
                return values

            args, kwargs = tree_map_only(ReadOnly, decode, (args, kwargs))
            result = function(*args, **kwargs)
            if any(values._version != version for values, version in versions):
                raise _written()
            if name in ("__reduce_ex__", "__deepcopy__"):
                return result
            return tree_map(lambda leaf: _guarded(leaf, [values for values, _ in versions]), result)


class Weight(ReadOnly):
    """Has the shape, type and device of a module's weights at no cost, and their values once it is computed with."""

    packed: PackedModule

    @classmethod
    def behind(cls, packed: PackedModule, rows: int) -> Self:
        weight = cls.of(packed.handle[:1].expand(rows, packed.stored.in_features))
        weight.packed = packed
        return weight

    def decoded(self) -> Tensor:
        return torch.ops.kgen.weight.default(self.packed.handle, *self.shape)


def _written() -> KgenError:
    return KgenError(
        "a kgen.torch.Linear's weight cannot be changed in place. Assign a new one, or load it with load_state_dict"
    )


def _guarded(result: Any, decoded: list[Tensor]) -> Any:
    """A result that is a view of the weights is read-only too."""
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    elif type(result) is Tensor and any(torch._C._is_alias_of(result, values) for values in decoded):  # type: ignore[attr-defined]
        return ReadOnly.of(result)
    return result
