"""The operators in `torch.ops.kgen`, which are what `torch.compile` sees of a module.

Packed weights are no tensors. An operator finds them by a small buffer of their module's, so all
layers of one shape share a graph, and a CUDA graph has no input on the host.
"""

from typing import Any

import torch
from torch import Tensor

from kgen.errors import KgenError
from kgen.reference.formats import dequantize
from kgen.runtime.checks import check_constants
from kgen.torch.packed import packed_behind

# `Library` adds a few microseconds to a call, where `torch.library.custom_op` adds tens.
_LIBRARY = torch.library.Library("kgen", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_ARGUMENTS = "(Tensor handle, Tensor[] inputs, SymInt width, ScalarType dtype)"

_LIBRARY.define(f"run{_ARGUMENTS} -> Tensor", tags=_TAGS)
_LIBRARY.define(f"run_dynamic{_ARGUMENTS} -> (Tensor, Tensor)", tags=_TAGS)
_LIBRARY.define("weight(Tensor handle, SymInt rows, SymInt columns) -> Tensor", tags=_TAGS)
_LIBRARY.define("no_gradient(Tensor gradient, Tensor like) -> Tensor", tags=_TAGS)


def _run(handle: Tensor, inputs: list[Tensor], width: int, dtype: torch.dtype) -> Any:
    return packed_behind(handle).run(inputs)


def _weight(handle: Tensor, rows: int, columns: int) -> Tensor:
    packed = packed_behind(handle)
    assert packed.op.format is not None
    values = dequantize(packed.op.format, dict(check_constants(packed.op, packed.constants).blocks))
    return torch.from_numpy(values[:, :columns]).to(handle).contiguous()


def _no_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise KgenError("kgen's ops are for inference, and have no gradient. Detach their inputs, or use torch.no_grad()")


def _output(handle: Tensor, inputs: list[Tensor], width: int, dtype: torch.dtype) -> Tensor:
    return inputs[0].new_empty((*inputs[0].shape[:-1], width), dtype=dtype)


def _codes_and_scales(handle: Tensor, inputs: list[Tensor], width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _output(handle, inputs, width, dtype), inputs[0].new_empty(inputs[0].shape[:-1], dtype=torch.float32)


for _name, _real, _fake in (
    ("run", _run, _output),
    ("run_dynamic", _run, _codes_and_scales),
    ("weight", _weight, lambda handle, rows, columns: handle.new_empty(rows, columns)),
    ("no_gradient", _no_gradient, lambda gradient, like: torch.empty_like(like)),
):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgen::{_name}", _fake, lib=_LIBRARY)


class WithoutGradient(torch.autograd.Function):
    """Ties an output to an input, so that a backward pass stops with an error and does not go on with a wrong sum.

    The error comes from an operator, since `torch.compile` traces the backward pass even if it is never run.
    """

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, torch.ops.kgen.no_gradient(gradient, context.saved_tensors[0])
