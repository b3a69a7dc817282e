"""Checks a layer's kernels against the reference, once on each machine, if their instruction set has never run."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

import kgen
from kgen.emitters.c.layer_kernels import isa_of
from kgen.emitters.target import PackedLayer
from kgen.errors import KgenError
from kgen.formats.definition import dequantize
from kgen.ir.attributes import NO_ATTRIBUTES, Attributes
from kgen.ir.binding import bind
from kgen.ir.op import Op
from kgen.ir.problem import Strided
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.c import native, processor
from kgen.runtime.c.trials import IsaTrial, trials
from kgen.runtime.layers import pack_op
from kgen.runtime.prepared import Prepared
from kgen.toolchain import binaries, cache
from kgen.toolchain.verdicts import fault_once


class _Checked(NamedTuple):
    """All that decides which kernels a layer has."""

    op: Op
    machine: str
    constants: tuple[str, ...]
    zeros: tuple[str, ...]  # zero points that are 0, which packing folds away
    is_dense: bool
    trials: tuple[IsaTrial, ...]


def layer_fault(backend: Backend, op: Op, packed: PackedLayer, attributes: Attributes) -> str | None:
    """`backend` checks nothing itself, and packs as this layer was packed."""
    isa, arrays = isa_of(packed), packed.arrays
    zeros = (s.name for s in op.input_slots if s.role == "zero_point" and s.name in arrays and not arrays[s.name].any())
    own = trials(op, isa, packed.shapes, attributes)
    layer = _Checked(op, packed.machine, tuple(sorted(packed.shapes)), tuple(zeros), packed.is_dense, own)
    return _once(layer, "layer", partial(_find_fault, backend, layer))


def shared_rows_fault(backend: Backend, op: Op, gemm: LoadedLayer) -> str | None:
    """For `op`, a gather from the panels of that layer."""
    [*_, trial] = trials(gemm.op, isa_of(gemm.packed), gemm.packed.shapes, NO_ATTRIBUTES)
    layer = _Checked(gemm.op, gemm.packed.machine, tuple(sorted(gemm.packed.shapes)), (), True, (trial,))

    def find_fault() -> str | None:
        w, arrays = gemm.op.w, sample_inputs(gemm.op, dict(trial.sizes))
        [small] = pack_op(backend, gemm.op, _among(arrays, layer.constants, True), NO_ATTRIBUTES).layers
        table = dequantize(w.format, arrays[w.name]) if w.format else arrays[w.name].astype(np.float32)
        picking, y = backend.shared_rows(op, small), {op.output.name: poisoned(table.shape, table.dtype)}
        assert picking and op.index
        given = {op.x.name: table, op.index.name: np.arange(len(table), dtype=np.int32)[::-1].copy()}
        tensors = {name: Strided.dense(array.shape) for name, array in given.items()}
        [problem] = bind(op, tensors, NO_ATTRIBUTES, frozenset([op.x.name]))
        backend.launcher(picking, problem, backend.candidates(picking, problem)[0]).run(given | y, None)
        return mismatch(op, given, y)

    return _once(layer, op.name, find_fault)


def _once(layer: _Checked, subject: str, find_fault: Callable[[], str | None]) -> str | None:
    compiler = binaries.c_compiler_for(layer.op.name, layer.machine.partition(":")[2])
    return fault_once([processor.model(), compiler, cache.code_checksum(kgen), subject, _text(layer)], find_fault)


@lru_cache(maxsize=1024)
def _text(layer: _Checked) -> str:
    return cache.checksum(repr(layer).encode())


def _find_fault(backend: Backend, layer: _Checked) -> str | None:
    native.runtime()  # with no compiler, that is the error to raise
    op = layer.op
    calls = [(op, trial) for trial in layer.trials]
    calls += ((op.with_x_dtype(dtype), layer.trials[-1]) for dtype in op.x.choices if dtype != op.x.dtype)
    for typed, trial in calls:
        try:
            if fault := _trial_fault(backend, layer, typed, trial):
                return f"it fails a check against the reference: {fault}"
        except binaries.MissingKernel:
            continue  # what a build lacks cannot run either
        except KgenError as error:
            return f"it could not be checked against the reference: {error}"
    return None


def _trial_fault(backend: Backend, layer: _Checked, op: Op, trial: IsaTrial) -> str | None:
    arrays = sample_inputs(op, dict(trial.sizes), trial.attributes)
    arrays |= {name: np.zeros_like(arrays[name]) for name in layer.zeros}
    constants, tensors = (_among(arrays, layer.constants, is_in) for is_in in (True, False))
    prepared = Prepared(op, pack_op(backend, op, constants, trial.attributes))
    for each, given in _calls(prepared, tensors, layer.is_dense):
        outputs = {o.slot.name: poisoned(o.caller_shape, o.slot.dtype.numpy) for o in each.signature(given).outputs}
        out = tuple(outputs.values())
        each._run(given, out if len(out) > 1 else out[0], None)
        if fault := mismatch(op, arrays, outputs, trial.attributes):
            return fault
    return None


def _among(arrays: Mapping[str, Any], names: Collection[str], is_in: bool) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if (name in names) == is_in}


def _calls(prepared: Prepared, tensors: dict[str, Any], is_dense: bool) -> Iterator[tuple[Prepared, dict[str, Any]]]:
    """With each register tile; or else with x also in the opposite order, which takes kernels that transpose."""
    x = prepared.op.x.name
    if is_dense and prepared.op.is_gemm:
        tiles = {(c.kernel, *map(dict(c.settings).get, ("tile_m", "tile_n"))): c for c in prepared.candidates(tensors)}
        yield from ((prepared.pinned(choice), tensors) for choice in tiles.values())
        return
    yield prepared, tensors
    if not is_dense and isinstance(tensors.get(x), np.ndarray) and tensors[x].ndim > 1:
        yield prepared, tensors | {x: np.asfortranarray(tensors[x])}
