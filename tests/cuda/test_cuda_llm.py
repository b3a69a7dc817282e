"""A tiny language model on CUDA, against NumPy in float64."""

import numpy as np
import pytest
from tiny_llms import error, forward, random_tokens, random_weights, write_gguf

import kgen.llm
from kgen.runtime.cuda.replay import Recording


@pytest.mark.slow
def test_decode_steps_replay_one_graph_on_a_cache_that_stays_on_the_gpu(tmp_path, monkeypatch):
    weights, tokens = write_gguf(tmp_path / "tiny.gguf", random_weights()), random_tokens(67)
    lm, want = kgen.llm.load(tmp_path / "tiny.gguf", "cuda", a8=False, kv_cache="f32"), forward(weights, tokens)
    first, others = lm.sequence(), [lm.sequence() for _ in range(4)]
    assert error(first.feed(tokens[:61]), want[60]) < 1e-4
    assert error(lm.feed(others, [tokens[:n] for n in (1, 2, 3, 4)]), want[:4]) < 1e-4
    assert lm.runner.pool.capacity == 8  # it has grown, and kept the first sequence's page

    replayed, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda graph, stream: replayed.append(graph) or replay(graph, stream))
    assert error(np.stack([first.feed([token]) for token in tokens[61:]]), want[61:]) < 1e-4  # into a second page
    assert len(replayed) == 6 and len(set(replayed)) == 1
