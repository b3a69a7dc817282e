"""Any op, with its constants, as a module."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from kgen.errors import KgenError, TensorError
from kgen.ir.attributes import plain_attributes, read_attributes
from kgen.ir.shapes import Dims
from kgen.runtime import Prepared, checks
from kgen.runtime.api import OpLike, op_named
from kgen.runtime.tensors import to_host
from kgen.torch import state, version_1
from kgen.torch.ops import can_bypass, uncompiled
from kgen.torch.outputs import output_rule
from kgen.torch.packed import PackedModule, known
from kgen.torch.state import DESCRIPTION
from kgen.torch.stored import Stored
from kgen.torch.watched import WatchedTensor


class Layer(torch.nn.Module):
    """Takes what `prepare` takes. It is called with x, or else the first other input, and with the rest by name.

    The constants stay on the host, as they were given, for `state_dict` and for packing again on another device.
    No cast of the module changes them. Each is an attribute under its key, which is how `torch.func` swaps them.
    """

    handle: Tensor
    _padding = 0  # columns of zeros that follow those of the input

    def __init__(
        self, op: OpLike, constants: Mapping[str, Any], *, device: Any = None, dtype: Any = None, **attributes: Any
    ) -> None:
        super().__init__()
        record = op_named(op)
        given = checks.check_given(record, checks.by_name(constants), read_attributes(record, attributes))
        tensors: dict[str, Tensor] = {}
        for tensor in (tensor for tensor in record.formatted if tensor.name in given.blocks):
            tensors |= state.stored_weights(tensor, given.blocks[tensor.name], given.shapes[tensor.name])
        tensors |= {name: state.copied(to_host(name, constants[name])) for name in given.arrays}
        in_features = given.shapes[next(iter(given.blocks))][-1] - self._padding if given.blocks else 0
        stored = Stored(record, tensors, in_features, plain_attributes(attributes))
        self._bind(stored, torch.empty(0, device=device, dtype=dtype))
        self._describe(given.shapes)

    def _describe(self, shapes: Mapping[str, Dims]) -> None:
        """What `forward` reads, as plain members that a compiler can follow. `shapes` are those of the constants."""
        stored = self._packed.stored
        op = stored.op
        self._rule = output_rule(op, read_attributes(op, stored.attributes), shapes)
        self._shapes, self._key, self._count = shapes, self._rule.key, len(op.output_slots)
        names = [name for tensor in op.tensors for name in (tensor.name, *(slot.name for slot in tensor.grid_slots))]
        self._formats = tuple(tensor.name for tensor in op.formatted if tensor.name not in shapes)
        taken = {*(slot.name for slot in op.input_slots), *self._formats} - set(shapes)
        self._names = tuple(name for name in names if name in taken)
        self._positional = self._names[0] if self._names and "x" not in self._names else "x"

    @property
    def prepared(self) -> Prepared:
        """The op, packed for this module's device. The first call packs it too."""
        self._stored()
        return self._current().prepared

    def forward(self, x: Any = None, **others: Any) -> Any:
        inputs = others if x is None else {self._positional: x, **others}
        if len(inputs) != len(others) + (x is not None) or not (self._formats or set(inputs) == set(self._names)):
            given = ", ".join([*["x"] * (x is not None), *others]) or "nothing"
            raise TensorError(f"this module takes {', '.join(self._names) or 'nothing'}; it was given {given}")
        for name in self._formats:  # an operator takes only tensors, so each array gets a name of its own
            if isinstance(arrays := inputs.get(name), Mapping):
                others = {key: tensor for key, tensor in inputs.items() if key != name}
                inputs = others | {f"{name}_{key}": tensor for key, tensor in arrays.items()}
        for name, tensor in inputs.items():
            if not isinstance(tensor, Tensor | torch.fx.Proxy):
                raise TensorError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
        inputs = {name: inputs[name] for name in self._names if name in inputs} | inputs  # x first
        if all(type(tensor) is Tensor for tensor in inputs.values()) and can_bypass(inputs.values() or [self.handle]):
            return self._current().run(inputs)
        results = torch.ops.kgen.run.default(self.handle, list(inputs.values()), " ".join(inputs), self._key)
        return results[0] if self._count == 1 else tuple(results[number] for number in range(self._count))

    def _current(self) -> PackedModule:
        """Some libraries move a module by replacing its buffers, and `torch.func` swaps in another module's."""
        handle: Any = self._buffers["handle"]
        packed = self._packed
        if handle is packed.handle and handle.data_ptr() == packed.address:
            return packed
        if (other := known(handle)) and other.stored is not packed.stored and other.device == handle.device:
            packed.stored.check_alike(other.stored)
            return other
        self._bind(packed.stored, handle)
        return self._packed

    def _stored(self) -> Stored:
        """With every write taken in."""
        return self._packed.current()

    def _bind(self, stored: Stored, like: Tensor) -> None:
        """With a new handle, so that CUDA graphs which hold the old weights are recorded anew."""
        self._packed = PackedModule(stored, like)
        self._buffers["handle"] = self._packed.handle
        self._non_persistent_buffers_set.add("handle")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._packed.current()
        super()._apply(fn, recurse)
        self._current()
        return self

    def _is_constant(self, name: str) -> bool:
        """A constant gives way to a member of the same name."""
        members = self.__dict__
        if name in members or name in members.get("_buffers", ()) or name in members.get("_parameters", ()):
            return False
        return "_packed" in members and name in self._packed.stored.tensors

    def __getattr__(self, name: str) -> Any:
        if self._is_constant(name):
            return uncompiled(lambda: self._stored().lend(name))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_constant(name):
            uncompiled(self._swap, name, value)
        else:
            super().__setattr__(name, value)

    def _swap(self, name: str, value: Any) -> None:
        self._stored().load({name: value}, is_assigned=True)
        self._bind(self._packed.stored, self.handle)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        stored = self._stored()
        destination.update((prefix + name, WatchedTensor.of(stored.lend(name))) for name in stored.tensors)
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
        """PyTorch's own method goes first, since it runs the hooks that may rename keys."""
        missing: list[str] = []
        unexpected: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs)
        given = {name: state_dict[prefix + name] for name in self._keys() if prefix + name in state_dict}
        try:
            self._load(given, bool(local_metadata.get("assign_to_params_buffers")))
        except KgenError as error:
            error_msgs.append(f"{prefix}{error}")
        unexpected_keys += [key for key in unexpected if key.removeprefix(prefix) not in given]
        missing_keys += [prefix + name for name in self._missing(given, [key.removeprefix(prefix) for key in missing])]

    def _keys(self) -> list[str]:
        """Those that `_load` takes."""
        return list(self._packed.stored.tensors)

    def _missing(self, given: Collection[str], others: list[str]) -> list[str]:
        """`others` are the missing parameters and buffers."""
        stored = self._packed.stored
        optional = (DESCRIPTION, *map(state.group_index_key, stored.op.formatted))
        return [name for name in stored.tensors if name not in given and name not in optional] + others

    def _load(self, given: dict[str, Tensor], is_assigned: bool) -> None:
        if not given:
            return
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor) or tensor.is_meta:
                raise TensorError(f"{name} is not a tensor with values")
        device = next(iter(given.values())).device if is_assigned and self.handle.is_meta else self.handle.device
        self._load_tensors(given, is_assigned)
        self._bind(self._packed.stored, self.handle.new_empty(0, device=device))

    def _load_tensors(self, given: dict[str, Tensor], is_assigned: bool) -> None:
        stored = self._packed.current()
        given = version_1.upgraded_state(stored.op, dict(stored.tensors), given)
        stored.load(state.completed(stored.op, given, stored.in_features, self._padding), is_assigned)

    def __getstate__(self) -> dict[str, Any]:
        stored = self._stored()
        members = {name: value for name, value in super().__getstate__().items() if name not in ("_packed", "_rule")}
        return members | {"_stored": stored, "_kgen_version": state.VERSION}

    def __setstate__(self, members: dict[str, Any]) -> None:
        if (version := members.pop("_kgen_version")) > state.VERSION:
            raise KgenError(f"this kgen reads modules up to version {state.VERSION}, not {version}. Upgrade kgen")
        stored = version_1.upgraded_pickle(members) if version == 1 else members.pop("_stored")
        super().__setstate__(members)
        self._buffers = dict(self._buffers)  # `copy.copy` would share them
        self._bind(stored, self.handle)
        self._describe(members.get("_shapes") or stored.checked().shapes)

    def extra_repr(self) -> str:
        return self._packed.stored.op.name
