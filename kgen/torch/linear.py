"""A module that stands in for `torch.nn.Linear`, with its weights in any format."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kgen.errors import KgenError, TensorError
from kgen.runtime.formats import WeightFormat, load_format
from kgen.runtime.quantizer.rows import quantize
from kgen.runtime.tensors import to_host
from kgen.spec.document import brief, suggest
from kgen.torch.layer import Layer
from kgen.torch.stored import stored_weights

FormatLike = str | os.PathLike[str] | WeightFormat


class Linear(Layer):
    """Its weights are zeros until they are loaded; `from_float` quantizes those of a `torch.nn.Linear`.

    With `a8`, the input is quantized to int8 in blocks, which is faster and adds an error of under 1%.
    """

    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        format: FormatLike,
        a8: bool = False,
    ) -> None:
        if not all(isinstance(size, int) and size >= 0 for size in (in_features, out_features)):
            raise TensorError(f"expected two counts of features, not {brief(in_features)} and {brief(out_features)}")
        op = (format if isinstance(format, WeightFormat) else load_format(format)).op(
            "linear_F_a8" if a8 else "linear_F"
        )
        assert op.format is not None
        padding = -in_features % op.format.weights
        zeros = op.format.zero_blocks(out_features, in_features + padding)
        super().__init__(op, {op.w.name: zeros}, device=device, dtype=dtype)
        self.in_features, self.out_features, self._padding = in_features, out_features, padding
        values = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(values, requires_grad=False) if bias else None)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, format: FormatLike, *, a8: bool = False) -> Self:
        """On the same device. A module on the meta device gives one that is ready for `load_state_dict`."""
        if not isinstance(linear, torch.nn.Linear):
            raise KgenError(f"expected a torch.nn.Linear, not a {type(linear).__name__}")
        weight, (n, k) = linear.weight, linear.weight.shape
        module = cls(k, n, linear.bias is not None, weight.device, weight.dtype, format=format, a8=a8)
        if not weight.is_meta:
            module._load(module._quantized(weight), is_assigned=True)
            if module.bias is not None:
                module.bias.copy_(linear.bias.detach())
        return module.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if self._padding:
            if not isinstance(input, torch.fx.Proxy) and getattr(input, "shape", ())[-1:] != (self.in_features,):
                found = list(input.shape) if isinstance(input, Tensor) else f"a {type(input).__name__}"
                raise TensorError(f"x is {found}; expected a tensor [..., {self.in_features}]")
            input = torch.constant_pad_nd(input, (0, self._padding))
        y = super().forward(input)
        bias = self._parameters["bias"]
        return y if bias is None else y.add_(bias)

    def dequantize(self) -> Tensor:
        """The weights that the module multiplies by, as floats [out_features, in_features]."""
        return torch.ops.kgen.weight.default(self.handle, self.out_features, self.in_features)

    @property
    def weight(self) -> Tensor:
        """For code that looks at a linear's weights. Their values are decoded anew each time that they are used."""
        if torch.compiler.is_compiling():
            return self.dequantize()  # the compiler drops this if only the type or shape is used
        weight = self._current().handle[:1].expand(self.out_features, self.in_features).as_subclass(_Weight)
        weight.module = self
        return weight

    def _quantized(self, weight: Tensor) -> dict[str, Tensor]:
        if weight.is_meta or not weight.is_floating_point() or weight.shape != (self.out_features, self.in_features):
            wanted = [self.out_features, self.in_features]
            raise TensorError(
                f"weight is {weight.dtype}{list(weight.shape)} on {weight.device}; expected floats {wanted}"
            )
        values = to_host("weight", weight.detach().to("cpu", torch.float32))
        assert self._op.format is not None
        return stored_weights(self._op, quantize(self._op.format, np.pad(values, ((0, 0), (0, self._padding)))))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """A float checkpoint is quantized as it is loaded."""
        if isinstance(weight := state_dict.get(f"{prefix}weight"), Tensor):
            try:
                state_dict.update((prefix + name, tensor) for name, tensor in self._quantized(weight).items())
                del state_dict[f"{prefix}weight"]
            except KgenError as error:
                arguments[-1].append(f"{prefix}{error}")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, op={self._op.name}"


class _Weight(Tensor):
    """Has the shape, type and device of a module's weights at no cost, and their values once it is computed with."""

    module: Linear
    _FREE = (
        *("shape", "size", "ndim", "dim", "numel", "dtype", "layout", "requires_grad"),
        *("device", "is_cuda", "is_cpu", "is_meta"),
    )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (function.__self__ if function.__name__ in ("__get__", "__set__") else function).__name__
        is_written = function.__name__ in ("__set__", "__setitem__") or (name.endswith("_") and name[0] != "_")
        if is_written and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            raise KgenError("a kgen.torch.Linear's weight cannot be changed in place. Load it with load_state_dict")
        if name not in cls._FREE and name != "data":
            args, kwargs = tree_map_only(cls, lambda weight: weight.module.dequantize(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return args[0] if name == "data" else function(*args, **kwargs or {})


def replace_linears(
    model: torch.nn.Module, format: FormatLike, *, a8: bool = False, skip: str | Iterable[str] = ()
) -> list[str]:
    """Quantizes every `torch.nn.Linear` inside `model`, in place, and returns their names.

    `skip` has patterns of names to leave, such as "lm_head" or "*.gate". Subclasses of `torch.nn.Linear` are left too,
    since they may compute something else. If one module cannot be quantized, none is replaced.
    """
    if type(model) is torch.nn.Linear or not isinstance(model, torch.nn.Module):
        raise KgenError("replace_linears changes the modules inside a model. For one alone, use Linear.from_float")
    weights = format if isinstance(format, WeightFormat) else load_format(format)
    linears = {name: m for name, m in model.named_modules(remove_duplicate=False) if type(m) is torch.nn.Linear}
    known = list(linears)
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matched := {name for name in known if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")}):
            raise KgenError(f"no linear of the model matches {brief(pattern)}. {suggest(pattern, known)}")
        linears = {name: module for name, module in linears.items() if name not in matched}
    made: dict[torch.nn.Linear, Linear] = {}  # a module that is used twice stays one
    for name, module in linears.items():
        try:
            if module not in made:
                made[module] = Linear.from_float(module, weights, a8=a8)
        except TensorError as error:
            raise TensorError(f"{name}: {error}") from None
    for name, module in linears.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, made[module])
    return list(linears)
