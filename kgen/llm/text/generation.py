"""The loop that feeds a model its own tokens, as a stream of text."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from kgen.errors import ModelError
from kgen.llm.text.sampling import Sampler
from kgen.llm.text.tokenizer import Tokenizer
from kgen.spec.document import brief

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray
Stop = str | int | Iterable[str | int]
MAX_TOKENS = 512


class Generation(Iterator[str]):
    """The pieces of a reply. Its attributes tell what has happened so far."""

    def __init__(
        self,
        model: Any,
        prompt: Prompt,
        sampler: Sampler,
        max_tokens: int | None = MAX_TOKENS,
        stop: Stop = (),
        chat: bool | None = None,
    ) -> None:
        """`model` has a `tokenizer`, a `context` and `sequence()`."""
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 0):
            raise ModelError(f"max_tokens is {brief(max_tokens)}; expected a whole number from 0, or None")
        stops = [*stop] if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(end, Integral) or (isinstance(end, str) and end) for end in stops):
            raise ModelError(f"stop is {brief(stop)}; expected tokens, or texts that are not empty")
        tokenizer: Tokenizer = model.tokenizer
        self.prompt_tokens, is_chat = _prompt_tokens(tokenizer, prompt, chat)
        if not 0 < len(self.prompt_tokens) <= model.context:
            raise ModelError(
                f"the prompt has {len(self.prompt_tokens)} tokens; expected 1 to {model.context}, the context"
            )
        self.tokens: list[int] = []  # of the reply, with the stop token if one came
        self.ended_by: Literal["stop", "max_tokens", "context"] | None = None
        self.prompt_seconds = self.decode_seconds = 0.0  # for the first token, and for all the others

        texts = [end for end in stops if isinstance(end, str)]
        # A control token has no text in the reply, so a stop that names one stands for the token.
        named = {at for at, token in tokenizer.backend.get_added_tokens_decoder().items() if token.content in texts}
        ends = {*tokenizer.stop_tokens, *named, *stops}
        pieces = tokenizer.stream(self._sample(model, sampler, max_tokens, ends), continues=not is_chat)
        self._pieces = self._until(pieces, texts)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Ends the reply, and gives back its KV cache at once."""
        self._pieces.close()

    def _sample(self, model: Any, sampler: Sampler, max_tokens: int | None, ends: set[Any]) -> Iterator[int]:
        sequence, fed = model.sequence(), self.prompt_tokens
        while len(self.tokens) != max_tokens:
            if len(sequence) + len(fed) > model.context:
                self.ended_by = "context"
                return
            start = time.perf_counter()
            fed = [sampler(sequence.feed(fed))]
            if self.tokens:
                self.decode_seconds += time.perf_counter() - start
            else:
                self.prompt_seconds = time.perf_counter() - start
            self.tokens += fed
            if fed[0] in ends:
                self.ended_by = "stop"
                return
            yield fed[0]
        self.ended_by = "max_tokens"

    def _until(self, pieces: Iterator[str], stops: list[str]) -> Generator[str, None, None]:
        """Holds back what may be the start of a stop."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, self.ended_by = held[: min(found)], "stop"
                break
            ready = next(at for at in range(len(held) + 1) if at == len(held) or _starts_any(held[at:], stops))
            if ready:
                yield held[:ready]
            held = held[ready:]
        if held:
            yield held


def _starts_any(text: str, stops: list[str]) -> bool:
    return any(stop.startswith(text) for stop in stops)


def _prompt_tokens(tokenizer: Tokenizer, prompt: Prompt, chat: bool | None) -> tuple[list[int], bool]:
    """The tokens, and whether they are a conversation."""
    if isinstance(prompt, str):
        if tokenizer.chat_template is not None if chat is None else chat:
            return tokenizer.encode_chat([{"role": "user", "content": prompt}]), True
        return tokenizer.encode(prompt), False
    items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(items, list | tuple | range) and all(isinstance(item, Integral) for item in items):
        return [int(item) for item in items], False
    if isinstance(items, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in items):
        return tokenizer.encode_chat([dict(item) for item in items]), True
    raise ModelError(f"the prompt is {brief(prompt)}; expected a text, tokens, or messages with a role and a content")
