"""Swaps a language model's linears for kgen's, generates text, and reports tokens a second and perplexity.

    python examples/smollm2.py [--format q8_0] [--float-x] [--device cuda]

Needs the packages torch and transformers. The model is downloaded on first use.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

import kgen
from kgen.torch import replace_linears

ROUNDS = 3
WINDOW = 1024  # tokens that are scored at once


class Clock(BaseStreamer):
    """Notes when the prompt is taken, and when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def decode(model: Any, prompt: Any, count: int) -> tuple[torch.Tensor, float]:
    """The likeliest next tokens, and how many of them came each second after the first."""
    clock = Clock()
    tokens = model.generate(**prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=clock)
    return tokens[0, -count:], (count - 1) / (clock.times[-1] - clock.times[1])


@torch.inference_mode()
def perplexity(model: Any, tokens: torch.Tensor) -> float:
    windows = [window for window in tokens.split(WINDOW, 1) if window.shape[1] > 1]
    losses = [float(model(window, labels=window).loss) for window in windows]
    return math.exp(statistics.fmean(losses, [window.shape[1] - 1 for window in windows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--format", default="q8_0", help="a format's name, or the path of its spec")
    parser.add_argument("--float-x", action="store_true", help="do not quantize activations to int8")
    parser.add_argument("--skip", action="append", default=[], help="linears to leave as they are, such as lm_head")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", default="Why does a ship made of steel float?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("harbour.txt"), help="for the perplexity")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("a speed needs at least 2 tokens")
    weights = kgen.load_format(arguments.format)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device).eval()
    quantized = copy.deepcopy(original)
    replaced = replace_linears(quantized, weights, a8=not arguments.float_x, skip=arguments.skip)
    print(f"{len(replaced)} linears are now {weights.name}, at {replaced.bits_per_weight:.2f} bits a weight")

    prompt = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt").to(arguments.device)
    text = tokenizer(arguments.text.read_text(encoding="utf-8-sig"), return_tensors="pt").input_ids.to(arguments.device)
    if text.shape[1] < 2:
        parser.error(f"{arguments.text} is too short to have a perplexity")

    models = {"float32": original, "kgen": quantized}
    for model in models.values():
        decode(model, ids, 2)  # packs the weights, and compiles the kernels
    # Taken in turn, so that a drift in the machine's speed hits both alike.
    rounds = [{name: decode(model, ids, arguments.tokens) for name, model in models.items()} for _ in range(ROUNDS)]
    speeds = {name: statistics.median(results[name][1] for results in rounds) for name in models}
    scores = {name: perplexity(model, text) for name, model in models.items()}
    for name in models:
        answer = tokenizer.decode(rounds[0][name][0])
        print(f"\n{name}: {speeds[name]:.1f} tokens a second, perplexity {scores[name]:.2f}\n{answer}")
    change = scores["kgen"] / scores["float32"] - 1
    print(f"\n{speeds['kgen'] / speeds['float32']:.2f}x the speed; perplexity {change:+.1%} on {text.shape[1]} tokens")


if __name__ == "__main__":
    try:
        main()
    except (kgen.KgenError, OSError) as error:
        sys.exit(str(error))
