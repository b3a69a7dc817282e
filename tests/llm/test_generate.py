"""`lm.generate` and `kgen generate`, on generated kernels."""

import io
import re

import pytest
import tiny_llms
from commands import kgen as run
from tiny_tokenizers import byte_level, write_tokenizer

import kgen.llm
from kgen.llm.checkpoints import open_model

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


def test_a_prompt_is_the_same_whichever_editor_saved_it(folder, monkeypatch):
    def piped(data, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        options = "--no-chat", "--max-tokens", 3, "--no-a8", "--kv-cache", "f32"
        return run("generate", folder, "-", *options, status=status)

    text = "Why\n\u00e9?"
    for encoding in ("utf-8-sig", "utf-16"):
        ran = piped(text.replace("\n", "\r\n").encode(encoding))
        assert f"Prompt: {len(byte_level().encode(text).ids)} tokens" in ran.err and ran.out == greedy(text, 3) + "\n"
    assert "standard input is not UTF-8" in piped(text.encode("latin-1"), 1).err


def test_paths_and_arguments_that_are_mistaken(tmp_path):
    assert open_model(tiny_llms.write_checkpoint(tmp_path / "model.safetensors")).kind == "huggingface"
    (tmp_path / "CONFIG.JSON").touch()
    with pytest.raises(kgen.KgenError, match="Name its folder"):
        open_model(tmp_path / "CONFIG.JSON")
    with pytest.raises(kgen.KgenError, match="no such file"):
        open_model("models/MODEL.GGUF")
    with pytest.raises(kgen.KgenError, match="progress is a function"):
        kgen.llm.load(tmp_path, progress=True)
