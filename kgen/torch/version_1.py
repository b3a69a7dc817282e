"""States and pickles as kgen 0.1.0 wrote them. They named a built-in format, and `gptq` has changed since."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from kgen.errors import SpecError
from kgen.ir.op import Op
from kgen.ops.serialized import op_from_specs
from kgen.runtime.checks import check_constants, host_blocks
from kgen.spec.format import Format, read_format
from kgen.spec.search import BUILT_IN
from kgen.torch import state
from kgen.torch.stored import Stored

_GPTQ = BUILT_IN / "formats" / "gptq.yaml"
_AS_IT_WAS = {"borrow": 0, "planes_from": 8}


def _earlier_gptq(weights: Format | None) -> Format | None:
    """None for any other format, and for one with arguments that there were not."""
    if weights and not (arguments := dict(weights.arguments)).keys() & _AS_IT_WAS:
        with suppress(SpecError):
            if read_format(_GPTQ, None, **arguments) == weights:
                return read_format(_GPTQ, None, **arguments, **_AS_IT_WAS)
    return None


def upgraded_state(op: Op, own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 1 had no description and no group index. With an index, the arrays are a checkpoint's."""
    index = state.group_index_key(op.w)
    if state.DESCRIPTION in given or index in given or not (earlier := _earlier_gptq(op.w.format)):
        return given
    constants = state.as_constants(op, {name: t for name, t in (own | given).items() if name != index})
    shape, blocks = host_blocks(replace(op.w, encoding=earlier), constants)
    upgraded = state.stored_weights(op.w, blocks, shape)
    return {name: upgraded.get(name, tensor).to(tensor.device) for name, tensor in given.items()}


def upgraded_pickle(members: dict[str, Any]) -> Stored:
    """Takes the specs and the tensors out of a module's members."""
    *formats, op_text = (content.decode(json.detect_encoding(content)) for _, content in members.pop("_files"))
    op = op_from_specs(op_text, next(iter(formats), None))
    tensors = upgraded_state(op, {}, members.pop("_stored"))
    k = members.get("in_features", check_constants(op, state.as_constants(op, tensors)).k)
    return Stored(op, state.completed(op, tensors), k, {})
