"""Runs ops on the host model of Gaudi2, and judges them by the reference."""

from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.tuning.workbench import as_given

TARGET = "tpc:model"


def faults(op, arrays, only=None):
    """What is wrong with the outputs of each route that has a fault."""
    constants, tensors = as_given(op, arrays)
    layer, found = prepare(op, constants, target=TARGET), {}
    for choice in layer.candidates(tensors):
        if only in (None, choice.kernel):
            result = dispatch(layer.pinned(choice), tensors)
            results = result if isinstance(result, tuple) else (result,)
            got = dict(zip((slot.name for slot in op.output_slots), results, strict=True))
            tolerance = layer.backend.tolerance(layer.layers[0], op) if choice.kernel == "matrix_engine" else 0.0
            found[choice.kernel] = mismatch(op, arrays, got, tolerance=tolerance)
    assert found
    return {route: fault for route, fault in found.items() if fault}


def check(op, *shapes, extreme=False):
    for seed, shape in enumerate(shapes):
        assert faults(op, sample_inputs(op, shape, seed=seed, extreme=extreme)) == {}, shape
