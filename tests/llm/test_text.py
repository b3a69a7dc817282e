"""Tokenizers, chat templates, sampling and streaming. A scripted model stands in, so that no kernel is compiled."""

import array
import json
from types import SimpleNamespace

import numpy as np
import pytest
from model_folders import write_folder
from tiny_tokenizers import TEXTS, byte_level, sentencepiece, write_tokenizer

from kgen.errors import ModelError
from kgen.llm.checkpoints import open_model
from kgen.llm.text import chat
from kgen.llm.text.export import gguf_keys
from kgen.llm.text.generation import Generation
from kgen.llm.text.gguf_vocabulary import gguf_tokenizer
from kgen.llm.text.loading import load_tokenizer
from kgen.llm.text.pre_tokenizers import SPLITTINGS, pre_tokenizer
from kgen.llm.text.sampling import Sampler

USER = [{"role": "user", "content": "Why?"}]


def loaded(folder, backend, **settings):
    return load_tokenizer(open_model(write_tokenizer(write_folder(folder, {}), backend, **settings)))


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request, tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("tokenizer"), request.param())


def test_a_vocabulary_in_gguf_gives_the_tokens_of_its_source(tokenizer):
    again = gguf_tokenizer(gguf_keys(tokenizer, tokenizer.backend.get_vocab_size() + 5))
    for text in [*TEXTS, "<s>user\nsteel</s> floats"]:
        assert again.encode(text) == tokenizer.encode(text)
    assert [again.decode(again.encode(text)) for text in TEXTS] == TEXTS
    assert again.encode_chat(USER) == tokenizer.encode_chat(USER)
    assert again.stop_tokens == tokenizer.stop_tokens == {2}


def test_sentencepiece_joins_by_score():
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "c", "ab", "bc", "\u2581a", "<0xC3>", "<0xA9>", "<x>"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 7, 6, 6, 4]}
    for scores, expected in [((-1, -2, -3), [1, 3, 7, 6]), ((-2, -1, -3), [1, 9, 8])]:
        keys["scores"] = [*[0] * 7, *scores, 0, 0, 0]
        tokenizer = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
        assert tokenizer.encode("abc") == expected
    assert tokenizer.encode("é<x>a</s>", bos=False) == [3, 10, 11, 12, 9, 2]
    assert tokenizer.decode([1, 9, 10, 11, 12, 2]) == "aé<x>"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M|_camelCase|_12345|.|~~|_x"),
        ("smollm", "I|'|M|_camelCase|_|1|2|3|4|5|.|~~|_x"),
        ("llama-bpe", "I|'M|_camelCase|_|123|45|.~~|_x"),
        ("qwen2", "I|'M|_camelCase|_|1|2|3|4|5|.~~|_x"),
        ("tekken", "I|'M|_camel|Case|_|1|2|3|4|5|.~~|_x"),
        ("gpt-4o", "I'M|_camel|Case|_|123|45|.~~|_x"),
    ],
)
def test_ways_to_split_words(name, words):
    pieces = pre_tokenizer(SPLITTINGS[name]).pre_tokenize_str("I'M camelCase 12345.\n\n x")
    assert "|".join(piece for piece, _ in pieces).replace("\u0120", "_").replace("\u010a", "~") == words


@pytest.mark.parametrize(
    ("changed", "message"),
    [({"pre": "novel"}, "pre is 'novel'"), ({"model": "t5"}, "model is 't5'"), ({"model": "none"}, "no vocabulary")],
)
def test_an_unknown_vocabulary_is_refused(changed, message):
    with pytest.raises(ModelError, match=message):
        gguf_tokenizer({f"tokenizer.ggml.{k}": v for k, v in ({"model": "gpt2", "tokens": ["a"]} | changed).items()})


def test_a_generation_config_with_no_end_leaves_the_configs(tmp_path):
    write_tokenizer(write_folder(tmp_path, {}), sentencepiece())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": 7}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": None}))
    assert 7 in load_tokenizer(open_model(tmp_path)).stop_tokens


def test_a_folders_settings(tmp_path):
    backend = sentencepiece()
    backend.enable_truncation(4)
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}yes"}]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    tokenizer = loaded(tmp_path, backend, chat_template=templates, bos_token={"content": "<s>"})
    assert tokenizer.decode(tokens := tokenizer.encode(TEXTS[0])) == TEXTS[0] and tokens[0] == 1
    assert tokenizer.encode_chat(USER) == tokenizer.encode("yes") == tokenizer.encode("<s>yes")
    assert tokenizer.stop_tokens == {2, 7}
    (tmp_path / "chat_template.jinja").write_text("newer")
    assert (tokenizer := loaded(tmp_path, backend, add_bos_token=False)).chat_template == "newer"
    assert tokenizer.first_tokens == ()
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="its tokenizer is damaged"):
        load_tokenizer(open_model(tmp_path))


def test_only_tokens_are_decoded(tokenizer):
    for mistaken in (7, [-100], ["a"]):
        with pytest.raises(ModelError, match="expected a list of tokens"):
            tokenizer.decode(mistaken)


def test_a_stream_has_whole_characters_and_every_space(tokenizer):
    for text in TEXTS:
        tokens = tokenizer.encode(text)
        pieces = list(tokenizer.stream(tokens))
        assert "".join(pieces) == text and all(pieces)
    assert len(list(tokenizer.stream(tokenizer.encode("\U0001f999\u4e2d")))) == 2
    assert (
        "".join(tokenizer.stream(tokenizer.encode("steel floats")[:-1] + tokenizer.encode("\u4e2d")[-3:-1]))[-1]
        == "\ufffd"
    )


def test_a_template_has_what_transformers_gives_it():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n{% break %}{% endfor %}"
        "{{ tools is none }} {{ strftime_now('%%') }}"
    )
    assert chat.render_chat(template, {"messages": [{"a": "é<{{ 1 }}"}, {}]}) == '{"a": "é<{{ 1 }}"}True %'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{{ 'a' * 2000000 }}", "more than 1,0"),
        ("{{ ('a' | center(10 ** 11)) | length }}", "memory"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "was stopped"),
    ],
)
def test_a_template_is_kept_within_bounds(template, message, monkeypatch):
    monkeypatch.setattr(chat, "MOST_SECONDS", 1 if "range" in template else 5)
    with pytest.raises(ModelError, match=message):
        chat.render_chat(template, {"messages": []})


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (0, 1, [0, 0, 1, 0, 0]),
        (1, 1, [1, 3, 4, 2, 0]),
        (0.5, 1, [1, 9, 16, 4, 0]),
        (1, 0.6, [0, 3, 4, 0, 0]),
        (1, 1e-09, [0, 0, 1, 0, 0]),
        (1e-300, 0.9, [0, 0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(temperature, top_p, shares):
    logits, sample = np.float32([*np.log([1, 3, 4, 2]) + 90, -np.inf]), Sampler(temperature, top_p, seed=0)
    counts = np.bincount([sample(logits) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, np.divide(shares, sum(shares)), atol=0.03)
    assert (counts > 0).tolist() == [share > 0 for share in shares]


def test_a_seed_repeats_and_bad_settings_are_refused():
    first, again, other = ([*map(Sampler(1, 0.9, seed), np.zeros((20, 99)))] for seed in (1, 1, 2))
    assert first == again != other
    for settings in ({"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_p": "1"}, {"seed": -1}):
        with pytest.raises(ModelError, match=next(iter(settings))):
            Sampler(**settings)
    with pytest.raises(ModelError, match="nan"):
        Sampler()(np.float32([1, np.nan]))


class Scripted(list):
    """A sequence that predicts the tokens of `script` in turn."""

    def __init__(self, script):
        self.script = iter(script)

    def feed(self, tokens):
        self += tokens
        return np.arange(1000) == next(self.script)


def replied(tokenizer, prompt="Why?", context=99, **options):
    sequence = Scripted([*tokenizer.encode("steel floats, since \u4e2d", bos=False), 2])
    model = SimpleNamespace(tokenizer=tokenizer, context=context, sequence=lambda: sequence)
    reply = Generation(model, prompt, Sampler(), **options)
    text = "".join(reply)
    assert sequence == (reply.prompt_tokens + reply.tokens[:-1] if reply.tokens else [])
    return text, reply


def test_how_a_reply_ends(tokenizer):
    text, reply = replied(tokenizer)
    assert (text, reply.ended_by, reply.tokens[-1]) == ("steel floats, since \u4e2d", "stop", 2)
    assert reply.prompt_tokens == tokenizer.encode("<s>user\nWhy?</s><s>assistant\n")
    for stop, expected in [("oats, s", "steel fl"), (["never", ", sincere"], text), (reply.tokens[0], "")]:
        assert replied(tokenizer, stop=stop)[0] == expected
    start = tokenizer.decode(reply.tokens[:2])
    for options, end in [({"max_tokens": 2}, "max_tokens"), ({"context": len(reply.prompt_tokens) + 1}, "context")]:
        text, cut = replied(tokenizer, **options)
        assert (text, cut.ended_by) == (start, end)
    assert replied(tokenizer, max_tokens=0)[0] == ""


def test_kinds_of_prompt(tokenizer):
    assert replied(tokenizer, USER)[1].prompt_tokens == replied(tokenizer)[1].prompt_tokens
    tokens = tokenizer.encode("Why?")
    for prompt in ("Why?", tokens, np.array(tokens), array.array("i", tokens)):
        text, reply = replied(tokenizer, prompt, chat=False)
        assert reply.prompt_tokens == tokens and "Why?" + text == tokenizer.decode(tokens + reply.tokens)
    for options in ({"prompt": None}, {"prompt": []}, {"context": 2}, {"max_tokens": -1}, {"stop": ""}):
        with pytest.raises(ModelError, match="expected"):
            replied(tokenizer, **options)
