"""The types and shapes of a module's outputs, for PyTorch's compiler and the meta device, where no kernel runs."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from kgen.errors import KgenError, TensorError
from kgen.ir.attributes import Attributes
from kgen.ir.dims import size_of, symbol
from kgen.ir.op import Op
from kgen.ir.shapes import Dims, Sizes
from kgen.runtime import checks
from kgen.runtime.operands import has_plain_outputs
from kgen.runtime.tensors import numpy_dtypes, torch_dtypes
from kgen.toolchain.cache import checksum

_RULES: weakref.WeakValueDictionary[str, "OutputRule"] = weakref.WeakValueDictionary()


class OutputRule:
    """An operator finds it by its `key`, since the handle of a module has no values while it is traced."""

    def __init__(self, op: Op, attributes: Attributes, shapes: Mapping[str, Dims], key: str) -> None:
        self.op, self.attributes, self.shapes, self.key = op, attributes, shapes, key
        others = (*op.input_slots[1:], *(tensor.slot for tensor in op.formatted))
        has_rows = all(slot.layout[:1] == (op.rows,) for slot in (op.x.slot, *op.output_slots))
        # Whether a batch of x alone is only more rows.
        self.takes_batches = has_rows and not any(op.rows in slot.layout for slot in others)

    def empty_outputs(self, like: Tensor, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        op, x = self.op, inputs.get(self.op.x.name)
        if x is not None and op.x.choices:
            op = checks.for_types_of(op, {op.x.name: _zeros(x, op.x.name, ())})
        slots = {slot.name: slot for slot in op.input_slots}
        rows = checks.given_rows(op, None if x is None else tuple(x.shape))
        flat = {
            name: checks.flat_shape(op, slots[name], tuple(t.shape), rows)
            for name, t in inputs.items()
            if name in slots
        }
        for tensor in (tensor for tensor in op.formatted if tensor.name not in self.shapes):
            arrays = {key: _zeros(inputs[key], key, inputs[key].shape) for key in checks.format_keys(tensor, inputs)}
            flat[tensor.name] = checks.host_blocks(tensor, arrays)[0]

        symbols = {str(size): size for shape in flat.values() for size in shape if not isinstance(size, int)}
        shapes = {name: tuple(n if isinstance(n, int) else symbol(str(n)) for n in own) for name, own in flat.items()}
        sizes, outputs = Sizes(op, {**self.shapes, **shapes}, self.attributes), []
        for slot in op.output_slots:
            shape = checks.caller_shape(op, slot, tuple(size_of(size, symbols) for size in sizes.shape(slot)), rows)
            outputs.append(like.new_empty(shape, dtype=torch_dtypes()[slot.dtype.numpy]))
        return outputs


def _zeros(tensor: Tensor, name: str, shape: Any) -> np.ndarray:
    if tensor.dtype not in numpy_dtypes():
        raise TensorError(f"{name} is {tensor.dtype}, which kgen has no kernels for")
    return np.zeros(tuple(map(int, shape)), numpy_dtypes()[tensor.dtype])


def output_rule(op: Op, attributes: Attributes, shapes: Mapping[str, Dims]) -> OutputRule:
    """`shapes` are those of the constants. Modules that are alike share one rule, and so one compiled graph."""
    if op.is_scatter:
        raise KgenError(f"{op.name} updates its output in place, which a module's operator may not. Use kgen.dispatch")
    if not has_plain_outputs(op):
        raise KgenError(f"{op.name} gives a dict of arrays, which a module's operator cannot. Use kgen.dispatch")
    key = f"{op.name} {checksum(repr((op, attributes, sorted(shapes.items()))).encode())[:32]}"
    return _RULES.setdefault(key, OutputRule(op, attributes, shapes, key))


def rule_behind(key: str) -> OutputRule:
    if (rule := _RULES.get(key)) is None:
        raise KgenError("this graph calls a kgen module that is gone. Keep the module, and trace it again")
    return rule
