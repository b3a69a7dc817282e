"""Attention: its tensors, which have fixed names and axes, and one call of it.

For each query and head, y = softmax(cap(scale * q . k) + mask) . v over the keys that the query sees. Head h reads the
KV head h // (H / Hkv). A sink is one more score, whose value is 0. A query that sees no key gives zeros, and a key that
it does not see has no part in its result, even if it holds NaN.

The queries of a sequence are at its last positions, or start at `query_offsets`. The query at position p sees key j if
j <= p or the op is not causal, if p - j < window or there is none, and if the mask is not false or -inf there.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.ir.attributes import Attributes
from kgen.ir.dims import Dim, assume, same, shape_of, size_of
from kgen.ir.op import Layout, Op, Slot, Tensor
from kgen.ir.problem import Problem, Size, Strided, View
from kgen.spec.format import Format

# The inputs, with the axes that each may have. The last stays last, and the others may come in any order.
DENSE: Mapping[str, Layout] = {
    "q": ("B", "T", "H", "D"),
    "k": ("B", "S", "Hkv", "D"),
    "v": ("B", "S", "Hkv", "Dv"),
    "mask": ("B", "H", "T", "S"),
    "sinks": ("H",),
    "key_lengths": ("B",),
    "query_offsets": ("B",),
}
PAGED: Mapping[str, Layout] = {
    "q": ("T", "H", "D"),
    "paged_k_cache": ("Pages", "Page", "Hkv", "D"),
    "paged_v_cache": ("Pages", "Page", "Hkv", "Dv"),
    "qo_indptr": ("Bounds",),
    "paged_kv_indptr": ("Bounds",),
    "paged_kv_indices": ("Entries",),
    "paged_kv_last_page_len": ("B",),
    "sinks": ("H",),
}
PAGE_TABLE = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
POSITIONS = ("key_lengths", "query_offsets")
CHECKED_TABLES = (*PAGE_TABLE, "key_lengths")  # whose entries can be out of range


class AttentionSizes(NamedTuple):
    """The `sizes` of a problem. A view has one stride for each, in this order."""

    batch: Size  # the sequences
    queries: Size  # of each sequence; if paged, of all
    heads: Size
    keys: Size  # of each sequence; if paged, of a page
    kv_heads: Size
    head_size: Size
    value_size: Size
    entries: Size  # of paged_kv_indices; otherwise 1


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """A tensor in a format has a view of each of its parts, in bytes. `extent` counts the pages, and `pick` parts them.

    Along its last axis every slot but the mask is dense. A mask has a stride of 0 along each axis that it lacks.
    """

    causal: Size = 1
    window: Size = 0  # for none
    # In the C library these two are symbols, which stand for the bits of a float32.
    scale: Size = None  # a float, or None for head_size ** -0.5
    softcap: Size = 0.0  # for none

    @property
    def shape(self) -> AttentionSizes:
        return AttentionSizes(*self.sizes)

    @property
    def scoring(self) -> tuple[Size, ...]:
        """The attributes as whole numbers. A float gives its bits. No scale gives 0, so 0.0 is taken as -0.0."""
        scale = 0 if self.scale is None else self.scale or -0.0
        floats = (int(np.float32(x).view(np.uint32)) if isinstance(x, float) else x for x in (scale, self.softcap))
        return self.causal + 0, self.window, *floats

    @property
    def is_empty(self) -> bool:
        """With no keys there are still zeros to write."""
        return 0 in (self.m, self.shape.heads, self.shape.value_size)

    def at(self, values: Mapping[str, int]) -> AttentionProblem:
        views = tuple(
            (name, View(size_of(view.offset, values), shape_of(view.strides, values), size_of(view.pick, values)))
            for name, view in self.views
        )
        return replace(self, sizes=shape_of(self.sizes, values), views=views, extent=size_of(self.extent, values))

    @property
    def m(self) -> int:
        """The queries of all sequences."""
        return self.shape.queries * (1 if is_paged(self.op) else self.shape.batch)

    @property
    def n(self) -> int:
        return self.shape.heads * self.shape.value_size

    @property
    def k(self) -> int:
        """The most keys that a sequence can have."""
        return self.shape.keys * self.shape.entries

    @property
    def pattern(self) -> str:
        return f"causal {self.causal:d}, window {self.window}"


def is_paged(op: Op) -> bool:
    return op.inputs[1].name in PAGED


def caches(op: Op) -> tuple[Tensor, Tensor]:
    """K and V."""
    return op.inputs[1], op.inputs[2]


def named(op: Op, name: str) -> Tensor | None:
    return next((tensor for tensor in op.inputs if tensor.name == name), None)


def stored_slots(tensor: Tensor) -> tuple[Slot, ...]:
    """The arrays that a kernel reads it from."""
    return tensor.parts or (tensor.slot,)


def kernel_slots(op: Op) -> tuple[Slot, ...]:
    return tuple(slot for tensor in op.tensors for slot in stored_slots(tensor))


def is_reachable(slot: str, tensor: Strided) -> bool:
    """Whether kernels can read or write it where it lies."""
    return slot == "mask" or not tensor.shape or tensor.shape[-1] in (0, 1) or tensor.strides[-1] == 1


def _divides(part: Dim, whole: Dim) -> bool:
    return assume(part, "!=") and same(whole // part * part, whole)


def check_attention_sizes(op: Op, sizes: Mapping[str, Dim]) -> None:
    """Those that are known so far, by axis."""
    k = caches(op)[0].name
    heads, kv_heads = sizes.get("H"), sizes.get("Hkv")
    if heads is not None and kv_heads is not None and not _divides(kv_heads, heads):
        raise TensorError(f"q has {heads} heads, which is no multiple of the {kv_heads} heads of {k}")
    if not assume(sizes.get("D", 1), "!="):
        raise TensorError(f"q and {k} have a head size of 0")
    if not assume(sizes.get("Page", 1), "!="):
        raise TensorError(f"{k} has pages of 0 keys")
    if "Bounds" in sizes and "B" in sizes and not same(sizes["Bounds"], sizes["B"] + 1):
        raise TensorError(
            f"qo_indptr and paged_kv_indptr have {sizes['Bounds']} entries; expected one more than the {sizes['B']} "
            "of paged_kv_last_page_len"
        )


def check_head_size(name: str, size: Dim, fmt: Format | None) -> None:
    if fmt and not same(size % fmt.weights, 0):
        raise TensorError(
            f"{name} has a head size of {size}, which is not whole blocks of {fmt.name} ({fmt.weights} values each)"
        )


def attention_problem(
    op: Op, sizes: Mapping[str, Dim], tensors: Mapping[str, Strided], attributes: Attributes, packed: frozenset[str]
) -> AttentionProblem:
    """`tensors` has each of `kernel_slots`."""
    axes = ("B", "T", "H", "Page" if is_paged(op) else "S", "Hkv", "D", "Dv", "Entries")
    views = []
    for slot in kernel_slots(op):
        tensor = tensors[slot.name]
        if not is_reachable(slot.name, tensor):
            raise TensorError(f"{op.name}: {slot.name} must be contiguous along its last axis")
        strides = dict(zip(slot.layout, tensor.strides, strict=False))
        along = tuple(strides.get(axis, 0) for axis in axes)
        views.append((slot.name, View(tensor.offset, along, strides.get("Pages", 0))))
    shape = tuple(sizes.get(axis, sizes["D"] if axis == "Dv" else 1) for axis in axes)
    return AttentionProblem(
        op,
        shape,
        tuple(views),
        extent=sizes.get("Pages", 0),
        packed=packed.intersection(dict(views)),
        causal=attributes.causal,
        window=sum(attributes.window),
        scale=attributes.scale,
        softcap=attributes.softcap,
    )
