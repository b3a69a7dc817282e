"""Times a whole language model on CUDA: by default Llama 8B's shape in Q4_K_M's mix of formats, with random weights.

A time is that of `feed` on the host's clock, so it includes Python and the copy of the logits. See docs/cuda.md.
"""

import argparse
import statistics
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

import kgen.llm
from kgen.formats.definition import random_blocks
from kgen.llm.model import LanguageModel
from kgen.runtime.cuda.device import open_device
from kgen.spec.format import read_format


class Shape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int


class Work(NamedTuple):
    pasts: tuple[int, ...]  # tokens in the cache
    prompt: int
    reply: int
    rounds: int


LLAMA_8B, TINY = Shape(32, 4096, 14336, 32, 8, 128256), Shape(1, 256, 256, 4, 2, 64)
FULL, REHEARSAL = Work((0, 8192), 512, 64, 3), Work((0,), 2, 2, 1)


@cache
def _matrix(fmt: str, n: int, k: int) -> np.ndarray:
    (blocks,) = random_blocks(read_format(fmt), n, k, np.random.default_rng(0)).values()
    return blocks


def write_model(path: Path, shape: Shape) -> None:
    """Q6_K is for the head, and for V and down in the first and last eighth of the layers and each third between."""
    writer, hidden, kv = gguf.GGUFWriter(path, "llama"), shape.hidden, shape.hidden // shape.heads * shape.kv_heads
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000.0)
    matrices = {"token_embd": ("q4_k", shape.vocabulary, hidden), "output": ("q6_k", shape.vocabulary, hidden)}
    norms, eighth = ["output_norm"], shape.layers // 8
    for i in range(shape.layers):
        finer = "q6_k" if i < eighth or i >= 7 * shape.layers // 8 or (i - eighth) % 3 == 2 else "q4_k"
        layer = {"attn_q": ("q4_k", hidden, hidden), "attn_k": ("q4_k", kv, hidden), "attn_v": (finer, kv, hidden)}
        layer |= {"attn_output": ("q4_k", hidden, hidden), "ffn_down": (finer, hidden, shape.mlp)}
        layer |= dict.fromkeys(("ffn_gate", "ffn_up"), ("q4_k", shape.mlp, hidden))
        matrices |= {f"blk.{i}.{name}": own for name, own in layer.items()}
        norms += [f"blk.{i}.attn_norm", f"blk.{i}.ffn_norm"]
    for name, (fmt, n, k) in matrices.items():
        writer.add_tensor(f"{name}.weight", _matrix(fmt, n, k), raw_dtype=gguf.GGMLQuantizationType[fmt.upper()])
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(lm: LanguageModel, past: int, work: Work) -> list[float]:
    """Tokens a second for a prompt, and then for single tokens. The first round, which compiles, is left out."""
    tokens, sequence = np.random.default_rng(0).integers(0, lm.vocabulary, past + work.prompt), lm.sequence()
    if past:
        sequence.feed(tokens[:past])
    found = []
    for _ in range(1 + work.rounds):
        sequence.truncate(past)
        start = time.perf_counter()
        logits = sequence.feed(tokens[past:])
        middle = time.perf_counter()
        for _ in range(work.reply):
            logits = sequence.feed([logits.argmax()])
        found.append((work.prompt / (middle - start), work.reply / (time.perf_counter() - middle)))
        if not np.isfinite(logits).all():
            raise SystemExit("the logits are not finite")
    return [statistics.median(each) for each in zip(*found[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a model of your own, in place of the random one")
    parser.add_argument("--kv-cache", default="f16", help="a float type or a format")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model and a few tokens, for the CPU model")
    options = parser.parse_args()
    shape, work = (TINY, REHEARSAL) if options.rehearse else (LLAMA_8B, FULL)
    print(open_device(None).identity)
    with tempfile.TemporaryDirectory(prefix="kgen-bench-") as folder:
        if not (path := options.model):
            write_model(path := Path(folder, "random-Q4_K_M.gguf"), shape)
        start = time.perf_counter()
        lm = kgen.llm.load(path, target="cuda", kv_cache=options.kv_cache)
        print(f"{path.name}: {lm.files.nbytes / 1e9:.2f} GB, loaded in {time.perf_counter() - start:.0f} s", flush=True)
        for past in work.pasts:
            prefill, decode = rates(lm, past, work)
            print(
                f"{options.kv_cache} cache of {past}: prefill {prefill:.0f}, decode {decode:.1f} tokens a second",
                flush=True,
            )


if __name__ == "__main__":
    main()
