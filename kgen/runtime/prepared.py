"""An op with its constants packed for one target."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

import kgen
from kgen.emitters.c.packing.formats import aligned_bytes
from kgen.emitters.target import Constants
from kgen.errors import KgenError, TargetError, TensorError
from kgen.ir.epilogue import ACC
from kgen.ir.op import Op, Tensor
from kgen.ir.problem import Choice
from kgen.runtime import checks, records
from kgen.runtime.backend import Backend, LoadedLayer, open_backend
from kgen.runtime.fast_call import Shortcut
from kgen.runtime.memory import Launcher, Memory
from kgen.runtime.selection import select
from kgen.runtime.signature import Output, Signature, read_signature
from kgen.runtime.tensors import Array, DeviceArray, adopt, is_lazy
from kgen.spec.dtypes import DType
from kgen.spec.expr import Binary, Name
from kgen.toolchain.cache import code_checksum

SIGNATURES_KEPT = 1024


def packing_key() -> str:
    """Changes with any code that could change what packed constants mean."""
    return f"{kgen.__version__} {code_checksum(kgen)}"


class Prepared:
    """What `prepare` returns. It holds its own copy of the constants, and may be run from several threads."""

    def __init__(
        self,
        op: Op,
        constants: Constants,
        names: Collection[str],
        backend: Backend,
        layer: LoadedLayer,
        like: Any,
    ) -> None:
        self.op = op
        self.backend = backend
        self._names = frozenset(names)
        self._n, self._k = constants.n, constants.k
        self.layers: tuple[LoadedLayer, ...] = (layer,)
        self._like = like  # of the kind that results take when there is no x
        self._x_name = op.x.name
        self._pinned: Choice | None = None
        self._generation = records.generation()
        self._forget_plans()

    def _forget_plans(self) -> None:
        """Plans hold the addresses of the packed constants, so no copy may take them along."""
        self._plans: dict[tuple, tuple[Signature, Choice | None, Launcher | None]] = {}
        self._shortcuts: dict[tuple, Shortcut] = {}

    def __copy__(self) -> Self:
        """It shares the packed constants, which nothing changes."""
        layer = object.__new__(type(self))
        vars(layer).update(vars(self))
        layer._forget_plans()
        return layer

    def __getstate__(self) -> dict[str, Any]:
        layers = [(layer.op, self.backend.unload(layer)) for layer in self.layers]
        backend = self.backend.machine, self.backend.gpu
        return vars(copy.copy(self)) | {"backend": backend, "layers": layers, "packing_key": packing_key()}

    def __setstate__(self, members: dict[str, Any]) -> None:
        if members.pop("packing_key", None) != packing_key():
            raise KgenError(
                "this layer was packed and pickled by another release of kgen. Prepare it again, "
                "and keep it with kgen.runtime.save, whose files every release opens"
            )
        vars(self).update(members)
        try:
            self.backend = open_backend(*members["backend"])
        except TargetError as reason:
            raise TargetError(
                f"this layer was packed for {members['backend'][0]}. Move it between machines with "
                f"kgen.runtime.save: {reason}"
            ) from None
        self.layers = tuple(
            self.backend.load(op, replace(packed, arrays={name: _aligned(a) for name, a in packed.arrays.items()}))
            for op, packed in members["layers"]
        )

    def __repr__(self) -> str:
        return f"<prepared {self.op.name} N={self._n} K={self._k} on {self.target}>"

    @property
    def target(self) -> str:
        return self.backend.target

    @property
    def packed_bytes(self) -> int:
        """The memory that the constants take on the target."""
        return sum(layer.bytes for layer in self.layers)

    def workspace_bytes(self, tensors: Mapping[str, Any]) -> int:
        """The length of `workspace` that a call with these tensors needs. It also compiles and loads its kernels."""
        plan = self._planned(adopted(tensors))[2]
        return plan.workspace_bytes if plan else 0

    def signature(self, tensors: Mapping[str, Any]) -> Signature:
        return read_signature(self.op, self._names, self._n, self._k, adopted(tensors))

    def candidates(self, tensors: Mapping[str, Any]) -> list[Choice]:
        """Every way to run a call with these tensors, the cost model's default first."""
        signature = self.signature(tensors)
        return (
            [] if _is_empty(signature) else list(self.backend.candidates(self.layers[0], signature.op, signature.shape))
        )

    def choice(self, tensors: Mapping[str, Any]) -> Choice | None:
        """The way that a call with these tensors runs; None if it has nothing to do."""
        return self._planned(adopted(tensors))[1]

    def pinned(self, choice: Choice) -> Prepared:
        """The same layer, sharing its packed constants, that always runs one of the candidates."""
        layer = copy.copy(self)
        layer._pinned = choice
        return layer

    def _with_bias(self, dtype: DType | None) -> Prepared:
        """A plain matmul that also takes `bias` in each call, of this type or of x's, and adds it before rounding.

        It shares the packed constants and the tuning records.
        """
        assert self.op.is_gemm and self.op.fusion == ACC
        bias = Tensor("bias", dtype or self.op.x.dtype, ("N",), follows_x=dtype is None)
        layer = copy.copy(self)
        layer.op = replace(self.op, inputs=(*self.op.inputs, bias), fusions=(Binary("+", ACC, Name(bias.name)),))
        return layer

    def _planned(self, arrays: Mapping[str, Array]) -> tuple[Signature, Choice | None, Launcher | None]:
        if self._generation != (generation := records.generation()):
            self._generation = generation
            self._forget_plans()
        key = tuple([(name, type(array), array.dtype, array.shape) for name, array in arrays.items()])
        if (planned := self._plans.get(key)) is None:
            signature = read_signature(self.op, self._names, self._n, self._k, arrays)
            planned = (signature, None, None) if _is_empty(signature) else (signature, *self._select(signature))
            if len(self._plans) >= SIGNATURES_KEPT:
                self._forget_plans()
            self._plans[key] = planned
        return planned

    def _select(self, signature: Signature) -> tuple[Choice, Launcher]:
        return select(self.backend, self.layers[0], signature.op, signature.shape, self._pinned)

    def _run(self, tensors: Mapping[str, Any], out: Any, workspace: Any) -> Any:
        x = tensors.get(self._x_name) if type(tensors) is dict and len(tensors) == 1 else None
        if type(x) is np.ndarray and self._generation == records.generation():
            shortcut = self._shortcuts.get((x.dtype, x.shape))
            if shortcut and (y := shortcut.run(x, out, workspace)) is not None:
                return y

        arrays = adopted(tensors)
        signature, _, plan = self._planned(arrays)
        if type(x) is np.ndarray and plan and self.backend.gpu is None and Shortcut.suits(signature):
            self._shortcuts[x.dtype, x.shape] = Shortcut(signature, plan, x.shape)
        memory = self.backend.memory_like(tensors.get(self._x_name, self._like if out is None else _first(out)))
        for slot, shape, transposed, by_value in signature.inputs:
            array: Any = arrays[slot.name]
            if by_value:
                array = checks.fit_values(signature.op, slot, array, shape)
            arrays[slot.name] = memory.readable(slot.name, array.T if transposed else array, shape)

        outputs = signature.outputs
        if out is None:
            results = [memory.empty(output.caller_shape, output.slot.dtype.numpy) for output in outputs]
            for output, result in zip(outputs, results, strict=True):
                arrays[output.slot.name] = memory.readable(output.slot.name, result, output.shape)
            copies = []
        else:
            copies = _place_outputs(memory, outputs, out, arrays)

        if workspace is not None:
            workspace = memory.workspace(adopt("workspace", workspace), plan.workspace_bytes if plan else 0, arrays)
        if plan:
            memory.run(plan, arrays, workspace)
        elif signature.shape.m and len(outputs) > 1:  # rows with no elements have the scale of all-zero ones
            memory.copy(np.ones(signature.shape.m, np.float32), arrays[outputs[1].slot.name])
        if out is None:
            return memory.deliver(results[0]) if len(results) == 1 else tuple(map(memory.deliver, results))
        for source, destination in copies:
            memory.copy(source, destination)
        return out


def _aligned(array: np.ndarray) -> np.ndarray:
    """Kernels load packed weights as aligned vectors, and a pickle keeps no alignment."""
    aligned = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned


def _first(out: Any) -> Any:
    return next(iter(out), None) if type(out) is tuple else out


def _is_empty(signature: Signature) -> bool:
    return 0 in signature.outputs[0].shape


def adopted(tensors: Mapping[str, Any]) -> dict[str, Array]:
    if type(tensors) is not dict and not isinstance(tensors, Mapping):
        raise TensorError(f'tensors are given by name, as in {{"x": x}}, not as a {type(tensors).__name__}')
    return {name: value if type(value) is np.ndarray else adopt(name, value) for name, value in tensors.items()}


def checked_outputs(outputs: tuple[Output, ...], out: Any) -> list[Array]:
    given = out if type(out) is tuple else (out,)
    if len(given) != len(outputs):
        raise TensorError(f"out must be ({', '.join(output.slot.name for output in outputs)})")
    arrays = []
    for (slot, _, caller_shape), value in zip(outputs, given, strict=True):
        if isinstance(value, list | np.generic | float | int):
            raise TensorError(f"out is a {type(value).__name__}; expected an array")
        if is_lazy(value):
            raise TensorError("out is a lazily negated or conjugated view, which a kernel cannot write")
        array = adopt("out", value)
        if array.dtype != slot.dtype.numpy or array.shape != caller_shape:
            raise TensorError(f"out is {checks.described(array)}; {slot.name} is {slot.dtype}{list(caller_shape)}")
        if type(array) is DeviceArray and array.read_only:
            raise TensorError("out is read-only")
        arrays.append(array)
    return arrays


def _place_outputs(
    memory: Memory, outputs: tuple[Output, ...], out: Any, arrays: dict[str, Any]
) -> list[tuple[Array, Array]]:
    """Adds the caller's outputs to `arrays`, and returns the copies that must follow the run."""
    copies = []
    for (slot, shape, _), array in zip(outputs, checked_outputs(outputs, out), strict=True):
        target = memory.writable("out", array, shape, arrays)
        if target is None:
            target = memory.empty(shape, array.dtype)
            copies.append((target, array))
        arrays[slot.name] = target
    return copies
