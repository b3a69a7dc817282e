"""Any matmul or elementwise op, with its constants, as a module."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from kgen.errors import KgenError, SpecError, TensorError
from kgen.runtime import Prepared, checks
from kgen.runtime.api import OpLike
from kgen.runtime.tensors import to_host, torch_dtypes
from kgen.spec.carried import op_files, op_from_specs
from kgen.spec.library import load_op
from kgen.spec.op import Op
from kgen.torch.ops import WithoutGradient
from kgen.torch.packed import Packed
from kgen.torch.stored import as_constants, copied, stored_weights

_PICKLE_VERSION = 1


class Layer(torch.nn.Module):
    """Takes what `prepare` takes. It is called with x, and with any other input that is no constant by its name.

    The constants stay on the host, as they were given, for `state_dict` and for packing again on another device.
    No cast of the module changes them.
    """

    handle: Tensor

    def __init__(self, op: OpLike, constants: Mapping[str, Any], *, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        record = op if isinstance(op, Op) else load_op(op)
        if record.kind not in ("matmul", "elementwise") or record.x.transposed:
            raise SpecError(
                f"{record.name} cannot be a module: only a matmul or elementwise op with x's rows first can"
            )
        checked = checks.check_constants(record, constants)
        self._files = op_files(record)
        self._stored = stored_weights(record, dict(checked.blocks)) if record.format else {}
        self._stored |= {name: copied(to_host(name, constants[name])) for name in checked.arrays}
        self._names = tuple(slot.name for slot in record.input_slots if slot.name not in self._stored)
        self._width = checked.n
        self._is_dynamic = record.is_dynamic
        self._dtype = None if record.output.follows_x else torch_dtypes()[record.output.dtype.numpy]
        self._op = record
        self._bind(torch.empty(0, device=device, dtype=dtype))

    @property
    def prepared(self) -> Prepared:
        """The op, packed for this module's device. The first call packs it too."""
        return self._current().prepared

    def forward(self, x: Tensor, **others: Tensor) -> Any:
        inputs = [x]
        if others or len(self._names) > 1:
            if set(others) != set(self._names[1:]):
                raise TensorError(
                    f"this module takes {', '.join(self._names)}; it was given {', '.join(others) or 'x'}"
                )
            inputs += [others[name] for name in self._names[1:]]
        if not (torch.is_grad_enabled() and any(_is_tracked(tensor) for tensor in inputs)):
            return self._run(inputs)
        result = self._run([tensor.detach() if _is_tracked(tensor) else tensor for tensor in inputs])
        last = result[1] if self._is_dynamic else result
        for tensor in inputs:
            if _is_tracked(tensor) and last.is_floating_point():
                last = WithoutGradient.apply(last, tensor)
        return (result[0], last) if self._is_dynamic else last

    def _run(self, inputs: list[Tensor]) -> Any:
        x = inputs[0]
        # PyTorch's dispatcher would cost more than a small product does, so it is used only if someone is watching.
        if not torch.compiler.is_compiling() and type(x) is Tensor and not (x.is_meta or _is_watched()):
            return self._current().run(inputs)
        if not isinstance(x, Tensor | torch.fx.Proxy):
            raise TensorError(f"{self._names[0]} is a {type(x).__name__}; expected a torch.Tensor")
        operator = torch.ops.kgen.run_dynamic if self._is_dynamic else torch.ops.kgen.run
        width = x.shape[-1] if self._width is None else self._width
        return operator.default(self.handle, inputs, width, x.dtype if self._dtype is None else self._dtype)

    def _current(self) -> Packed:
        """Some libraries move a module by replacing its buffers."""
        handle: Any = self._buffers["handle"]
        if handle is not self._packed.handle or handle.data_ptr() != self._packed.address:
            self._bind(handle)
        return self._packed

    def _bind(self, like: Tensor) -> None:
        """With a new handle, so that CUDA graphs which hold the old weights are recorded anew."""
        self._packed = Packed(self._op, as_constants(self._op, self._stored), self._names, like)
        self.register_buffer("handle", self._packed.handle, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._current()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + name, tensor) for name, tensor in self._stored.items())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        loaded = {name: state_dict.pop(prefix + name) for name in self._stored if prefix + name in state_dict}
        missing_keys += [prefix + name for name in self._stored if name not in loaded]
        if loaded:
            try:
                self._load(loaded, local_metadata.get("assign_to_params_buffers", False))
            except KgenError as error:
                error_msgs.append(f"{prefix}{error}")
        arguments = (local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _load(self, loaded: dict[str, Tensor], is_assigned: bool) -> None:
        for name, tensor in loaded.items():
            own = self._stored[name]
            if not isinstance(tensor, Tensor) or tensor.is_meta:
                raise TensorError(f"{name} is not a tensor with values")
            if (tensor.dtype, tensor.shape) != (own.dtype, own.shape):
                raise TensorError(
                    f"{name} is {tensor.dtype}{list(tensor.shape)}; expected {own.dtype}{list(own.shape)}"
                )
        stored = self._stored | {name: t.detach().to("cpu", copy=not is_assigned) for name, t in loaded.items()}
        checks.check_constants(self._op, as_constants(self._op, stored))
        self._stored = stored
        device = next(iter(loaded.values())).device if is_assigned and self.handle.is_meta else self.handle.device
        self._bind(self.handle.new_empty(0, device=device))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in ("_op", "_packed")}
        return state | {"_kgen_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("_kgen_version")) != _PICKLE_VERSION:
            raise KgenError(f"this kgen reads modules of version {_PICKLE_VERSION}, not {version}. Upgrade kgen")
        super().__setstate__(state)
        *formats, op = (content.decode("utf-8-sig") for _, content in self._files)
        self._op = op_from_specs(op, next(iter(formats), None))
        self._stored = {name: tensor.cpu() for name, tensor in self._stored.items()}
        self._buffers = dict(self._buffers)  # `copy.copy` would share them
        self._bind(self.handle)

    def extra_repr(self) -> str:
        return self._op.name


def _is_tracked(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad


def _is_watched() -> bool:
    """By a tracer, a `torch.func` transform or a dispatch mode, none of which can see a direct call."""
    core = torch._C
    return bool(core._is_tracing() or core._len_torch_dispatch_stack() or core._are_functorch_transforms_active())
