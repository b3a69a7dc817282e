"""Attention ops of any shape, their inputs, and PyTorch's answer."""

import numpy as np

from kgen.formats.definition import random_blocks
from kgen.ir.attention import caches
from kgen.ir.blocks import with_leading_axes
from kgen.ops.assembly import assemble
from kgen.ops.schema import OpSpec
from kgen.spec.format import Format, read_format

FLOATS = ["f16", "f32", "bf16"]
# For sequences of 7 and 3 keys in pages of 4, with 2 queries and 1: a table, a place, its bad value, and the message.
BAD_TABLES = [
    ("paged_kv_indices", 1, 5, "5; expected 0 to 4"),
    ("paged_kv_indices", 2, -1, "-1; expected 0 to 4"),
    ("paged_kv_last_page_len", 0, 0, "0; expected 1 to 4"),
    ("paged_kv_last_page_len", 1, 5, "5; expected 1 to 4"),
    ("paged_kv_indptr", 2, 9, "9; expected 2 to 4"),
    ("paged_kv_indptr", 0, -1, "-1; expected 0 to 4"),
    ("qo_indptr", 0, 1, "1; expected 0"),
    ("qo_indptr", 1, 4, "4; expected 0 to 3"),
    ("qo_indptr", 2, 2, "2; expected 3"),
]


def attention_op(k=FLOATS, v=FLOATS, *, paged=False, a8=False, q=("f32", "f16", "bf16"), axes="T H S Hkv", **more):
    """k and v are float types or formats. `axes` has those of q and of k but their last. `more` are other inputs."""
    names = ("paged_k_cache", "paged_v_cache") if paged else ("k", "v")
    axes = ("T H Pages Page Hkv" if paged and axes == "T H S Hkv" else axes).split()
    of_q, of_k = (axes[:2], axes[2:]) if paged else (axes[: len(axes) // 2], axes[len(axes) // 2 :])
    inputs, formats = {"q": {"dtype": list(q), "layout": [*of_q, "D"], **({"compute": a8_spec(a8)} if a8 else {})}}, {}
    for name, held, last in zip(names, (k, v), ("D", "Dv"), strict=True):
        if isinstance(held, list) or held in FLOATS:
            inputs[name] = {"dtype": held, "layout": [*of_k, last]}
        else:
            formats[name] = held if isinstance(held, Format) else read_format(held)
            inputs[name] = {"format": name, "layout": [*of_k, last]}
    if paged:
        table = {"qo_indptr": "Bounds", "paged_kv_indptr": "Bounds", "paged_kv_indices": "Entries"}
        more |= {name: f"i32 {axis}" for name, axis in {**table, "paged_kv_last_page_len": "B"}.items()}
    inputs |= {name: {"dtype": text.split()[0], "layout": text.split()[1:]} for name, text in more.items()}
    output = {"y": {"dtype": "q", "layout": [*of_q, "Dv"]}}
    spec = OpSpec.model_validate({"op": "attend", "kind": "attention", "inputs": inputs, "output": output})
    return assemble(spec, spec.op, formats)


def a8_spec(block):
    return "i8" if block is True else {"dtype": "i8", "block": block}


def page_table(queries, lengths, page, rng, spare=2):
    """The four tables for sequences of these lengths, with their pages shuffled, and the count of pages."""
    counts = [-(-length // page) for length in lengths]
    pages = rng.permutation(sum(counts) + spare)
    tables = {
        "qo_indptr": np.cumsum([0, *queries]),
        "paged_kv_indptr": np.cumsum([0, *counts]),
        "paged_kv_indices": np.r_[pages[: sum(counts)], -7],  # the last is no sequence's
        "paged_kv_last_page_len": [length and (length - 1) % page + 1 for length in lengths],
    }
    return {name: np.array(values, np.int32) for name, values in tables.items()}, len(pages)


def rows_of(tables, sequence, page):
    """The page and the row of each of a sequence's keys."""
    first, end = tables["paged_kv_indptr"][sequence : sequence + 2]
    length = (end - first - 1) * page + tables["paged_kv_last_page_len"][sequence] if end > first else 0
    return tables["paged_kv_indices"][first + np.arange(length) // page], np.arange(length) % page


def cache_of(tensor, shape, rng):
    if not tensor.format:
        return rng.standard_normal(shape, np.float32).astype(tensor.dtype.numpy)
    return with_leading_axes(random_blocks(tensor.format, np.prod(shape[:-1]), shape[-1], rng), shape[:-1])


def some_settings(rng):
    options = {"causal": False, "window": int(rng.integers(1, 200)), "scale": 0.3, "softcap": 2.0}
    return {name: value for name, value in options.items() if rng.random() < 0.35}


def ragged_pages(op, rng, sizes, queries, lengths, group, q_type=np.float32, page_sizes=(1, 5, 16, 64)):
    """Every row that no sequence has is full of bytes that are NaN in any float type."""
    page, kv_heads = int(rng.choice(page_sizes)), int(rng.integers(1, 4))
    tensors, pages = page_table(queries, lengths, page, rng)
    unused = np.ones((pages, page), bool)
    for sequence in range(len(queries)):
        unused[rows_of(tensors, sequence, page)] = False
    for tensor, size in zip(caches(op), sizes, strict=True):
        tensors[tensor.name] = cache = cache_of(tensor, (pages, page, kv_heads, size), rng)
        for array in cache.values() if tensor.format else [cache]:
            array.view(np.uint8)[unused] = 0xFF
    size = 8 if caches(op)[0].format else 1  # random blocks hold small values
    tensors["q"] = (size * rng.standard_normal((sum(queries), kv_heads * group, sizes[0]))).astype(q_type)
    return tensors


def in_torch(q, k, v, *, causal=True, window=0, scale=None, softcap=0, mask=None, sinks=None, offset=None):
    """For one sequence: q [T, H, D], k and v [S, Hkv, D], and a mask that broadcasts to [H, T, S]."""
    import torch

    q, k, v = (torch.from_numpy(a.astype(np.float64)).transpose(0, 1) for a in (q, k, v))
    (heads, queries, size), keys = q.shape, k.shape[1]
    offset, scale = keys - queries if offset is None else int(offset), size**-0.5 if scale is None else scale
    seen = torch.ones(queries, keys, dtype=torch.bool)
    seen = seen.tril(offset) if causal else seen
    bias = torch.zeros(heads, queries, keys, dtype=torch.float64)
    bias.masked_fill_(~(seen.triu(offset - window + 1) if window else seen), -torch.inf)
    if mask is not None:
        bias += torch.from_numpy(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64))
    if softcap:  # PyTorch has no cap, so what it changes goes into the mask
        scores = q @ k.repeat_interleave(heads // len(k), 0).transpose(1, 2) * scale
        bias += softcap * torch.tanh(scores / softcap) - scores
    if sinks is not None:  # one more key and value, of zeros
        k, v = (torch.nn.functional.pad(a, (0, 0, 0, 1)) for a in (k, v))
        bias = torch.cat([bias, torch.from_numpy(sinks.astype(np.float64))[:, None, None].expand(-1, queries, 1)], 2)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    return y.transpose(0, 1).numpy()
