"""A tokenizer from the vocabulary in a GGUF file, which gives the tokens that llama.cpp gives."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.llm.extra import library
from kgen.llm.text.pre_tokenizers import SPLITTINGS, pre_tokenizer
from kgen.llm.text.tokenizer import Tokenizer
from kgen.spec.document import brief

PREFIX = "tokenizer.ggml."
CHAT_TEMPLATE = "tokenizer.chat_template"
SPACE = "\u2581"  # as SentencePiece writes it
# A template's name for each special token, and GGUF's.
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# GGUF has room for few stop tokens, so those of well-known templates go by their texts.
_ENDS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
}
_LONGEST_PIECE = 256  # of SentencePiece's, whose every cut is tried


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return f"{PREFIX}tokens" in metadata and str(metadata.get(f"{PREFIX}model", "none")) not in ("none", "no_vocab")


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    own = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if not has_vocabulary(metadata):
        raise ModelError("it has no vocabulary, so it takes only tokens")
    if (model := str(own["model"])) not in ("gpt2", "llama"):
        raise ModelError(f"{PREFIX}model is {brief(model)}. kgen reads gpt2 (BPE) and llama (SentencePiece)")
    tokens = list(own["tokens"])
    types = _each_token(own, "token_type", len(tokens), TokenType.NORMAL)
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    if model == "gpt2":
        backend, adds_bos = _byte_level(own, vocabulary)
    else:
        own = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | own
        backend, adds_bos = _sentencepiece(own, tokens, types, vocabulary), True
    ends = {vocabulary[text] for text in _ENDS if text in vocabulary}
    _add_whole_tokens(backend, tokens, types, ends, str(metadata.get("general.name", "")))

    ids = {key.removesuffix("_token_id"): value for key, value in own.items() if key.endswith("_token_id")}
    ids = {name: value for name, value in ids.items() if value in range(len(tokens))}
    first = (ids["bos"],) if own.get("add_bos_token", adds_bos) and "bos" in ids else ()
    stops = ends | {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    special = {variable: tokens[ids[name]] for variable, name in SPECIAL_TOKENS.items() if name in ids}
    return Tokenizer(backend, first, frozenset(stops), special, metadata.get(CHAT_TEMPLATE) or None)


def _each_token(own: Mapping[str, Any], key: str, count: int, default: float) -> list[Any]:
    if (values := np.asarray(own.get(key, [default] * count))).shape != (count,):
        raise ModelError(f"{PREFIX}{key} has {values.size} entries for {count} tokens")
    return list(values.tolist())


def _byte_level(own: Mapping[str, Any], vocabulary: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds BOS unless the file says."""
    tokenizers = library("tokenizers")
    if (splitting := SPLITTINGS.get(str(own.get("pre", "default")))) is None:
        raise ModelError(f"{PREFIX}pre is {brief(own['pre'])}, a way to split words that kgen does not know")
    pairs = (merge.partition(" ") for merge in own.get("merges", ()))
    merges = [(a, b) for a, _, b in pairs if a + b in vocabulary and a in vocabulary and b in vocabulary]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer(splitting), tokenizers.decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(own: Mapping[str, Any], tokens: list[str], types: Sequence[int], vocabulary: dict[str, int]) -> Any:
    """SentencePiece joins the neighbours whose union has the best score. As BPE, each cut of a token is a merge."""
    tokenizers, scores = library("tokenizers"), _each_token(own, "scores", len(tokens), 0)
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    # Among equal scores it takes the leftmost, which makes a run of spaces grow from its start.
    order = sorted(range(len(tokens)), key=lambda at: (-scores[at], -len(tokens[at])))
    merges = [
        (token[:cut], token[cut:])
        for token in (tokens[at] for at in order if types[at] == TokenType.NORMAL and len(tokens[at]) <= _LONGEST_PIECE)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = tokens[own["unknown_token_id"]] if own["unknown_token_id"] in range(len(tokens)) else None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefix = bool(own.get("add_space_prefix", True))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend(SPACE)] * prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefix)
    return backend


def _add_whole_tokens(backend: Any, tokens: list[str], types: Sequence[int], ends: set[int], model_name: str) -> None:
    """Those that are found in a text before it is split."""
    added = library("tokenizers").AddedToken
    # Phi-3's swallow the spaces after them. GGUF has no key for that, so llama.cpp goes by the name.
    is_phi_3 = any(word in model_name.lower() for word in ("phi-3", "phi3"))
    whole = []
    for at, (text, kind) in enumerate(zip(tokens, types, strict=True)):
        is_control = kind in (TokenType.UNKNOWN, TokenType.CONTROL) or at in ends
        if text and (is_control or kind == TokenType.USER_DEFINED):
            strips = is_phi_3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            whole.append(added(text, special=is_control, normalized=False, rstrip=strips))
    backend.add_tokens(whole)
