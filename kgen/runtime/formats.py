"""`load_format`: a weight format as users hold it."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.formats.definition import dequantize
from kgen.formats.normal import normal_form
from kgen.ir.blocks import check_blocks, largest_array
from kgen.ir.op import Op, Tensor
from kgen.ops.library import op_for_format
from kgen.runtime.checks import by_name, described, host_parts
from kgen.runtime.tensor_files import holds_floats
from kgen.runtime.tensors import to_host
from kgen.spec.dtypes import U8
from kgen.spec.format import Format, read_format
from kgen.spec.format_arrays import stored_arrays
from kgen.spec.format_layout import BLOCKS


class WeightFormat:
    """What `load_format` returns."""

    def __init__(self, spec: Format) -> None:
        normal_form(spec)  # a format that no kernel could run is refused now, not at its first use
        self._spec = spec

    def __repr__(self) -> str:
        return f"<format {self.name}: {self.bits_per_weight:g} bits a weight in blocks of {self.weights}>"

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def weights(self) -> int:
        """How many weights a block holds. K is a multiple of it, unless the format allows a short last block."""
        return self._spec.weights

    @property
    def bits_per_weight(self) -> float:
        """Leaving out what a row or the tensor stores once."""
        return self._spec.bits_per_weight

    def op(self, family: str = "linear_F") -> Op:
        """This format's op of a family, such as "linear_F_a8" or "dequantize_F", for `prepare` or `dispatch`."""
        return op_for_format(family, self._spec)

    def quantize(
        self, values: Any, *, importance: Any = None, hessian: Any = None, damping: float | None = None
    ) -> Any:
        """Floats [N, K] as uint8 [N, bytes a row]; a split format gives a dict with an array for each layout line.

        Of floats [..., N, K], each matrix is quantized alone, and each array has those leading axes too.

        `importance` [K] weighs each column's squared error, as the mean squares of a layer's inputs do. With a
        `hessian` [K, K], which is `x.T @ x` or a `kgen.Hessian`, the error of the layer's output is lowered instead.
        Either may have the leading axes of `values`. `damping` is as for `kgen.Hessian`.
        """
        from kgen.runtime.quantizer.hessian import statistics
        from kgen.runtime.quantizer.rows import quantize

        array = to_host("values", values)
        if array.ndim < 2 or not holds_floats(array):
            raise TensorError(f"values is {described(array)}; expected floats [N, K] or [..., N, K]")
        batch = array.shape[:-2]
        pairs = zip(np.ndindex(batch), statistics(array.shape, importance, hessian, damping), strict=True)
        stored: list[Any] = [stored_arrays(self._spec, quantize(self._spec, array[at], *own)) for at, own in pairs]
        stored = stored or [self.quantize(np.zeros(array.shape[-2:], np.float32))]

        def stacked(parts: list[np.ndarray]) -> np.ndarray:
            return np.stack(parts)[: math.prod(batch)].reshape(batch + parts[0].shape) if batch else parts[0]

        if isinstance(stored[0], dict):
            return {name: stacked([arrays[name] for arrays in stored]) for name in stored[0]}
        return stacked(stored)

    def pack(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """What `quantize` would give, from codes and scales that you chose, as in `pack(q=codes, d=scales)`.

        Each name is a field of the layout or a `let`, and its array is [N, its entries in a row]. A field stored per
        row is [N], and one per tensor a number. f32, f16 and bf16 are rounded; other types must hold theirs exactly.
        """
        from kgen.runtime.quantizer.packing import pack

        given = {**by_name({} if fields is None else fields), **named}
        return stored_arrays(
            self._spec, pack(self._spec, {name: to_host(name, array) for name, array in given.items()})
        )

    def unpack(self, blocks: Any) -> dict[str, np.ndarray]:
        """The inverse of `pack`: the numbers in each field of one matrix."""
        from kgen.runtime.quantizer.packing import unpack

        return unpack(self._spec, self._spec.check_arrays("blocks", {"blocks": host_parts("blocks", blocks)})[2])

    def dequantize(self, blocks: Any) -> np.ndarray:
        """float32 [..., N, K], from what `quantize` gives or a checkpoint holds."""
        blocks = host_parts("blocks", blocks)
        lead, codes = self._spec.parts[0], largest_array(blocks)
        # Some checkpoints give the bytes of a block an axis of their own, which is no leading axis.
        has_block_axis = lead.name != BLOCKS and not lead.transposed and codes.ndim > 2
        has_block_axis = has_block_axis and codes.shape[-1] * codes.itemsize == lead.block_bytes
        layout = tuple(map(str, range(max(codes.ndim - has_block_axis, 2))))
        shape, rows = check_blocks(Tensor("blocks", U8, layout, self._spec), {"blocks": blocks})
        return dequantize(self._spec, rows).reshape(shape)


def load_format(name_or_path: str | os.PathLike[str], /, **parameters: int | str) -> WeightFormat:
    """A format by its name or its spec's path, as in `load_format("q4_k")` or `load_format("gptq", group=64)`."""
    return WeightFormat(read_format(name_or_path, None, **parameters))
