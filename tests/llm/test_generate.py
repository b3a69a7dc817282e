"""`lm.generate` and `kgen generate`, on generated kernels."""

import re

import pytest
import tiny_llms
from commands import kgen as run
from tiny_tokenizers import byte_level, write_tokenizer

import kgen.llm

WEIGHTS = tiny_llms.random_weights(tiny_llms.CONFIG | {"vocab_size": 290})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(
        tiny_llms.write_checkpoint(tmp_path_factory.mktemp("m"), WEIGHTS, vocab_size=290), byte_level()
    )


def greedy(text, count):
    start = len(tokens := byte_level().encode(text).ids)
    for _ in range(count):
        tokens.append(int(tiny_llms.forward(WEIGHTS, tokens)[-1].argmax()))
    return byte_level().decode(tokens[start:])


def test_greedy_and_sampled_replies(folder):
    lm = kgen.llm.load(folder, a8=False, kv_cache="f32")
    assert "".join(lm.generate("Why does steel", 6, chat=False)) == greedy("Why does steel", 6)
    first, again, other = ("".join(lm.generate("Why?", 9, temperature=2, top_p=0.9, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    reply = lm.generate("Why?")
    assert next(reply) and lm.cache_bytes
    reply.close()
    assert not lm.cache_bytes


def test_the_command(folder, tmp_path):
    ran = run("generate", folder, "Why?", "--system", "Be brief", "--max-tokens", 5, "--no-a8", "--kv-cache", "f32")
    assert ran.out == greedy("<s>system\nBe brief</s><s>user\nWhy?</s><s>assistant\n", 5) + "\n"
    assert re.search(r"Reply: 5 tokens, [0-9.]+ tokens a second\. Cut off by --max-tokens", ran.err)
    assert "has no tokenizer.json" in run("generate", tiny_llms.write_checkpoint(tmp_path), "Why?", status=1).err
    assert "top_p is 0" in run("generate", folder, "Why?", "--top-p", 0, status=1).err
