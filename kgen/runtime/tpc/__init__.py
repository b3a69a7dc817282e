"""Gaudi2: weights packed for a card, and the host model that runs kernels without one."""

import os
from collections.abc import Mapping
from typing import Any

from kgen.emitters.tpc import packing
from kgen.emitters.tpc.schedule.routes import routes
from kgen.emitters.tpc.target import has_weights
from kgen.errors import KgenError, TensorError
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.runtime import checks

__all__ = ["pack"]


def pack(op: str | os.PathLike[str] | Op, constants: Mapping[str, Any]) -> bytes:
    """An op's weights as `kgen_gaudi_prepare` takes them. `constants` are as for `prepare`."""
    record = op if isinstance(op, Op) else load_op(op)
    routes(record)
    if not has_weights(record):
        raise KgenError(f"{record.name} has no weights to pack")
    form = matrix_form(record) or record
    checked = checks.check_constants(record, constants).as_matrices(form)
    if checked.n is None:
        raise TensorError(f"{record.name} needs {record.w.name}")
    if not checked.n or not checked.k:
        raise TensorError(f"{record.w.name} is empty, and a tensor on a Gaudi cannot be")
    return packing.pack(form, checked.arrays, checked.blocks)
