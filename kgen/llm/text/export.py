"""A tokenizer as the other kind of file holds it."""

import json
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.llm.extra import library
from kgen.llm.text.gguf_vocabulary import CHAT_TEMPLATE, PREFIX, SPACE, SPECIAL_TOKENS, TokenType, gguf_tokenizer
from kgen.llm.text.loading import TOKENIZER
from kgen.llm.text.pre_tokenizers import SPLITTINGS, pre_tokenizer
from kgen.llm.text.tokenizer import Tokenizer

# Each way of splitting words cuts this text differently.
_PROBE = (
    "It's 1234567 or 3.14, I'VE said: camelCase HTTPServer\n\n  x = [a+b]/\n\ty\r\n(done).\n `q` $5 <= 60% "
    "na\u00efve \u0915\u093f\u0924\u093e\u092c \u4e2d\u6587\u3002\u041f\u0440\u0438\u0432\u0435\u0442 \U0001f999!  7"
)


def gguf_keys(tokenizer: Tokenizer, vocabulary: int) -> dict[str, Any]:
    """The metadata of a vocabulary of so many tokens. It is read back, and must split a text as the tokenizer does."""
    backend = tokenizer.backend
    model, ids, added = json.loads(backend.to_str())["model"], backend.get_vocab(), backend.get_added_tokens_decoder()
    if model["type"] != "BPE":
        raise ModelError(f"its tokenizer is {model['type']}, and kgen writes only BPE and SentencePiece to GGUF")
    tokens, types = [f"[PAD{at}]" for at in range(vocabulary)], np.full(vocabulary, TokenType.UNUSED, np.int32)
    for text, at in ids.items():
        if at < vocabulary:  # the model has no row for the others
            tokens[at], types[at] = text, TokenType.NORMAL
            if at in added:
                types[at] = TokenType.CONTROL if added[at].special else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    own: dict[str, Any] = {"tokens": tokens, "token_type": types, "add_bos_token": bool(tokenizer.first_tokens)}
    if model.get("byte_fallback"):
        own |= {"model": "llama", "pre": "default", "scores": _scores(tokens, merges)}
        own["add_space_prefix"] = backend.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
        types[[ids[text] for byte in range(256) if (text := f"<0x{byte:02X}>") in ids]] = TokenType.BYTE
    else:
        own |= {"model": "gpt2", "pre": _splitting(backend, model), "merges": [" ".join(merge) for merge in merges]}

    special = {name: ids.get(tokenizer.special_tokens.get(variable)) for variable, name in SPECIAL_TOKENS.items()}
    special |= zip(("bos",), tokenizer.first_tokens, strict=False)
    free = ("eos", "eot", "eom")[special["eos"] is not None :]
    special |= zip(free, sorted(tokenizer.stop_tokens - {special["eos"]}), strict=False)
    own |= {f"{name}_token_id": at for name, at in special.items() if at is not None and at < vocabulary}
    keys = {PREFIX + key: value for key, value in own.items()}
    keys |= {CHAT_TEMPLATE: tokenizer.chat_template} if tokenizer.chat_template else {}
    if any(token.rstrip and token.content == "<|end|>" for token in added.values()):
        keys["general.name"] = "Phi3"  # by which readers know that its control tokens swallow spaces
    if gguf_tokenizer(keys).encode(_PROBE) != tokenizer.encode(_PROBE):
        raise ModelError("its tokenizer has steps that GGUF's vocabularies lack, so the file would give other tokens")
    return keys


def _scores(tokens: list[str], merges: list[list[str]]) -> np.ndarray:
    """SentencePiece's order of joining is that of the merges."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)


def _splitting(backend: Any, model: dict[str, Any]) -> str:
    def words(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    alike = [name for name, own in SPLITTINGS.items() if words(pre_tokenizer(own)) == words(backend.pre_tokenizer)]
    if not alike:
        raise ModelError(f"its tokenizer splits words in a way that has no name in {PREFIX}pre that kgen knows")
    return min(alike, key=lambda name: SPLITTINGS[name].whole_words != bool(model.get("ignore_merges")))


def folder_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """By their names."""
    tokenizers = library("tokenizers")
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if tokenizer.first_tokens:
        start = [(backend.id_to_token(token), token) for token in tokenizer.first_tokens]
        single = [*(text for text, _ in start), "$A"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single, special_tokens=start)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tokenizer.chat_template}
    return {
        TOKENIZER: backend.to_str().encode(),
        "tokenizer_config.json": json.dumps({**settings, **tokenizer.special_tokens}, indent=2).encode(),
        "generation_config.json": json.dumps({"eos_token_id": sorted(tokenizer.stop_tokens) or None}).encode(),
    }
