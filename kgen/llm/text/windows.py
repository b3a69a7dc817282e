"""Cuts a text into the windows of tokens that a model is calibrated or scored on."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kgen.errors import KgenError
from kgen.llm.stored_model import StoredModel
from kgen.llm.text.loading import load_tokenizer
from kgen.runtime.gguf_header import MAGIC
from kgen.spec.document import brief

Text = str | os.PathLike[str] | Sequence[int] | np.ndarray  # the path of a file, or tokens

WINDOW = 512

_CHARACTERS_A_TOKEN = 6  # more than in most texts. More are read if they turn out too few
_LONGEST_SHOWN = 200  # of a path, which may be a whole text that was given in its place


def text_windows(model: StoredModel, text: Text, most: int, fewest: int, window: int = WINDOW) -> np.ndarray:
    """int32 [windows, length] of the first `most` tokens. Each window of a file starts as the model's texts do."""
    for name, count, least in (("tokens", most, fewest), ("window", window, 4)):
        if not isinstance(count, int | np.integer) or count < least:
            raise KgenError(f"{name} is {brief(count)}; expected a whole number from {least} up")
    if isinstance(text, str | os.PathLike):
        tokenizer, found = load_tokenizer(model.files), list[int]()
        for start in _starts(text, most * _CHARACTERS_A_TOKEN):
            if len(found := tokenizer.encode(start, bos=False)) > most:
                break
        first, where = tokenizer.first_tokens, os.fspath(text)
        found = found[len(first) :] if tuple(found[: len(first)]) == first else found
    else:
        found, first, where = text, (), "the text"  # type: ignore[assignment]
    tokens = _checked(found, where, model.vocabulary)[:most]
    if len(tokens) < fewest:
        raise KgenError(f"{where} is too short: it has {len(tokens)} tokens, and at least {fewest} are needed")
    count = -(-len(tokens) // max(min(window, model.trained_context) - len(first), 1))
    rows = tokens[: len(tokens) // count * count].reshape(count, -1)
    return np.hstack([np.tile(np.array(first, np.int32), (count, 1)), rows])


def _checked(given: Any, where: str, vocabulary: int) -> np.ndarray:
    try:
        tokens = np.asarray(given)
    except (ValueError, TypeError):
        tokens = np.array(None)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise KgenError(f"a text is the path of a file or a list of tokens, not {brief(given)}")
    if (strays := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise KgenError(f"{where} has the token {strays[0]}, which is outside the vocabulary of {vocabulary}")
    return tokens.astype(np.int32)


def _starts(path: str | os.PathLike[str], characters: int) -> Iterator[str]:
    """Longer and longer starts of a file in UTF-8, UTF-16 or UTF-32, with any system's line ends."""
    shown, first, text = os.fspath(path), b"", ""
    try:
        with open(os.path.expanduser(path), "rb") as raw:
            first = raw.peek(4)[:4]
            file = io.TextIOWrapper(raw, json.detect_encoding(first))
            while more := file.read(characters + len(text)):
                if "\0" in more:
                    raise UnicodeError
                yield (text := text + more)
    except OSError as error:
        raise KgenError(f"cannot read the text file {shown[:_LONGEST_SHOWN]!r}: {error.strerror}") from None
    except UnicodeError:
        hint = "For an importance matrix, use imatrix" if first == MAGIC or b"\0" in first else "Save it as UTF-8"
        raise KgenError(f"{shown} is not text in UTF-8 or UTF-16. {hint}") from None
