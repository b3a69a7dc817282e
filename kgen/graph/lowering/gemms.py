"""Dots and convolutions as ops. This is where each is found to run on codes, or given the reason why it cannot."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, I32, is_float
from kgen.graph.grids import is_zero
from kgen.graph.ir import Node
from kgen.graph.lowering.fusion import Fusion, dtype_of, is_usable
from kgen.graph.lowering.layer import Frame, FusedLayer, decline
from kgen.graph.lowering.statics import Coded, Statics
from kgen.graph.lowering.weights import FormatWeights, packed
from kgen.graph.passes.exact_sums import SAME_SCALE
from kgen.graph.weights import LazyWeights
from kgen.ir.axes import matrix_form
from kgen.ir.op import ACC, Grid, Tensor
from kgen.spec import dtypes

SPATIAL = ("D", "H", "W")


class _GemmOperand:
    """One side of a GEMM, with its summed axes last."""

    def __init__(self, node: Node, order: Sequence[int], runs: dict[str, Sequence[int]], fusion: Fusion) -> None:
        def reordered(part: Node) -> Node:
            if part.is_constant and part.shape:
                return ops.constant(part.value.transpose(order))
            return ops.transpose(part, order) if part.shape else part

        self.is_fixed = fusion.statics.is_fixed(node)
        coded = fusion.statics.coded(node) if self.is_fixed else fusion.codes_of(node)
        self.values = reordered(node if is_float(node.dtype) else fusion.source_of(node))
        self.frame, self.layout = Frame(self.values.shape, runs), tuple(runs)
        self.coded = coded and Coded(
            reordered(coded.codes), coded.scale and reordered(coded.scale), reordered(coded.zero_point)
        )

    def objection(self, role: str, free: Container[str]) -> str:
        """Why a kernel cannot sum its codes, if its grid may vary along the axes `free`."""
        if not self.coded:
            return f"the {role} are not quantized"
        if self.coded.codes.dtype.itemsize > 2 or not is_usable(self.coded.scale):
            return f"the {role} have 32-bit codes, or a scale that is 0 or not finite"
        shapes = [part.shape for part in self.coded[1:] if part and part.shape]
        for name, run in self.frame.runs.items():
            if name not in free and any(shape[axis] != 1 for shape in shapes for axis in run):
                return f"the scales of the {role} vary along an axis that is summed over"
        return ""


class GemmLowering:
    """Decides once how an anchor runs, and then makes a layer of it with any run of followers."""

    def __init__(self, anchor: Node, statics: Statics, stored: Container[Node]) -> None:
        self.anchor, self.statics, self.stored = anchor, statics, stored
        self.packed: FormatWeights | None = None
        self.is_matrix = False
        probe = Fusion([anchor], Frame.of(anchor.shape), statics, stored)
        if anchor.op == "conv":
            self._convolution(probe)
        else:
            self._dot(probe)

    def _convolution(self, probe: Fusion) -> None:
        x, w = self.anchor.inputs
        if x.rank > 2 + len(SPATIAL):
            raise decline(f"a convolution has at most {len(SPATIAL)} spatial axes")
        spatial, order = SPATIAL[2 - x.rank :], range(x.rank)
        self.frame = Frame.of(self.anchor.shape, ("B", *spatial, "N"))
        self.x = _GemmOperand(x, order, dict(Frame.of(x.shape, ("B", *spatial, "C")).runs), probe)
        self.w = _GemmOperand(w, order, dict(Frame.of(w.shape, ("N", *(f"K{s}" for s in spatial), "C")).runs), probe)
        self.n: str | None = "N"
        self.reason = self.w.objection("weights", ("N",)) or self.x.objection("activations", ())

    def _dot(self, probe: Fusion) -> None:
        (x, w), (left, right, out) = self.anchor.inputs, ops.axes_of(self.anchor["formula"])
        if not self.statics.is_live(x):
            x, w, left, right = w, x, right, left
        summed = [letter for letter in left if letter not in out]

        def operands(frame: Frame) -> list[_GemmOperand]:
            sides = []
            for node, letters in ((x, left), (w, right)):
                free = [letter for letter in out if letter in letters]
                runs: dict[str, Sequence[int]] = {
                    name: [free.index(out[axis]) for axis in run]
                    for name, run in frame.runs.items()
                    if all(out[axis] in letters for axis in run) and (run or node is x)
                }
                runs["K"] = range(len(free), node.rank)
                sides.append(_GemmOperand(node, [letters.index(letter) for letter in (*free, *summed)], runs, probe))
            return sides

        is_matrix = self.statics.is_fixed(w) and out and set(right) - set(summed) == {out[-1]} and out[-1] not in left
        self.is_matrix = bool(is_matrix) and 0 not in w.shape
        rows = {"M": range(len(out) - 1), "N": (len(out) - 1,)}
        self.frame = Frame(self.anchor.shape, rows) if self.is_matrix else Frame.of(self.anchor.shape)
        self.x, self.w = operands(self.frame)
        own = [name for name in self.w.layout if name not in self.x.layout]
        self.n = own[-1] if own else None
        free = tuple(self.frame.runs)
        self.reason = self.w.objection("weights" if self.w.is_fixed else "activations", free)
        self.reason = self.reason or self.x.objection("activations", free)
        if self.reason and self.is_matrix and (coded := self.w.coded) and coded.scale and is_float(self.anchor.dtype):
            shape = coded.codes.value.shape
            parts = (
                p.value if p.rank == 2 else np.broadcast_to(p.value, shape).reshape(shape[0], -1) for p in coded if p
            )
            found = packed(*parts)
            self.packed = found if isinstance(found, FormatWeights) else None
            self.reason = self.x.objection("activations", free) or self.reason
            self.reason += "" if self.packed else f", and {found}"

    def layer(self, members: Sequence[Node]) -> FusedLayer:
        fusion = Fusion(members, self.frame, self.statics, self.stored)
        is_exact = not is_float(self.anchor.dtype)
        if is_exact and not any(is_float(node.dtype) for node in members):
            # Only sums of bytes have a path of their own to an int32 result.
            sides = [side.coded.codes if side.coded and not self.reason else side.values for side in (self.x, self.w)]
            is_plain = len(members) == 1 and self.anchor.dtype == I32 and all(s.dtype.itemsize == 1 for s in sides)
            fusion.is_integer = not is_plain
        elif is_exact and self.anchor.dtype.itemsize < 4:
            raise decline("a narrow sum wraps when it is stored")
        for name, side in (("x", self.x), ("w", self.w)):
            if side.coded and not self.reason:
                # Constant weights always have a scale for each channel, so that more layers share a kernel.
                axes = (self.n,) if name == "w" and side.is_fixed and self.n and len(side.layout) > 1 else None
                is_simple = axes and set(side.frame.varying(*filter(None, side.coded[1:]))) <= set(axes)
                fusion.add_coded(name, side.coded, side.frame, side.layout, axes if is_simple else None)
            else:
                fusion.add(Tensor(name, dtype_of(side.values), side.layout), side.frame.fit(side.values, side.layout))
        fusion.terms[self.anchor] = ACC
        self._add_bias(fusion, members)
        details: dict[str, Any] = {
            "precision": self._precision(fusion.tensors),
            "reason": "" if is_exact else self.reason,
        }
        if self.anchor.op == "conv":
            return fusion.layer("convolution", attributes=self.anchor.attrs, **details)
        layer = fusion.layer("contraction", **details)
        return self._dense(layer) if self.is_matrix else layer

    def _precision(self, tensors: Sequence[Tensor]) -> str:
        x, w = (tensor.dtype for tensor in tensors[:2])
        if self.packed:
            return f"int{self.packed.bits} weights"
        if x.is_integer and w.is_integer:
            return f"int{8 * max(x.size, w.size)}"
        return "fp8" if x.size == w.size == 1 else "float"

    def _add_bias(self, fusion: Fusion, members: Sequence[Node]) -> None:
        """Adds the bias's codes to the integer sum, where their scale is that of the sum."""
        x, w = self.x.coded, self.w.coded
        if self.reason or not (x and w and x.scale and w.scale and self.n) or len(members) < 2:
            return
        total, scales = members[1], (x.scale, w.scale)
        bias = next((source for source in total.inputs if source is not self.anchor), total)
        if total.op != "add" or any(self.anchor in node.inputs for node in members[2:]):
            return
        if not all(map(self.statics.is_fixed, (bias, *scales))) or is_float(x.codes.dtype) or is_float(w.codes.dtype):
            return
        coded = self.statics.coded(bias)
        if not (coded and coded.scale and coded.codes.dtype == I32 and is_zero(coded.zero_point) and x.scale.is_scalar):
            return
        if not {*self.frame.varying(bias), *self.w.frame.varying(w.scale)} <= {self.n}:
            return
        wanted = np.multiply(*(self.statics.value(scale).ravel() for scale in scales), dtype=F32)
        if np.allclose(coded.scale.value.ravel(), wanted, rtol=SAME_SCALE, atol=0):
            tensor = Tensor("bias", dtypes.I32, (self.n,), Grid(dtypes.I32.low, dtypes.I32.high, accumulator=True))
            fusion.terms[bias] = fusion.add(tensor, self.frame.fit(coded.codes, (self.n,)))

    def _dense(self, layer: FusedLayer) -> FusedLayer:
        """The layer on the kernels for dense matrices, if they can run it."""
        op, operands = replace(layer.op, name="matmul"), dict(layer.operands)
        if not self.packed:
            return replace(layer, op=op, is_dense=True) if matrix_form(op) else layer
        block = max(min(self.packed.format.weights, 128), 32) if self.anchor.attrs.get("compute") else 0
        w = Tensor("w", dtypes.U8, op.w.layout, self.packed.format)
        op = replace(op, inputs=(replace(op.x, compute_block=block), w, *op.extras))
        if not matrix_form(op):
            raise decline("the GEMM for formats has no such epilogue")
        del operands["w"]
        weights = LazyWeights(self.packed.format, self.packed.shape, self.packed.arrays.copy)
        return replace(layer, op=op, operands=operands, weights={"w": weights}, is_dense=True)
