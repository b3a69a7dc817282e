"""`kgen.llm.load`, the model that it returns, and its sequences."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections import abc, deque
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from kgen.errors import KgenError, TensorError, out_of_memory
from kgen.graph.elementwise import F32
from kgen.llm.builder import PAGE, PassOptions
from kgen.llm.options import KvCache, cache_encodings, checked_context
from kgen.llm.passes import PassRunner, Progress, Span
from kgen.llm.stored_model import StoredModel, open_stored
from kgen.llm.text.generation import MAX_TOKENS, Generation, Prompt, Stop
from kgen.llm.text.loading import load_tokenizer
from kgen.llm.text.sampling import Sampler
from kgen.llm.text.tokenizer import Tokenizer
from kgen.runtime.backend import open_backend
from kgen.runtime.memory import host_empty
from kgen.spec.document import brief

CHUNK = 512  # the most tokens of one pass, which bounds the memory of activations


def load(
    path: str | os.PathLike[str] | StoredModel,
    target: str | None = None,
    a8: bool = True,
    kv_cache: KvCache = "f16",
    context: int | None = None,
    progress: Progress | None = None,
) -> LanguageModel:
    """Loads a .gguf file, a checkpoint's folder, or a model of the Hugging Face hub.

    `a8` lets activations be quantized to 8 bits beside quantized weights. `kv_cache` is a float type or a format, or a
    pair of those for K and V. `context` is the most tokens that a sequence holds, by default as many as the model was
    trained for. `progress` is called with the bytes of weights that are loaded, and those of all.
    """
    if progress is not None and not callable(progress):
        raise KgenError(f"progress is a function of two numbers of bytes, or None; not {brief(progress)}")
    backend, encodings = open_backend(target), cache_encodings(kv_cache)
    stored = path if isinstance(path, StoredModel) else open_stored(path)
    options = PassOptions(bool(a8), encodings, checked_context(context, stored), range(len(stored.layers)))
    try:
        return LanguageModel(stored, options, PassRunner(stored, options, backend, progress))
    except MemoryError as error:
        raise out_of_memory(str(stored.files.path), error) from None


class LanguageModel:
    """What `load` returns. Several threads may use it, and their feeds take turns."""

    def __init__(self, stored: StoredModel, options: PassOptions, runner: PassRunner) -> None:
        self.files, self.architecture = stored.files, stored.config.architecture.name
        self.target = runner.graph.backend.target
        self.vocabulary, self.context = stored.vocabulary, options.context
        self.runner = runner
        self._lock = threading.RLock()
        self._is_busy = False
        self._dropped: deque[list[int]] = deque()  # the pages of sequences that are gone

    def __repr__(self) -> str:
        return f"<{self.architecture} model {self.files.path.name} on {self.target}, with a context of {self.context}>"

    def __reduce__(self) -> NoReturn:
        raise KgenError("a language model cannot be pickled or copied. Load it again from its file")

    @property
    def cache_bytes(self) -> int:
        """Of the pages that its sequences hold."""
        with self._turn():
            return self.runner.pool.used * self.runner.pool.page_bytes

    def sequence(self) -> Sequence:
        """An empty one. It takes memory as it is fed."""
        return Sequence(self)

    def feed(self, sequences: abc.Iterable[Sequence], tokens: abc.Iterable[Any], all_logits: bool = False) -> Any:
        """Appends each list of tokens to its sequence, in one pass over the weights.

        Returns float32 [sequences, vocabulary], the logits after each one's last token. With `all_logits` it returns a
        list, with [tokens, vocabulary] for each. If it raises, every sequence is as it was.
        """
        if not isinstance(sequences, abc.Iterable) or not isinstance(tokens, abc.Iterable):
            raise TensorError("feed takes a list of sequences, and a list with the tokens of each")
        sequences, lists = list(sequences), [self._checked(each) for each in tokens]
        if len(sequences) != len(lists):
            raise TensorError(f"there are {len(sequences)} sequences, but {len(lists)} lists of tokens")
        if not all(isinstance(sequence, Sequence) and sequence.model is self for sequence in sequences):
            raise TensorError("a model feeds only the sequences that its own `sequence()` has made")
        if len(set(sequences)) < len(sequences):
            raise TensorError("a sequence is in the list twice. Give it all its tokens in one list")
        with self._turn():
            try:
                logits = self._feed(sequences, lists, all_logits)
            except MemoryError as error:
                raise out_of_memory("this feed", error) from None
            finally:
                for sequence in sequences:
                    self._trim(sequence)
        return np.split(logits, np.cumsum([len(each) for each in lists]))[:-1] if all_logits else logits

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.files)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = MAX_TOKENS,
        *,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: Stop = (),
        chat: bool | None = None,
    ) -> Generation:
        """The reply to a text, to tokens or to a list of messages, as pieces of text.

        A text is a user's message if the model has a chat template, and is continued if not; `chat` decides that
        instead. The reply ends at one of the model's stop tokens, or at a token or text of `stop`.
        """
        return Generation(self, prompt, Sampler(temperature, top_p, seed), max_tokens, stop, chat)

    def _checked(self, tokens: Any) -> list[int]:
        if isinstance(tokens, str | bytes):
            raise TensorError("feed takes the numbers of tokens, not text. For text, use `generate`")
        try:
            numbers = list(map(operator.index, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
        except TypeError:
            numbers = []
        if not numbers:
            raise TensorError(f"tokens are a list of one or more integers, not {brief(tokens)}")
        for token in (min(numbers), max(numbers)):
            if not 0 <= token < self.vocabulary:
                raise TensorError(f"the token {brief(token)} is outside the vocabulary of {self.vocabulary}")
        return numbers

    def _feed(self, sequences: list[Sequence], lists: list[list[int]], all_logits: bool) -> np.ndarray:
        pairs = list(zip(sequences, lists, strict=True))
        for sequence, tokens in pairs:
            if len(sequence) + len(tokens) > self.context:
                raise TensorError(
                    f"the context of {self.context} tokens is full: the sequence holds {len(sequence)}, "
                    f"and was given {len(tokens)} more. Truncate it, or load the model with a longer `context`"
                )
        logits = host_empty((sum(map(len, lists)) if all_logits else len(lists), self.vocabulary), F32)
        for sequence, tokens in pairs:
            if missing := -(-(len(sequence) + len(tokens)) // PAGE) - len(sequence._pages):
                sequence._pages += self.runner.pool.take(missing)
        done = 0
        for rows, spans in _chunks(pairs, all_logits):
            wanted = sum(span.wanted for span in spans)
            self.runner.run(rows, spans, {"logits": logits[done : done + wanted]})
            done += wanted
        for sequence, tokens in pairs:
            sequence._tokens += tokens
        return logits

    def _trim(self, sequence: Sequence) -> None:
        needed = -(-len(sequence) // PAGE)
        if extra := sequence._pages[needed:]:
            del sequence._pages[needed:]
            self.runner.pool.give_back(extra)

    @contextmanager
    def _turn(self) -> abc.Iterator[None]:
        with self._lock:
            if self._is_busy:
                raise KgenError("the model was called from within one of its own calls, as by a signal handler")
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False
        self._drop([])

    def _drop(self, pages: list[int]) -> None:
        """The garbage collector calls this at any moment, so it never waits: whoever has the turn does it later."""
        if pages:
            self._dropped.append(pages)
        if self._dropped and self._lock.acquire(blocking=False):
            try:
                while self._dropped and not self._is_busy:
                    self._is_busy = True
                    try:
                        self.runner.pool.give_back(self._dropped.popleft())
                    finally:
                        self._is_busy = False
            finally:
                self._lock.release()


def _chunks(pairs: list[tuple[Sequence, list[int]]], all_logits: bool) -> abc.Iterator[tuple[np.ndarray, list[Span]]]:
    """The fewest passes, of about one length, since a short one would read all the weights for little."""
    total = sum(len(tokens) for _, tokens in pairs)
    room = length = total and -(-total // -(-total // CHUNK))
    rows, spans = list[int](), list[Span]()
    for sequence, tokens in pairs:
        done = 0
        while count := min(room, len(tokens) - done):
            rows += tokens[done : done + count]
            wanted = count if all_logits else int(done + count == len(tokens))
            spans.append(Span(sequence._pages, len(sequence) + done, count, wanted))
            done, room, total = done + count, room - count, total - count
            if not room or not total:
                yield np.array(rows, np.int32), spans
                rows, spans, room = [], [], length


class Sequence:
    """Some tokens, and their KV cache. Its memory is given back when it is truncated or dropped."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._tokens: list[int] = []
        self._pages: list[int] = []
        weakref.finalize(self, model._drop, self._pages).atexit = False  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<sequence of {len(self)} tokens>"

    def __reduce__(self) -> NoReturn:
        raise KgenError("a sequence cannot be pickled or copied. Feed its `tokens` to a new one")

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    def feed(self, tokens: Any, all_logits: bool = False) -> np.ndarray:
        """Appends the tokens. Returns float32 [vocabulary] after the last, or [tokens, vocabulary] after each."""
        return self.model.feed([self], [tokens], all_logits)[0]

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        with self.model._turn():
            if not isinstance(length, int | np.integer) or not 0 <= length <= len(self):
                raise TensorError(f"a sequence of {len(self)} tokens cannot be truncated to {brief(length)}")
            del self._tokens[operator.index(length) :]
            self.model._trim(self)
