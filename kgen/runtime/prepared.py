"""An op with its constants packed for one target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, astuple, replace
from typing import Any

import numpy as np

from kgen.emitters.aligned import aligned_copy
from kgen.emitters.matrices import longest_sum
from kgen.emitters.target import PACKING_VERSION
from kgen.errors import KgenError, TargetError, TensorError
from kgen.ir.attributes import Attributes
from kgen.ir.blocks import destination_arrays
from kgen.ir.op import ACC, Op, Tensor
from kgen.ir.plan import OpStage
from kgen.ir.problem import Choice
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.reference.evaluate import of_nothing
from kgen.runtime import checks, records
from kgen.runtime.backend import Backend, LoadedLayer, Run, Unusable, open_backend
from kgen.runtime.caches import cache_parts
from kgen.runtime.fast_call import SIZES_KEPT, FastCalls
from kgen.runtime.layers import PackedOp
from kgen.runtime.memory import Memory
from kgen.runtime.operands import delivered, fill_destinations, has_plain_outputs, placed_outputs, readable_inputs
from kgen.runtime.recent import Recent
from kgen.runtime.signature import CallPattern, Signature, call_shapes
from kgen.runtime.stepwise import RUNS_KEPT
from kgen.runtime.tensors import Array, adopt, first_array, to_host
from kgen.runtime.views import is_aligned, is_dense
from kgen.spec.dtypes import DType
from kgen.spec.expr import Binary, Name

_PATTERNS_KEPT = 64


class Prepared:
    """What `prepare` returns. It holds its own copy of the constants, and may be run from several threads."""

    def __init__(self, op: Op, packed: PackedOp, like: Any = None, pinned: Mapping[int, Choice] | None = None) -> None:
        self.op, self.packed = op, packed
        self._like = like  # of the kind that results take when a call has no input
        self._pinned = pinned or {}
        constants = {*packed.shapes, *packed.deferred}
        self._formatted = [tensor for tensor in op.formatted if tensor.name not in constants]
        self._names = [slot.name for slot in op.input_slots if slot.name not in constants]
        self._like_name = next((tensor.name for tensor in op.inputs if tensor.name not in constants), "")
        parts = (slot for tensor in self._formatted for slot in (*tensor.parts, tensor.places) if slot)
        slots = (*op.input_slots, *parts, *op.destinations)
        self._slots = {slot.name: slot for slot in slots if slot.name not in packed.shapes}
        self._may_be_fast = packed.backend.gpu is None and not (self._formatted or packed.deferred)
        self._may_be_fast &= has_plain_outputs(op)
        self._reads_strided = not all(layer.packed.is_dense for layer in packed.layers)
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._generation = records.generation()
        self._fast = FastCalls()
        self._patterns: Recent[tuple, CallPattern] = Recent(_PATTERNS_KEPT)
        self._signatures: Recent[tuple, Signature] = Recent(SIZES_KEPT if self.backend.plans_natively else RUNS_KEPT)

    def __copy__(self) -> Prepared:
        return Prepared(self.op, self.packed, self._like, self._pinned)

    def __getstate__(self) -> dict[str, Any]:
        """In texts, numbers and arrays, so that it outlasts changes to kgen's classes."""
        return {
            "packing_version": PACKING_VERSION,
            "specs": tuple(op_specs(self.op)),
            "attributes": asdict(self.packed.attributes),
            "backend": (self.backend.machine, self.backend.gpu),
            "stored": self.packed.stored(),
            "like": self._like,
            "pinned": {stage: astuple(choice) for stage, choice in self._pinned.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("packing_version") != PACKING_VERSION:
            raise KgenError(
                "this layer was pickled by a release of kgen that packs weights in another way. Prepare it again, "
                "and keep it with kgen.runtime.save, whose files every release opens"
            )
        op, attributes = op_from_specs(*state["specs"]), Attributes(**state["attributes"])
        facts, arrays = state["stored"]
        # Kernels load packed weights as aligned vectors, and a pickle keeps no alignment.
        arrays = {name: aligned_copy(array) for name, array in arrays.items()}
        try:
            packed = PackedOp.restored(open_backend(*state["backend"]), op, attributes, facts, arrays)
        except (TargetError, Unusable) as reason:
            raise TargetError(
                f"this layer was packed for {state['backend'][0]}. Move it between machines with "
                f"kgen.runtime.save: {reason}"
            ) from None
        pinned = {stage: Choice(*choice) for stage, choice in state["pinned"].items()}
        Prepared.__init__(self, op, packed, state["like"], pinned)

    def __repr__(self) -> str:
        return f"<prepared {self.op.name} on {self.target}>"

    @property
    def backend(self) -> Backend:
        return self.packed.backend

    @property
    def layers(self) -> tuple[LoadedLayer, ...]:
        return self.packed.layers

    @property
    def stages(self) -> tuple[OpStage, ...]:
        """One, unless no kernel runs the op whole."""
        return self.packed.stages(self.op)

    @property
    def main_stage(self) -> int:
        """The one that `candidates`, `choice` and `pinned` are about by default: the GEMM, or else the last."""
        return next((number for number, layer in enumerate(self.layers) if layer.op.is_gemm), len(self.layers) - 1)

    @property
    def target(self) -> str:
        return self.backend.target

    @property
    def packed_bytes(self) -> int:
        """The memory that the constants take on the target."""
        return sum(layer.bytes for layer in self.layers)

    def workspace_bytes(self, tensors: Mapping[str, Any]) -> int:
        """The length of `workspace` that a call with these tensors needs. It also compiles and loads its kernels."""
        return self._loaded(self._arrays(tensors)).run.workspace_bytes

    def signature(self, tensors: Mapping[str, Any]) -> Signature:
        """Compiles nothing."""
        return self._signature(self._arrays(tensors), False)

    def candidates(self, tensors: Mapping[str, Any], stage: int | None = None) -> list[Choice]:
        """Every way to run a call with these tensors, the default first."""
        stage = self.main_stage if stage is None else stage
        problem = next((problem for number, problem in self.signature(tensors).problems if number == stage), None)
        return list(self.backend.candidates(self.layers[stage], problem)) if problem else []

    def choice(self, tensors: Mapping[str, Any], stage: int | None = None) -> Choice | None:
        """The way that a call with these tensors runs; None if it has nothing to do."""
        stage, signature = self.main_stage if stage is None else stage, self._loaded(self._arrays(tensors))
        pairs = zip(signature.problems, signature.run.choices, strict=True)
        return next((choice for (number, _), choice in pairs if number == stage), None)

    def pinned(self, choice: Choice, stage: int | None = None) -> Prepared:
        """The same layer, sharing its packed constants, that always runs one of the candidates."""
        pinned = {**self._pinned, self.main_stage if stage is None else stage: choice}
        return Prepared(self.op, self.packed, self._like, pinned)

    def _with_bias(self, dtype: DType | None) -> Prepared:
        """A plain matmul that also takes `bias` in each call, of this type or of x's, and adds it before rounding.

        It shares the packed constants and the tuning records.
        """
        op = self.op
        assert op.is_gemm and op.fusions == (ACC,)
        bias = Tensor("bias", dtype or op.x.dtype, op.output.layout[-1:], follows_x=dtype is None)
        op = replace(op, inputs=(*op.inputs, bias), fusions=(Binary("+", ACC, Name(bias.name)),))
        return Prepared(op, self.packed, self._like, self._pinned)

    def _arrays(self, tensors: Mapping[str, Any]) -> dict[str, Array]:
        """What kernels are to read of a call, by slot. Their names are checked when a pattern is made."""
        arrays: dict[str, Array] = {}
        checks.by_name(tensors)
        if self.op.is_scatter:
            arrays = {name: adopt(name, value) for name, value in destination_arrays(self.op, tensors).items()}
            tensors = {name: value for name, value in tensors.items() if all(name != y.name for y in self.op.outputs)}
        if self._formatted or self.packed.deferred:
            keys = {tensor: checks.format_keys(tensor, tensors) for tensor in self._formatted}
            taken = {key for found in keys.values() for key in found}
            plain = {name: value for name, value in tensors.items() if name not in taken}
            self._check_names(plain, [tensor.name for tensor, found in keys.items() if not found])
            for tensor in self._formatted:
                arrays |= (cache_parts if self.op.kind == "attention" else checks.format_parts)(tensor, tensors)
            tensors = {**plain, **self.packed.deferred}
        for name, value in tensors.items():
            array = value if type(value) is np.ndarray else adopt(name, value)
            arrays[name] = array.copy() if type(array) is np.ndarray and not array.flags.aligned else array
        return arrays

    def _check_names(self, given: Mapping[str, Any], missing: list[str]) -> None:
        op, constants = self.op, {*self.packed.shapes, *self.packed.deferred}
        if twice := [name for name in given if name in constants]:
            raise TensorError(f"{', '.join(twice)} was given to prepare already. To change it, prepare again")
        checks.check_names(op, given, [*self._names, *(tensor.name for tensor in self._formatted)])
        if missing := [*(name for name in self._names if name not in given), *missing]:
            raise TensorError(f"{op.name} needs {', '.join(missing)}")

    def _loaded(self, arrays: Mapping[str, Array]) -> Signature:
        if self._generation != records.generation():
            self._forget_plans()
        key: tuple = ()
        for name, a in arrays.items():
            key += (name, a.dtype, a.shape, a.strides)
            if type(a) is not np.ndarray:
                key += (a.pointer % a.dtype.itemsize,)  # type: ignore[union-attr]
        return self._signatures.get(key) or self._signatures.keep(key, self._signature(arrays, True))

    def _signature(self, arrays: Mapping[str, Array], loads: bool) -> Signature:
        """By a pattern that is known, by a new one, or else by binding these very sizes, which names any fault."""
        if arrays.keys() != self._slots.keys():
            self._check_names({name: None for name in arrays if all(name != y.name for y in self.op.destinations)}, [])
        shapes = call_shapes(self.op, self._slots, arrays)
        key: list[Any] = []
        for name, a in arrays.items():
            layout = None if is_dense(a) else (a.shape, a.strides, is_aligned(a)) if self._reads_strided else ()
            key += name, type(a), a.dtype, layout, *[size if size < 2 else 2 for size in shapes.flat[name]]
        if (known := self._patterns.get(pattern_key := tuple(key))) and (signature := known.signature(shapes, loads)):
            return signature
        for is_general in (True, False):
            pattern = CallPattern(self.op, self.packed, self._pinned, self._slots, arrays, is_general)
            if signature := pattern.signature(shapes, loads):
                if is_general:
                    self._patterns.keep(pattern_key, pattern)
                return signature
        raise TensorError(f"{self.op.name} cannot run at these sizes: they are too large")

    def _run(self, tensors: Mapping[str, Any], out: Any, workspace: Any) -> Any:
        y = self._fast.run(tensors, out, workspace)
        return self._run_any(tensors, out, workspace) if y is None else y

    def _run_any(self, tensors: Mapping[str, Any], out: Any, workspace: Any) -> Any:
        arrays = self._arrays(tensors)
        signature = self._loaded(arrays)
        op, run = signature.op, signature.run
        like = self._result_like(tensors, out)
        memory = self.packed.backend.memory_like(like)
        if op.index:
            self._check_indices(signature, arrays)
        inputs = readable_inputs(memory, signature, arrays)
        if signature.unproven_k:
            self._check_sum(signature, tensors)
        result = out
        if op.is_scatter and out is None:
            out = tuple(destination_arrays(op, tensors).values())
            result = tuple(tensors[y.name] for y in op.outputs) if len(op.outputs) > 1 else tensors[op.output.name]
        if out is None:
            outputs = {slot.name: memory.empty(shape, slot.dtype.numpy) for slot, _, shape in signature.outputs}
            copies: list[tuple[Array, Array]] = []
        else:
            may_stride = signature.pattern.writes_strided
            outputs, places, copies = placed_outputs(memory, signature, inputs, out, may_stride, out is not result)
            strided = self._strided_run(signature, arrays, places) if places else run
            if workspace is None or strided.workspace_bytes <= run.workspace_bytes:
                run = strided
            else:  # `workspace_bytes` is that of dense outputs, and must be enough for any
                outputs, _, copies = placed_outputs(memory, signature, inputs, out, False)
        if workspace is not None:
            workspace = memory.workspace(adopt("workspace", workspace), run.workspace_bytes, inputs | outputs)
        if op.is_scatter:
            fill_destinations(memory, arrays, outputs, out, copies)
        run(inputs, outputs, workspace, memory)
        if self._may_be_fast and signature.pattern.is_direct and type(like) is np.ndarray:
            self._fast.learn(tensors, signature)
        if len(outputs) > 1:
            _fill_grids_of_nothing(memory, signature, outputs)
        if out is None:
            results = delivered(memory, signature, outputs)
            return results[0] if len(results) == 1 else tuple(results)
        for source, destination in copies:
            memory.copy(source, destination)
        return result

    def _result_like(self, tensors: Mapping[str, Any], out: Any) -> Any:
        """The first input of the call; or else its output, or the constants."""
        if self._formatted and (tensor := self._formatted[0]).name == self._like_name:
            return first_array(tensors[checks.format_keys(tensor, tensors)[0]])
        if self._like_name:
            return tensors[self._like_name]
        return self._like if out is None else first_array(out)

    def _check_indices(self, signature: Signature, arrays: Mapping[str, Array]) -> None:
        """Those on a GPU are left to the kernel."""
        assert self.op.index is not None
        name, extent = self.op.index.name, signature.pattern.value(signature.pattern.extent, signature.sizes)
        if isinstance(indices := self.packed.values.get(name, arrays.get(name)), np.ndarray):
            checks.check_range(name, indices, -extent * self.op.wraps_indices, extent - 1)

    def _check_sum(self, signature: Signature, tensors: Mapping[str, Any]) -> None:
        """By the values of this call, which on a GPU means waiting for them."""
        op, k = signature.op, signature.unproven_k
        slots = (slot for operand in (op.x, op.w) for slot in (operand.slot, operand.zero_point) if slot)
        given = {slot.name: to_host(slot.name, tensors[slot.name]) for slot in slots if slot.name in tensors}
        if (most := longest_sum(op, {**self.packed.values, **given})) < k:
            raise TensorError(
                f"{op.name}: {op.x.name} and {op.w.name} hold values so large that a sum of K = {k} products could "
                f"pass the 64-bit accumulator; the limit is {most}. Split K over several calls, or make one of them f32"
            )

    def _strided_run(self, signature: Signature, arrays: Mapping[str, Array], places: Mapping[str, Any]) -> Run:
        runs = signature.strided_runs = signature.strided_runs or Recent(SIZES_KEPT)
        if (run := runs.get(key := tuple(places.items()))) is None:
            pattern = CallPattern(self.op, self.packed, self._pinned, self._slots, arrays, False, places)
            run = pattern.executable.at(())
            assert run is not None
            runs.keep(key, run)
        return run


def _fill_grids_of_nothing(memory: Memory, signature: Signature, outputs: Mapping[str, Array]) -> None:
    """No kernel runs for a dynamic output with no elements, but it may still have scales."""
    for tensor in signature.op.outputs:
        for slot in tensor.grid_slots if tensor.is_dynamic and not outputs[tensor.name].size else ():
            if (array := outputs[slot.name]).size:
                value = of_nothing(replace(signature.op, outputs=(tensor,)), slot.role)
                memory.copy(np.full(array.shape, value, slot.dtype.numpy), array)
