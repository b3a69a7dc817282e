#!/usr/bin/env python3
"""Scores GGUF files with llama.cpp: the mean KL divergence of each from a base, on each of some texts.

    python tools/bench_quality.py BASE.gguf PEER.gguf MODEL.gguf... --text FILE... [--cache FOLDER]

Each figure is also given over that of the first file after the base. `--cache` keeps the base's log-probabilities,
which take 100 MB a window for a vocabulary of 49,000.
"""

import argparse
import ctypes
import os
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import xxhash

from kgen.llm.evaluation import divergences, log_softmax
from kgen.runtime.c.processor import thread_count

WINDOW = 512

_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *message: None)
api: Any = llama_cpp


class LlamaScorer:
    def __init__(self, path: Path) -> None:
        self.model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
        if not self.model:
            raise SystemExit(f"llama.cpp could not load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = WINDOW
        settings.n_threads = settings.n_threads_batch = thread_count()
        self.context = api.llama_init_from_model(self.model, settings)
        self.vocabulary, self.batch = api.llama_model_get_vocab(self.model), api.llama_batch_init(WINDOW, 0, 1)

    def windows(self, path: Path, count: int) -> np.ndarray:
        data = path.read_bytes()
        tokens = (api.llama_token * len(data))()
        found = api.llama_tokenize(self.vocabulary, data, len(data), tokens, len(data), False, False)
        if found < count * WINDOW:
            raise SystemExit(f"{path} has {found} tokens, which are fewer than {count} windows")
        return np.array(tokens[: count * WINDOW]).reshape(count, WINDOW)

    def log_probabilities(self, window: np.ndarray) -> np.ndarray:
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, 0, -1)
        batch = self.batch
        batch.n_tokens = len(window)
        for i, token in enumerate(window.tolist()):
            batch.token[i], batch.pos[i], batch.logits[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, i, True, 1, 0
        if api.llama_decode(self.context, batch):
            raise SystemExit("llama_decode failed")
        shape = len(window), api.llama_vocab_n_tokens(self.vocabulary)
        return log_softmax(np.ctypeslib.as_array(api.llama_get_logits(self.context), shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--text", nargs="+", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    api.llama_log_set(_SILENCE, None)
    base, models = LlamaScorer(options.base), [LlamaScorer(path) for path in options.models]

    def exact(window: np.ndarray) -> np.ndarray:
        if not options.cache:
            return base.log_probabilities(window)
        key = xxhash.xxh3_64_hexdigest(
            f"{options.base.resolve()} {options.base.stat().st_mtime} {window.tolist()}".encode()
        )
        if not (path := options.cache / f"{key}.npy").exists():
            options.cache.mkdir(parents=True, exist_ok=True)
            np.save(path, base.log_probabilities(window))
        return np.load(path, "r")

    totals = np.zeros((len(models), len(options.text)))
    for column, text in enumerate(options.text):
        for window in base.windows(text, options.windows):
            theirs = exact(window)
            totals[:, column] += [divergences(theirs, model.log_probabilities(window)).mean() for model in models]
    print("| File | Bytes |", *(f"{text.name} |" for text in options.text))
    print("|---" * (2 + len(options.text)) + "|")
    for path, row in zip(options.models, totals, strict=True):
        cells = (f"{own / options.windows:.4f} ({own / peer:.2f}) |" for own, peer in zip(row, totals[0], strict=True))
        print(f"| {path.name} | {path.stat().st_size:,} |", *cells)


if __name__ == "__main__":
    main()
