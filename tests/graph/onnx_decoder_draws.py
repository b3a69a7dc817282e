"""Recipes for attention, rotary embeddings, experts and packed weights. Each sets the attributes that must agree."""

import numpy as np
from onnx_draws import ATTRIBUTES, choice, flag, recipe

FLAGS = "unidirectional do_rotary is_causal interleaved rotary_interleaved smooth_softmax normalize_routing_weights"
FITTED = (
    "num_heads q_num_heads kv_num_heads qkv_hidden_sizes rotary_embedding_dim quant_type swiglu_fusion format shape"
)
ABSENT = "past_present_share_buffer is_packed_batching sliding_window_cache qk_output kv_cache_bit_width"
ABSENT += " use_sparse_mixer swiglu_limit_after_activation weights_prepacked"
ATTRIBUTES |= {
    **dict.fromkeys(FLAGS.split(), flag),
    **dict.fromkeys(FITTED.split(), choice(1)),
    **dict.fromkeys(ABSENT.split(), choice(0)),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), choice("NONE")),
    **dict.fromkeys(("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"), choice(1e-3)),
    **dict.fromkeys(("left_window_size", "right_window_size"), choice(-1, 0, 2)),
    **dict.fromkeys(("expert_weight_bits", *(f"fc{n}_expert_weight_bits" for n in "123")), choice(4, 4, 8, 2)),
    **{"scale": choice(0.1, 1.0), "mask_filter_value": choice(-3.0, -1e4), "softcap": choice(0.0, 1.5)},
    **{"qk_matmul_output_mode": choice(0, 1, 2, 3), "softmax_precision": choice(1), "causal": choice(1, 1, 0)},
    **{"local_window_size": choice(-1, 1, 3), "swiglu_limit": choice(0.5, 7.0)},
    "activation_type": choice("relu", "gelu", "silu", "identity", "swiglu", "swiglu"),
}


def sizes(draw):
    """The batch, the queries, the past, the KV heads and the head size."""
    return draw.pick(1, 2), draw.pick(1, 3, 5), draw.pick(0, 2, 4), draw.pick(1, 2), draw.pick(16, 32)


def padding(draw, batch, queries, keys):
    ends, starts = draw.rng.integers(2, keys + 2, batch) - 1, draw.rng.integers(0, 2, batch)
    flags = [draw.rng.random(shape) < 0.7 for shape in ((batch, keys), (batch, queries, keys))]
    for each in flags:
        each[..., 0] = True  # beside -10000 alone, a score would lose most of its bits
    return np.int32(draw.pick(ends, [*ends, *(starts * (ends > 1))], *flags))


@recipe("Attention QAttention")
def attention(draw):
    batch, queries, past, heads, size = sizes(draw)
    attributes, keys = draw.attributes, past + queries
    draw.outputs = draw.pick(1, 3, 4) if not draw.domain else 1 + bool(past)
    if not draw.domain:
        draw.types["T2"] = draw.types["T1"]
        counts, is_flat = (2 * heads, heads, heads), draw.pick(0, 1)
        shapes = [[batch, queries, n * size] if is_flat else [batch, n, queries, size] for n in counts]
        draw.attributes = {name: value for name, value in attributes.items() if "heads" not in name}
        draw.attributes |= {"q_num_heads": 2 * heads, "kv_num_heads": heads} if is_flat else {}
        if attributes.get("softcap") and not attributes.get("qk_matmul_output_mode"):
            draw.attributes["qk_matmul_output_mode"] = 1  # ONNX's reference caps what its schema calls raw
        draw.kept, draw.outputs = (4, 5), draw.outputs if past else 1
        shape = [*draw.part([batch, 2 * heads]), queries, keys]
        mask = draw.pick(draw.tame(0, shape), draw.rng.random(shape) < 0.7)
        pasts = [draw.tame(0, [batch, heads, past, size]) if past else None for _ in "kv"]
        return [*(draw.tame(0, shape) for shape in shapes), mask, *pasts, None if past else np.int64([keys, 1][:batch])]
    widths = [heads * size] * 2 + [heads * (8 if "qkv_hidden_sizes" in attributes and not past else size)]
    attributes |= {"num_heads": heads, "do_rotary": 0, "rotary_embedding_dim": 32}
    attributes |= {"qkv_hidden_sizes": widths} if "qkv_hidden_sizes" in attributes else {}
    mask, shapes = padding(draw, batch, queries, keys), ([batch, queries, 24], [24, sum(widths)])
    bias, stack = draw.tame(2, [sum(widths)]), draw.tame(2, [2, batch, heads, past, size]) if past else None
    if draw.op == "Attention":
        draw.kept, added = (2, 4), None if past else draw.tame(0, [batch, heads, queries, keys])
        return [draw.tame(0, shapes[0]), draw.tame(1, shapes[1], 0.2), bias, mask, stack, added]
    draw.kept, columns, draw.types["T1"] = (8,), draw.pick((), [sum(widths)]), np.dtype(np.uint8)
    x, w = draw.codes(0, shapes[0]), draw.codes(1, shapes[1]) // 4  # ONNX Runtime's sums saturate on AVX2
    scales = draw.scale(3, size=0.005), draw.scale(4, columns, 0.005)
    return [x, w, bias, *scales, mask, draw.codes(0), draw.codes(1, columns) // 4, stack]


@recipe("MultiHeadAttention")
def multi_head(draw):
    batch, queries, past, heads, size = sizes(draw)
    draw.attributes["num_heads"], draw.kept, new = heads, (1, 2, 6, 7), queries if past else draw.pick(queries, 6)
    shape = [batch, heads, new, size] if not past and draw.pick(0, 1) else [batch, new, heads * size]
    draw.outputs, keys = 3 if past else 1, past + new
    pasts = [draw.tame(0, [batch, heads, past, size]) if past else None for _ in "kv"]
    bias = draw.tame(0, [draw.pick(1, batch), draw.pick(1, heads), queries, keys])
    x, mask = draw.tame(0, [batch, queries, heads * size]), padding(draw, batch, queries, keys)
    mask = mask[:batch]
    return [x, draw.tame(0, shape), draw.tame(0, shape), draw.tame(0, [3 * heads * size]), mask, bias, *pasts]


@recipe("GroupQueryAttention")
def grouped(draw):
    batch, queries, past, heads, size = sizes(draw)
    batch, total, attributes = 1 if past and queries > 1 else batch, past + queries, draw.attributes
    attributes |= {"num_heads": 2 * heads, "kv_num_heads": heads}
    if not attributes.get("causal", 1):
        attributes.pop("local_window_size", None)
    draw.kept, draw.outputs, rotates = (1, 2, 3, 4, 7, 8), 3, attributes.get("do_rotary")
    parts = [draw.tame(0, [batch, queries, n * heads * size]) for n in (2, 1, 1)]
    parts = draw.pick(parts, [np.concatenate(parts, -1), None, None])
    lengths, room = np.int32([total, total - bool(past)][:batch]), draw.pick(past, total + 3)
    is_filled = (np.arange(room) < lengths[:, None] - queries)[:, None, :, None]
    pasts = [draw.tame(0, [batch, heads, room, size]) * is_filled if room else None for _ in "kv"]
    tables = [draw.tame(0, [12, size // 2 if size < 32 else 8]) if rotates else None for _ in "cs"]
    positions = np.int64(draw.rng.integers(0, 6, (batch, queries))) if rotates else None
    bias = draw.tame(0, [draw.pick(1, batch), draw.pick(1, 2 * heads), queries, total])
    return [*parts, *pasts, lengths - 1, np.int32(total), *tables, positions, bias, draw.tame(0, [2 * heads])]


@recipe("RotaryEmbedding")
def rotary(draw):
    batch, queries, _, heads, size = sizes(draw)
    width = size // 2 if "rotary_embedding_dim" in draw.attributes else 0
    draw.attributes |= {"num_heads": heads, "rotary_embedding_dim": width, "scale": 1.0}
    x = draw.tame(0, draw.pick([batch, heads, queries, size], [batch, queries, heads * size]))
    positions, draw.kept = np.int64(draw.rng.integers(0, 9, (batch, queries))), (3,)
    rows = [9] if draw.domain or draw.pick(0, 1) else [batch, queries]
    tables = [draw.tame(0, [*rows, (width or size) // 2]) for _ in "cs"]
    if draw.domain:
        return [x, draw.pick(positions, np.int64([3])), *tables]
    return [x, *tables, positions if len(rows) == 1 else None]


@recipe("MatMulBnb4")
def bnb4(draw):
    depth, count, block = draw.pick(32, 48, 21), draw.pick(3, 4), draw.pick(16, 32, 64)
    draw.attributes |= {"K": depth, "N": count, "block_size": block, "quant_type": flag(draw), "training_mode": 0}
    draw.attributes.pop("transB", None)  # ONNX Runtime's processor kernel misreads the weights without it
    x = draw.tame(0, [*draw.shape[:-1], depth])
    return [x, draw.codes(1, [-(-depth * count // 2)]), draw.scale(2, [-(-depth * count // block)])]


@recipe("MoE QMoE")
def mixture(draw):
    attributes, experts, hidden, inner = draw.attributes, 4, 64, 32
    is_gated = attributes.setdefault("activation_type", "swiglu") == "swiglu"
    attributes |= {"k": draw.pick(1, 2), "swiglu_fusion": int(is_gated), "activation_alpha": 1.7}
    x, shapes = draw.tame(0, draw.pick([6, hidden], [2, 3, hidden])), [(inner << is_gated, hidden), (hidden, inner)]
    logits = (draw.rng.permutation(6 * experts).reshape(6, experts) - 12) / 8  # runtimes disagree on ties
    inputs, zeros = [x, logits.astype(x.dtype)], []
    if draw.op == "MoE":
        return inputs + [part for n, k in shapes for part in (draw.tame(0, [experts, n, k], 0.2), draw.tame(0, [4, n]))]
    bits, block = attributes.get("expert_weight_bits", 4), attributes.pop("block_size", 0)
    draw.attributes = {name: value for name, value in attributes.items() if not name.startswith("fc")}
    block = 0 if bits == 8 else block and 16  # ONNX Runtime would quantize the activations
    draw.attributes |= {"quant_type": "int", **({"block_size": block} if block else {})}
    draw.kept, byte = (3, 6, 14), np.dtype(np.uint8)
    for n, k in shapes:
        blocks = [k // block] if block else []
        scale = draw.rng.uniform(0.2, 0.4, [experts, n, *blocks]) / 2**bits
        inputs += [draw.codes(2, [experts, n, k * bits // 8], byte), scale.astype(x.dtype), draw.tame(0, [experts, n])]
        zeros.append(draw.codes(2, [experts, n, -(-blocks[0] * bits // 8)] if block else [4, n * bits // 8], byte))
    if (shares := draw.pick(None, abs(draw.tame(0, [6, experts])))) is None:
        draw.attributes["normalize_routing_weights"] = 1  # ONNX Runtime's processor kernel then always does
    return [*inputs, None, None, None, *zeros, None, shares]


@recipe("GroupedMatMul")
def grouped_matmul(draw):
    w = draw.tame(1, [3, 5, 16] if draw.attributes.get("transB") else [3, 16, 5])
    return [draw.tame(0, [4, 16]), w, np.asarray(draw.rng.integers(0, 3, (4, 2)), draw.dtype(2)), draw.tame(3, [3, 5])]


@recipe("DequantizePacked")
def packed(draw):
    name, count, size = draw.pick(("q4_0", 32, 18), ("q6_k", 256, 210), ("iq2_xs", 256, 74), ("mxfp4", 32, 17))
    draw.attributes |= {"format": f"gguf:{name}", "shape": [3, 2 * count], "output_dtype": draw.pick(1, 10)}
    return [np.uint8(draw.rng.integers(0, 40, 6 * size))]
