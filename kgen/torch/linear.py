"""A module that stands in for `torch.nn.Linear`, with its weights in any format."""

import copy
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor

from kgen.errors import KgenError, TensorError
from kgen.formats.normal import zero_weights
from kgen.runtime.format_rules import FormatLike
from kgen.runtime.formats import WeightFormat, load_format
from kgen.spec.document import brief
from kgen.torch import floats
from kgen.torch.layer import Layer
from kgen.torch.ops import autocast, can_bypass, uncompiled
from kgen.torch.stored import Stored
from kgen.torch.weight import Weight

# The parameter that the weights are quantized from, whenever it changes. Only a module that was given one has it.
SOURCE = "float_weight"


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
        self.in_features, self.out_features, self._padding = in_features, out_features, -in_features % op.format.weights
        zeros = zero_weights(op.format, out_features, in_features + self._padding)
        super().__init__(op, {op.w.name: zeros}, device=device, dtype=dtype)
        values = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(values, requires_grad=False) if bias else None)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, format: FormatLike, *, a8: bool = False) -> Self:
        """On the same device, with the same hooks. One on the meta device is ready for `load_state_dict`."""
        if not isinstance(linear, torch.nn.Linear):
            raise KgenError(f"expected a torch.nn.Linear, not a {type(linear).__name__}")
        if reason := floats.obstacle(linear):
            raise KgenError(f"this {type(linear).__name__} cannot be quantized: {reason}")
        weight, bias = floats.present_tensors(linear)
        module = cls._like(linear, weight, bias, format, a8)
        module._quantize(weight)
        return module

    @classmethod
    def _like(cls, linear: torch.nn.Linear, weight: Tensor, bias: Tensor | None, format: FormatLike, a8: bool) -> Self:
        """With all but the weight's values."""
        n, k = weight.shape
        module = cls(k, n, bias is not None, weight.device, weight.dtype, format=format, a8=a8)
        if module.bias is not None and bias is not None:
            module.bias.copy_(bias.detach())
        floats.copy_extras(linear, module)
        return module

    def _quantize(self, weight: Tensor) -> None:
        if not weight.is_meta:
            stored = self._packed.stored
            stored.load(stored.quantized(weight, self.out_features), is_assigned=True)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if not isinstance(input, (Tensor, torch.fx.Proxy)):
            raise TensorError(f"x is a {type(input).__name__}; expected a tensor [..., {self.in_features}]")
        if self._padding:
            if isinstance(input, Tensor) and input.shape[-1:] != (self.in_features,):
                raise TensorError(f"x is {list(input.shape)}; expected a tensor [..., {self.in_features}]")
            input = torch.constant_pad_nd(input, (0, self._padding))
        parameters = self._parameters
        if type(input) is Tensor and "bias" in parameters:  # pruning or a parametrization takes it away
            bias, source = parameters["bias"], parameters.get(SOURCE)
            if can_bypass((input, bias, source)):
                x = autocast(input) if torch._C._is_any_autocast_enabled() else input
                return self._current().run_linear(x, bias, source, self.out_features)
        tied = getattr(self, SOURCE) if SOURCE in parameters else None  # as an attribute, which `torch.fx` sees
        return torch.ops.kgen.run_linear.default(self.handle, input, self.bias, tied, self.out_features)

    def dequantize(self) -> Tensor:
        """The weights that the module multiplies by, as floats [out_features, in_features]."""
        source = self._parameters.get(SOURCE)
        tied = None if source is None else source.detach()
        return torch.ops.kgen.weight.default(self.handle, self.out_features, self.in_features, tied)

    @property
    def weight(self) -> Tensor:
        """The float weight that it is tied to, or else a read-only tensor that is decoded whenever it is used."""
        if (source := self._parameters.get(SOURCE)) is not None:
            return source
        if torch.compiler.is_compiling():  # which drops this if only the type or shape is used
            return torch.ops.kgen.frozen_weight.default(self.handle, self.out_features, self.in_features)
        return Weight.behind(self._current(), self.out_features)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._tie(value)
        else:
            super().__setattr__(name, value)

    def _tie(self, weight: Any) -> None:
        """As in `torch.nn.Linear`, it parts from any weight that it was tied to, and shares this one."""
        if torch.compiler.is_compiling():
            uncompiled(_refuse_assignment)  # the compiler would answer a plain `raise` by running this eagerly
        own = self._packed.stored
        if isinstance(weight, Weight):
            own.check_alike(stored := weight.packed.current())
            self._parameters.pop(SOURCE, None)
        elif not isinstance(weight, Tensor):
            raise TensorError(f"weight is a {type(weight).__name__}; expected a torch.Tensor")
        elif weight is self._parameters.get(SOURCE):
            return
        else:
            is_empty = weight.is_meta and weight.shape == (self.out_features, self.in_features)
            tensors = copy.deepcopy(own.tensors) if is_empty else own.quantized(weight, self.out_features)
            stored = Stored(own.op, tensors, self.in_features, {})
            stored.stand_for(weight)
            self._parameters[SOURCE] = weight  # type: ignore[assignment]
        self._bind(stored, torch.empty(0, device=weight.device, dtype=weight.dtype))

    def _stored(self) -> Stored:
        stored = super()._stored()
        if (source := self._parameters.get(SOURCE)) is not None:
            stored.follow(source, self.out_features)
        return stored

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        stored, source = self._stored(), self._parameters.get(SOURCE)
        super()._apply(fn, recurse)
        if source is not self._parameters.get(SOURCE):  # PyTorch has untied it, as `to_empty` does
            del self._parameters[SOURCE]
            stored.stand_for(None)
        elif source is not None:
            stored.stands_for(source)  # which frees its memory on the device that it has left
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + SOURCE, None)

    def _keys(self) -> list[str]:
        return [*super()._keys(), "weight"]

    def _missing(self, given: Collection[str], others: list[str]) -> list[str]:
        others = [name for name in others if name != SOURCE]
        return others if "weight" in given else super()._missing(given, others)

    def _load_tensors(self, given: dict[str, Tensor], is_assigned: bool) -> None:
        """A float checkpoint is quantized as it is loaded. As in `torch.nn.Linear`, a tied weight is loaded too."""
        stored, source = self._packed.current(), self._parameters.get(SOURCE)
        # A tied weight that has changed was loaded already, by a module that keeps its floats.
        before = stored.checksum() if source is not None and stored.stands_for(source) else None
        if (weight := given.get("weight")) is None:
            super()._load_tensors(given, is_assigned)
        else:
            stored.load(stored.quantized(weight, self.out_features), is_assigned)
        if is_assigned:  # which unties a `torch.nn.Linear` too
            self._parameters.pop(SOURCE, None)
        elif source is not None and (weight is not None or (before and before != stored.checksum())):
            source.detach().copy_(stored.dequantized() if weight is None else weight.detach())
        stored.stand_for(self._parameters.get(SOURCE))

    def __setstate__(self, members: dict[str, Any]) -> None:
        super().__setstate__(members)
        self._parameters = dict(self._parameters)  # `copy.copy` would share them
        self._packed.stored.stand_for(self._parameters.get(SOURCE))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, op={super().extra_repr()}"


def _refuse_assignment() -> None:
    """There `weight` is a decoded copy, which `functional_call` could not put back."""
    raise KgenError("a kgen.torch.Linear's weight cannot be assigned in compiled code")
