"""A step's constants, ready for a packer that needs no device."""

from kgen.errors import ModelError, TensorError
from kgen.graph.lowering.placement import Step
from kgen.runtime.backend import Constants
from kgen.runtime.checks import check_constants
from kgen.runtime.nest_checks import check_nest_constants
from kgen.spec.attributes import read_attributes


def checked_constants(step: Step) -> Constants:
    try:
        if step.op.is_nest:
            return check_nest_constants(step.op, step.constants, read_attributes(step.op, step.attributes()))
        return check_constants(step.op, step.constants)
    except TensorError as error:
        raise ModelError(f"node {step.layer.name!r}: {error}") from None
