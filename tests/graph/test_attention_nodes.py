"""Attention in a graph: one step, which reads its operands where they lie."""

import shutil

import numpy as np
import pytest
from attention_cases import page_table
from graph_kit import GraphSource, assert_close, feed_for, graph_of, lowered
from header_programs import AS_C, AS_CPP, SANITIZED, HeaderProgram

from kgen.errors import ModelError
from kgen.formats.definition import random_blocks
from kgen.graph import ops
from kgen.graph.evaluate import evaluate
from kgen.ir.dims import symbol
from kgen.spec.format import read_format

B, T, S = map(symbol, "BTS")


def test_heads_first_tensors_with_a_mask_take_one_step():
    q, k = ops.placeholder(np.float32, (B, 4, T, 24)), ops.placeholder(np.float16, (B, 2, S, 24))
    v, mask = ops.placeholder(np.float16, (B, 2, S, 16)), ops.placeholder(np.float32, (B, 1, 1, S))
    sinks = ops.constant(np.arange(4), np.float32)
    by_position = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    y = ops.attention(*by_position, mask=mask, sinks=sinks, causal=False, softcap=3.0)
    graph = graph_of(ops.transpose(y, (0, 2, 1, 3)), q=q, k=k, v=v, mask=mask)
    assert [step.op.kind for step in lowered(graph, feed_for(graph, size=5))] == ["attention"]


def test_pages_follow_the_values_of_their_table():
    rng = np.random.default_rng(0)
    tables, pages = page_table((1, 0, 9), (70, 3, 9), 8, rng)
    sizes = {"qo_indptr": B + 1, "paged_kv_indptr": B + 1, "paged_kv_indices": S, "paged_kv_last_page_len": B}
    table = {name: ops.placeholder(np.int32, (size,)) for name, size in sizes.items()}
    q, cache = ops.placeholder(np.float32, (T, 6, 16)), ops.placeholder(np.float16, (symbol("P"), 2, 8, 2, 16))
    k, v = (ops.reshape(ops.narrow(cache, 1, half, 1), (symbol("P"), 8, 2, 16)) for half in (0, 1))
    graph = graph_of(ops.paged_attention(q, k, v, *table.values(), window=30), q=q, cache=cache, **table)
    feed = {"q": rng.standard_normal((10, 6, 16), np.float32), **tables}
    feed["cache"] = rng.standard_normal((pages, 2, 8, 2, 16)).astype(np.float16)
    assert len(lowered(graph, feed)) == 1


def test_caches_in_formats_are_not_decoded_first():
    rng, formats = np.random.default_rng(1), [read_format("q8_0"), read_format("int8_row")]
    feed, caches = {"q": rng.standard_normal((9, 4, 32), np.float32)}, []
    inputs = {"q": ops.placeholder(np.float32, (T, 4, 32))}
    for fmt in formats:
        blocks = {f"{fmt.name} {key}": a.reshape(40, 2, -1) for key, a in random_blocks(fmt, 80, 32, rng).items()}
        parts = {name: ops.placeholder(np.uint8, (S, *array.shape[1:])) for name, array in blocks.items()}
        feed, inputs = feed | blocks, inputs | parts
        caches.append(ops.decoded(fmt, list(parts.values()), 32))
    [step] = lowered(graph_of(ops.attention(inputs["q"], *caches, a8=True), **inputs), feed)
    assert step.layer.precision == "int8"


def test_operands_that_do_not_fit_are_refused():
    q, k = ops.placeholder(np.float32, (5, 6, 16)), ops.placeholder(np.float32, (7, 4, 16))
    with pytest.raises(ModelError, match="6 heads"):
        ops.attention(q, k, k)
    with pytest.raises(ModelError, match="broadcast"):
        ops.attention(q, q, q, mask=ops.placeholder(np.bool_, (5, 7)))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [("cc", *AS_C, *SANITIZED), ("c++", *AS_CPP, "-O2", "-march=native")])
def test_a_header_has_attention(tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    rng = np.random.default_rng(0)
    feed, pages = page_table((1, 20), (150, 33), 16, rng)
    feed["q"], feed["k"] = (
        rng.standard_normal((21, 4, 20), np.float32),
        rng.standard_normal((pages, 16, 2, 20), np.float32),
    )
    inputs = {name: ops.placeholder(array.dtype, array.shape) for name, array in feed.items()}
    *table, q, k = inputs.values()
    graph = graph_of(ops.paged_attention(q, k, k, *table, softcap=3.0), **inputs)
    program = HeaderProgram(GraphSource(graph), feed, tmp_path)
    program.build(compiler)
    assert_close(program.run(feed), evaluate(graph, feed))
    with pytest.raises(RuntimeError, match="returned 3"):
        program.run(feed | {"paged_kv_last_page_len": np.int32([1, 17])})
