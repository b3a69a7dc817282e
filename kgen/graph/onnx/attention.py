"""The attention ops of ONNX and of ONNX Runtime. Here queries, keys and values are [B, T, H, D], and caches BHSD."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from kgen.graph import ops
from kgen.graph.caches import LEAST_CAPACITY, written
from kgen.graph.elementwise import BOOL, F32, I64
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.onnx.files import dtype_of
from kgen.graph.onnx.indexing import within
from kgen.graph.onnx.layers import matmul
from kgen.graph.onnx.quantized import MICROSOFT, along, zero_point_of
from kgen.graph.onnx.rotary import angles_at, split_heads, swap_heads
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import Dim, Shape, fixed, volume

DOMAINS = (MICROSOFT,)


def _merged(y: Node) -> Node:
    return ops.reshape(y, (*y.shape[:2], volume(y.shape[2:])))


def _per_batch(x: Node) -> Node:
    """As int64 that broadcasts against the scores [B, H, T, S]."""
    return ops.reshape(ops.cast(x, I64), (volume(x.shape), 1, 1, 1))


def _additive(mask: Node) -> Node:
    return apply("where", mask, 0, -np.inf) if mask.dtype == BOOL else ops.cast(mask, F32)


def _combined(*masks: Node | None) -> Node | None:
    given = list(filter(None, masks))
    if all(mask.dtype == BOOL for mask in given) or len(given) == 1:
        return reduce(partial(apply, "and"), given) if given else None
    return reduce(partial(apply, "add"), map(_additive, given))


def _present(past: Node | None, new: Node) -> Node:
    return ops.concat([past, swap_heads(new)], 2) if past else swap_heads(new)


def _parts(x: Node, widths: Sequence[Dim], axis: int) -> list[Node]:
    ops.require(dims.same(sum(widths), x.shape[axis]), f"{x.type} does not have the parts {list(widths)}")
    return [ops.narrow(x, axis, end - width, width) for end, width in zip(accumulate(widths), widths, strict=True)]


@dataclass(frozen=True)
class _Attention:
    q: Node
    k: Node
    v: Node
    scale: float | None
    mask: Node | None
    causal: bool
    first: Node  # the position of the first query, for all sequences or for each
    window: int = 0
    softcap: float = 0.0
    lengths: Node | None = None
    sinks: Node | None = None

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return self.q.shape[0], self.q.shape[2], self.q.shape[1], self.k.shape[1]

    def result(self) -> Node:
        offsets = ops.broadcast(self.first, self.shape[:1]) if self.causal or self.window else None
        tensors = {"mask": self.mask, "sinks": self.sinks, "key_lengths": self.lengths, "query_offsets": offsets}
        return ops.attention(
            self.q,
            self.k,
            self.v,
            **tensors,
            causal=self.causal,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
        )

    def ahead(self) -> Node:
        """How far each key lies after each query."""
        queries = apply("add", ops.counting(self.shape, 2), _per_batch(self.first))
        return apply("sub", ops.counting(self.shape, 3), queries)

    def scores(self, stage: int) -> Node:
        """Those of ONNX's `qk_matmul_output_mode`, which no fused kernel keeps."""
        (batch, queries, heads, size), kv_heads = self.q.shape, self.k.shape[2]
        q = ops.reshape(ops.widened(self.q), (batch, queries, kv_heads, heads // kv_heads, size))
        x = ops.reshape(ops.dot(q, ops.widened(self.k), "btgrd,bsgd->bgrts"), self.shape)
        x = apply("mul", x, fixed(size) ** -0.5 if self.scale is None else self.scale)
        if stage and self.softcap:
            x = apply("mul", apply("tanh", apply("div", x, self.softcap)), self.softcap)
        seen = [apply("less_equal", self.ahead(), 0)] if self.causal else []
        seen += [apply("greater", self.ahead(), -self.window)] if self.window else []
        seen += [apply("less", ops.counting(self.shape, 3), _per_batch(self.lengths))] if self.lengths else []
        if stage > 1 and (mask := _combined(self.mask, *seen)):
            x = apply("add", x, _additive(mask))
        if stage > 2:
            x = apply("where", apply("equal", ops.reduce("max", x, [3]), -np.inf), 0, ops.softmax(x, 3))
        return ops.narrowed(x, self.q.dtype)


def _with_scores(call: OnnxCall, outputs: list[Node], attention: _Attention, stage: int) -> list[Node]:
    return [*outputs, attention.scores(stage)] if any(call.outputs[3:]) else outputs


@converts("Attention")
def _attention(call: OnnxCall) -> list[Node]:
    if (code := call.get("softmax_precision", 0)) and dtype_of(code).itemsize > F32.itemsize:
        raise UnsupportedOnnx("a softmax_precision of float64 is not supported")
    if call[0].rank == 3:
        counts = (call.get("q_num_heads"), *[call.get("kv_num_heads")] * 2)
        q, k, v = (split_heads(call[index], count) for index, count in enumerate(counts))
    else:
        call.ignore("q_num_heads", "kv_num_heads")
        q, k, v = (swap_heads(call[index]) for index in range(3))
    past, mask, lengths = call.optional(4), call.optional(3), call.optional(6)
    ops.require(bool(past) == bool(call.optional(5)), "past keys and values come together")
    ops.require(not (past and lengths), "nonpad_kv_seqlen cannot be given with a past")
    presents = [_present(past, k), _present(call.optional(5), v)]
    if mask and not dims.same(mask.shape[-1], keys := presents[0].shape[2]):
        padding = ops.put([(0, 0)] * mask.rank, mask.rank - 1, (0, keys - mask.shape[-1]))
        mask = mask if mask.dtype == BOOL else _additive(mask)
        mask = ops.pad(mask, ops.constant(False if mask.dtype == BOOL else -np.inf, mask.dtype), padding)
    elif mask and mask.dtype.kind in "iu":
        mask = _additive(mask)
    first = apply("sub", lengths, ops.sizes(q.shape[1])) if lengths else ops.sizes(past.shape[2] if past else 0)
    left, right = (call.get(f"{side}_window_size", -1) for side in ("left", "right"))
    ops.require(min(left, right) >= -1, "a window's size is -1 or more")
    causal, softcap = bool(call.get("is_causal", 0)) or right == 0, max(call.get("softcap", 0.0), 0.0)
    k, v = map(swap_heads, presents)
    attention = _Attention(q, k, v, call.get("scale", None), mask, causal, first, left + 1, softcap, lengths)
    if right > 0 and not causal:
        attention = replace(attention, mask=_combined(mask, apply("less_equal", attention.ahead(), right)))
    y, stage = attention.result(), call.choice("qk_matmul_output_mode", range(4), 0)
    return _with_scores(call, [_merged(y) if call[0].rank == 3 else swap_heads(y), *presents], attention, stage)


def _padding_mask(call: OnnxCall, given: Node | None, batch: Dim, keys: Dim) -> Node | None:
    """From a flag for each key; or from each sequence's end, which its start may follow."""
    fill = call.get("mask_filter_value", -10000.0)
    if given is None:
        return None
    if given.rank == 1:
        places = ops.counting((1, 1, 1, keys), 3)
        seen = apply("less", places, _per_batch(ops.narrow(given, 0, 0, batch)))
        if not dims.same(given.shape[0], batch) and not dims.same(given.shape[0], 3 * batch + 2):
            seen = apply("and", seen, apply("greater_equal", places, _per_batch(_parts(given, [batch] * 2, 0)[1])))
    elif given.rank in (2, 3):
        seen = apply("greater", ops.reshape(given, (given.shape[0], *(1,) * (4 - given.rank), *given.shape[1:])), 0)
    else:
        raise UnsupportedOnnx(f"a mask of {given.rank} axes is not supported")
    return apply("where", seen, 0, fill)


def _padded_attention(call: OnnxCall, q: Node, presents: Sequence[Node], past: Dim, *masks: Node | None) -> _Attention:
    """The masks are one of padding, and a bias."""
    k, v = map(swap_heads, presents)
    mask = _combined(_padding_mask(call, masks[0], q.shape[0], k.shape[1]), *masks[1:])
    first = ops.sizes(past)
    if past + q.shape[1] != k.shape[1]:  # a lone query sees all keys
        first = apply("where", apply("equal", ops.sizes(q.shape[1]), 1), ops.sizes(k.shape[1]), first)
    return _Attention(q, k, v, call.get("scale", 0.0) or None, mask, bool(call.get("unidirectional", 0)), first)


@converts("Attention", "QAttention", domains=DOMAINS)
def _projected_attention(call: OnnxCall) -> list[Node]:
    for attribute in ("do_rotary", "past_present_share_buffer"):  # ONNX Runtime has these only on GPUs
        call.choice(attribute, (0,), 0)
    call.ignore("rotary_embedding_dim")
    x, w, bias = call[0], call[1], call.optional(2)
    if call.op == "QAttention":
        dtype, past, masks = call[2].dtype, call.optional(8), [call.optional(5)]
        x, w = (
            ops.dequantize(codes, along(ops.cast(call[at], F32), codes, -1), along(zero, codes, -1))
            for codes, at, zero in ((x, 3, zero_point_of(call, 6, x)), (w, 4, zero_point_of(call, 7, w)))
        )
    else:
        dtype, past, masks = x.dtype, call.optional(4), [call.optional(3), call.optional(5)]
    y = ops.widened(matmul(x, w))
    y = apply("add", y, ops.widened(bias)) if bias else y
    widths = call.get("qkv_hidden_sizes", [w.shape[-1] // 3] * 3)
    q, k, v = (split_heads(part, call.get("num_heads")) for part in _parts(y, widths, 2))
    presents, stacks = [swap_heads(k), swap_heads(v)], []
    if past or any(call.outputs[1:]):
        stack = ops.narrowed(ops.concat([ops.with_rank(part, 5) for part in presents], 0), dtype)
        stacks = [stack := ops.concat([past, stack], 3) if past else stack]
        presents = [ops.reshape(part, stack.shape[1:]) for part in _parts(stack, (1, 1), 0)]
    attention = _padded_attention(call, q, presents, past.shape[3] if past else 0, *masks)
    return [ops.narrowed(_merged(attention.result()), dtype), *stacks]


@converts("MultiHeadAttention", domains=DOMAINS)
def _multi_head(call: OnnxCall) -> list[Node]:
    heads, key, past = call.get("num_heads"), call.optional(1), call.optional(6)
    parts: list[Node] = []
    for x in filter(None, map(call.optional, range(3))):
        if x.rank == 5:  # [B, T, H, 2 or 3, D]
            parts += (ops.reshape(p, (*x.shape[:3], x.shape[4])) for p in _parts(x, [1] * fixed(x.shape[3]), 3))
        else:
            parts.append(swap_heads(x) if x.rank == 4 else split_heads(x, heads))
    ops.require(len(parts) == 3, "it needs queries, keys and values")
    if bias := call.optional(3):
        biases = _parts(bias, [volume(part.shape[2:]) for part in parts], 0)
        for index in range(1 if key and key.rank == 4 else 3):  # keys that are kept from an earlier step have theirs
            parts[index] = apply("add", parts[index], ops.reshape(biases[index], parts[index].shape[2:]))
    presents = [_present(past, parts[1]), _present(call.optional(7), parts[2])]
    masks = call.optional(4), call.optional(5)
    attention = _padded_attention(call, parts[0], presents, past.shape[2] if past else 0, *masks)
    return _with_scores(call, [_merged(attention.result()), *presents], attention, 2)


@converts("GroupQueryAttention", domains=DOMAINS)
def _grouped(call: OnnxCall) -> list[Node]:
    for attribute, only in (("k_quant_type", "NONE"), ("v_quant_type", "NONE"), ("kv_cache_bit_width", 0)):
        call.choice(attribute, (only,), only)
    call.choice("sliding_window_cache", (0,), 0)
    heads, kv_heads = call.get("num_heads"), call.get("kv_num_heads")
    if call.optional(1):
        q, k, v = (split_heads(call[index], count) for index, count in enumerate((heads, kv_heads, kv_heads)))
    else:
        q, k, v = _parts(split_heads(call[0], heads + 2 * kv_heads), (heads, kv_heads, kv_heads), 2)
    batch, queries = q.shape[:2]
    lengths, total = apply("add", ops.reshape(call[5], (batch,)), 1), call.count(call[6], LEAST_CAPACITY)
    new = call.optional(16) or ops.sizes(queries, lengths.dtype)
    first = ops.cast(apply("max", apply("sub", lengths, new), 0), I64)
    positions = apply("add", ops.reshape(first, (batch, 1)), ops.counting((1, queries), 1))
    q, k = (_normed(call, x, name, index) for x, name, index in ((q, "q", 14), (k, "k", 15)))
    interleaved = bool(call.get("rotary_interleaved", 0))
    call.ignore(7, 8, 9)
    if call.get("do_rotary", 0):
        cos, sin = angles_at(_rotary_positions(call, positions), call[7], call[8])
        q, k = (ops.rope(x, cos, sin, interleaved) if x.shape[1] != 0 else x for x in (q, k))
    presents = [_updated(call.optional(index), x, positions, total) for index, x in ((3, k), (4, v))]
    k, v = map(swap_heads, presents)
    if bias := call.optional(10):  # a buffer may be longer
        keys = dims.minimum(bias.shape[-1], k.shape[1])
        k, v, bias = (ops.narrow(x, axis, 0, keys) for x, axis in ((k, 1), (v, 1), (bias, 3)))
    smooth = ops.broadcast(ops.constant(0, F32), (heads,)) if call.get("smooth_softmax", 0) == 1 else None
    window, softcap = max(call.get("local_window_size", -1), 0), call.get("softcap", 0.0)
    if call.get("local_window_size", -1) == 0:
        raise UnsupportedOnnx("local_window_size=0 is not supported")
    call.choice("qk_output", (0,), 0)
    settings = call.get("scale", 0.0) or None, bias, bool(call.get("causal", 1)), first, window, softcap
    return [_merged(_Attention(q, k, v, *settings, lengths, call.optional(11) or smooth).result()), *presents]


def _normed(call: OnnxCall, x: Node, name: str, index: int) -> Node:
    epsilon, weight = call.get(f"{name}_norm_epsilon", call.get("qk_norm_epsilon", 1e-6)), call.optional(index)
    return apply("mul", ops.norm("rms", x, [3], epsilon), weight) if weight else x


def _rotary_positions(call: OnnxCall, own: Node) -> Node:
    """Of a first prompt's position ids only the first counts."""
    if (given := call.optional(9)) is None:
        return own
    if call.optional(16):
        return given
    counted = apply("add", ops.narrow(ops.narrow(given, 0, 0, 1), 1, 0, 1), ops.counting(own.shape, 1))
    is_first = apply("equal", ops.reshape(call[6], ()), ops.sizes(own.shape[1], call[6].dtype))
    return apply("where", is_first, counted, given)


def _updated(past: Node | None, rows: Node, positions: Node, total: Dim) -> Node:
    """The past with these rows in it. It grows only if it has no room for `total`."""
    zero, shape = ops.constant(0, rows.dtype), (rows.shape[0], rows.shape[2], total, rows.shape[3])
    if past:
        fits = past.dtype == rows.dtype and dims.same_shape(ops.put(past.shape, 2, total), shape)
        ops.require(fits, f"{past.type} is no cache for {rows.type}")
        cache = ops.pad(past, zero, ops.put([(0, 0)] * 4, 2, (0, dims.maximum(total - past.shape[2], 0))))
        cache = ops.reshape(cache, ops.put(shape, 2, cache.shape[2]))
    else:
        cache = ops.broadcast(zero, shape)
    if rows.shape[1] == 0:  # a layer that reads another's cache
        return cache
    places = ops.reshape(within(positions, cache.shape[2]), (*positions.shape, 1))
    return written(cache, 2, rows, places, (0, 2, 1))
