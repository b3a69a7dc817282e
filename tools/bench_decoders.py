#!/usr/bin/env python3
"""Races the decoding of an ONNX language model against ONNX Runtime, with each step at a new length.

The model has Optimum's names for its inputs and outputs, as those of export_decoders.py do. Both runtimes get the same
tokens. ONNX Runtime gets the quickest cache that the model allows it: one shared buffer for GroupQueryAttention, and
otherwise its own outputs back, with no copy.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import kgen
import kgen.graph.onnx  # so that imports are not counted as the model's memory
from kgen.graph.model import Model
from kgen.ir.dims import fixed
from kgen.runtime.c.processor import thread_count

PAST, PRESENT = "past_key_values", "present"
Step = Callable[[dict[str, np.ndarray], int], np.ndarray]  # of the other inputs and the past's length


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def buffers(model: Model, length: int, head_size: int) -> dict[str, np.ndarray]:
    return {
        name: np.ones((1, fixed(port.shape[1]), length, head_size), port.dtype)
        for name, port in model.inputs.items()
        if name.startswith(PAST) and port.shape
    }


def peer(path: Path, empty: Mapping[str, np.ndarray], whole: Mapping[str, np.ndarray]) -> Step:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = thread_count(), 4
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    value = onnxruntime.OrtValue.ortvalue_from_numpy
    if any(node.op_type == "GroupQueryAttention" for node in onnx.load(path, load_external_data=False).graph.node):
        binding, shared = session.io_binding(), {name: value(array) for name, array in whole.items()}
        binding.bind_output("logits")
        for name, buffer in shared.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace(PAST, PRESENT), buffer)

        def in_place(feed: dict[str, np.ndarray], length: int, kept: object = shared) -> np.ndarray:
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            session.run_with_iobinding(binding)
            return binding.get_outputs()[0].numpy()

        return in_place
    names = ["logits", *(name.replace(PAST, PRESENT) for name in empty)]
    past: dict[str, np.ndarray] = {}

    def handed_back(feed: dict[str, np.ndarray], length: int) -> np.ndarray:
        logits, *presents = session.run(names, {**feed, **(past if length else empty)})
        past.update(zip(empty, presents, strict=True))
        return logits

    return handed_back


def decode(model: Model, step: Step, prompt: int, steps: int) -> tuple[float, float, np.ndarray]:
    """The seconds for the prompt, and for a token; and each step's logits."""
    tokens, laps, logits = np.random.default_rng(0).integers(100, 2000, (1, prompt + steps)), [], []
    for start, end in ((0, prompt), *((at, at + 1) for at in range(prompt, prompt + steps))):
        feed = {"input_ids": tokens[:, start:end].copy(), "attention_mask": np.ones((1, end), np.int64)}
        feed |= {"position_ids": np.arange(start, end)[None]} if "position_ids" in model.inputs else {}
        before = time.perf_counter()
        result = step(feed, start)
        laps.append(time.perf_counter() - before)
        logits.append(result[0, -1].copy())
    return laps[0], statistics.median(laps[1:]), np.array(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--head-size", type=int, default=64, help="which a model may leave open")
    parser.add_argument("--copy", action="store_true", help="hand each present back as the past, not in place")
    options = parser.parse_args()
    path, lengths = options.model, (options.prompt, options.steps)
    size, before = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6, megabytes("VmRSS")
    start = time.perf_counter()
    model = kgen.compile(path, in_place=None if options.copy else {f"{PAST}.*": f"{PRESENT}.*"})
    ready, peak = time.perf_counter() - start, megabytes("VmHWM") - before
    empty, cache = (buffers(model, length, options.head_size) for length in (0, sum(lengths)))

    def ours(feed: dict[str, np.ndarray], length: int) -> np.ndarray:
        if not options.copy:
            return model.run(feed | cache, past_length=length)["logits"]
        outputs = model.run(feed | (cache if length else empty))
        cache.update({name: outputs[name.replace(PAST, PRESENT)] for name in empty})
        return outputs["logits"]

    decode(model, ours, 1, 8)
    held = megabytes("VmRSS") - before - sum(array.nbytes for array in cache.values()) / 1e6
    print(f"file {size:.0f} MB, ready in {ready:.1f} s; memory {held / size:.2f}x the file, at most {peak / size:.2f}x")
    runners = {"kgen": ours, "ONNX Runtime": peer(path, empty, buffers(model, sum(lengths), options.head_size))}
    results: dict[str, list] = {name: [] for name in runners}
    for _ in range(options.rounds):
        for name, step in runners.items():
            time.sleep(0.06)  # the other's threads stop spinning
            results[name].append(decode(model, step, *lengths))
    for column, title in enumerate(("prompt", "token")):
        a, b = (statistics.median(result[column] for result in own) for own in results.values())
        print(f"{title}: {b / a:.2f}x ({a * 1e3:.2f} ms, ONNX Runtime {b * 1e3:.2f})")
    a, b = (own[0][2].astype(np.float64).ravel() for own in results.values())
    print(f"cosine of the logits {a @ b / np.linalg.norm(a) / np.linalg.norm(b):.5f}")


if __name__ == "__main__":
    main()
