"""A model's tokenizer and chat template, whichever kind of file they came from."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kgen.errors import ModelError
from kgen.llm.text.chat import render_chat
from kgen.spec.document import brief

_UNFINISHED = "\ufffd"  # what the bytes of a part of a character decode to


@dataclass(frozen=True, eq=False)
class Tokenizer:
    backend: Any = field(repr=False)  # a tokenizers.Tokenizer
    first_tokens: tuple[int, ...]  # what a text starts with, such as BOS
    stop_tokens: frozenset[int]
    special_tokens: Mapping[str, str]  # as templates name them, such as bos_token
    chat_template: str | None = field(repr=False)

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """With `bos`, the text gets what the model expects at the start of a sequence, unless it has that already."""
        if not isinstance(text, str):
            raise ModelError(f"expected a text, not {brief(text)}")
        try:
            text.encode()
            tokens: list[int] = self.backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library raises no class of its own
            raise ModelError(f"cannot tokenize {brief(text)}: {error}") from None
        has_start = tuple(tokens[: len(self.first_tokens)]) == self.first_tokens
        return [*self.first_tokens, *tokens] if bos and not has_start else tokens

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The conversation, and the opening of the assistant's reply. `variables` go to the template."""
        if self.chat_template is None:
            raise ModelError("this model has no chat template, so it can only continue a text")
        given = {"add_generation_prompt": True, **self.special_tokens, **variables, "messages": list(messages)}
        return self.encode(render_chat(self.chat_template, given), bos=False)

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens are left out."""
        try:
            return str(self.backend.decode([*map(operator.index, tokens)], skip_special_tokens=True))
        except (TypeError, OverflowError):
            raise ModelError(f"expected a list of tokens, which are numbers from 0, not {brief(tokens)}") from None

    def stream(self, tokens: Iterable[int], continues: bool = False) -> Iterator[str]:
        """The text of tokens as they come, in whole characters. `continues` says that a text goes before it."""
        # SentencePiece drops the space that a text starts with, so later tokens are decoded behind a word.
        word = self.encode("a", bos=False)
        length, held, text = len(self.decode(word)), [], ""
        for token in tokens:
            held.append(token)
            text = self.decode(word + held)[length:] if continues else self.decode(held)
            if text and not text.endswith(_UNFINISHED):
                yield text
                continues, held, text = True, [], ""
        if text:
            yield text
