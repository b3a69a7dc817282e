"""Fuzzes the readers of specs, formats and expressions, by mutating the shipped specs.

    python tools/fuzz_specs.py [--count 100000] [--seed 0]

Each mutant must be refused with a KgenError, or be an op that the reference runs and the emitters write out, and
either in little time. What the reader accepts must also pass the JSON Schema.
"""

import argparse
import contextlib
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import jsonschema

import kgen
from kgen.emitters.target import target_named
from kgen.ir.attributes import read_attributes
from kgen.ir.axes import axis_names
from kgen.ir.op import REST
from kgen.llm.architecture import read_architecture
from kgen.ops.json_schema import spec_schema
from kgen.ops.library import load_ops
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.reference.cases import run_reference
from kgen.reference.samples import sample_inputs
from kgen.spec.document import read_document
from kgen.spec.search import BUILT_IN

MOST_SECONDS = 10  # of this process's own time, for one mutant
_TOKEN = re.compile(r"[A-Za-z_]+|[0-9]+|\s+|.")
_NUMBERS = "0 1 2 3 5 7 8 12 16 17 24 31 32 33 48 64 96 255 256 257 4096 65536 65537 2147483648 99999999999999999999"
_ODD = [
    *(
        "-1",
        "1e39",
        "1e-46",
        "1e999",
        "0.5",
        "-0.0",
        ".nan",
        "0x10",
        "1_0",
        "1j",
        "null",
        "true",
        "~",
        "''",
        "[]",
        "{}",
    ),
    *("\0", "\t", "\r", "\n", "\ufeff", "\x85", "\u2028", "\xa0", "\xe9", "\xb2", "\u0663", "\U0001f600", '"\\ud800"'),
    *(
        "&a ",
        "*a",
        "<<: ",
        "!!str ",
        "? ",
        "| ",
        "---\n",
        "%",
        "$",
        "${",
        "{format}",
        "...",
        "#",
        "\\",
        '"\\0"',
        "/",
        "*/",
    ),
    *("(" * 300, "[" * 300, "-" * 500, "x" * 300, "9" * 5000, "1+" * 900, "lambda", "__class__", "**", "=", "<", ","),
]


@cache
def _corpus() -> list[list[str]]:
    paths = sorted((*BUILT_IN.rglob("*.yaml"), *(BUILT_IN.parent / "examples").glob("*.yaml")))
    texts = (re.sub(r" *#.*", "", path.read_text(encoding="utf-8")) for path in paths)
    return [_TOKEN.findall(text.replace("format: any", "format: [q4_0]")) for text in texts]


@cache
def _words() -> list[str]:
    return sorted({token for tokens in _corpus() for token in tokens if token.isidentifier()})


def _expression(rng: random.Random, names: list[str], depth: int = 0) -> str:
    def inner() -> str:
        return _expression(rng, names, depth + 1)

    match rng.randrange(2 if depth > 3 else 7):
        case 0:
            return rng.choice(names)
        case 1:
            return rng.choice([*_NUMBERS.split(), "0.5", "1e-45", "3e38", "-1"])
        case 2 | 3 | 4:
            return f"({inner()} {rng.choice('+-**/')} {inner()})"
        case 5:
            function = rng.choice("relu clip gelu silu min max abs concat wrap sum mean sqrt exp round".split())  # noqa: SIM905
            return f"{function}({', '.join(inner() for _ in range(rng.choice([0, 1, 1, 2, 2, 3])))})"
    return f"{rng.choice(names)}[{inner()}]"


def mutant(rng: random.Random) -> bytes:
    tokens = list(rng.choice(_corpus()))
    own = [token for token in tokens if token.isidentifier()]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        place, move = rng.randrange(len(tokens)), rng.randrange(9)
        alike = [i for i, token in enumerate(tokens) if (token.isdigit() if move < 2 else token.isidentifier())]
        if move < 4 and alike:
            tokens[rng.choice(alike)] = rng.choice(_NUMBERS.split() if move < 2 else rng.choice([own, _words()]))
        elif move == 4:
            tokens[place : place + rng.randrange(2)] = [rng.choice(_ODD)]
        elif move == 5:
            tokens[place : place + rng.randrange(1, 6)] = [""]
        elif move == 6:
            lines, others = (
                "".join(tokens).split("\n"),
                "".join(rng.choice([tokens, rng.choice(_corpus())])).split("\n"),
            )
            line = rng.randrange(len(lines))
            lines[line : line + rng.randrange(2)] = [rng.choice(others)]
            tokens = _TOKEN.findall("\n".join(lines)) or [""]
        else:
            head, key, old = (re.split(r"(?m)^(fusion|value): ", "".join(tokens), maxsplit=1) + ["fusion", "x"])[:3]  # noqa: RUF005
            names = re.findall(r"[a-z_]\w*", old.partition("\n")[0]) or own
            tokens = _TOKEN.findall(f"{head}{key}: {_expression(rng, names)}\n{old.partition(chr(10))[2]}")
    content = "".join(tokens).encode()
    return content[: rng.randrange(len(content) + 1)] if rng.random() < 0.02 else content


@cache
def _validator() -> jsonschema.Draft202012Validator:
    return jsonschema.Draft202012Validator(spec_schema())


def is_accepted(path: Path, emits: bool) -> bool:
    try:
        if "model" in read_document(path).data:
            return bool(read_architecture(path))
        ops = load_ops(path)
    except kgen.KgenError as error:
        assert len(str(error).encode(errors="replace")) < 1500, "the message is too long to read"
        return False
    _validator().validate(read_document(path).data)
    for op in ops:
        assert op_from_specs(*op_specs(op)) == op, "it does not read back from its own text"
        with contextlib.suppress(kgen.KgenError):
            sizes = dict.fromkeys(axis_names(op), 3) | {REST: (2,)}
            sizes |= {tensor.layout[-1]: tensor.format.weights for tensor in op.inputs if tensor.format}
            attributes = read_attributes(op, {"window": 2} if op.kind == "pool" else {})
            run_reference(op, sample_inputs(op, sizes, attributes), attributes)
        for target, machine in (("c", "avx2"), ("cuda", "sm_90a")) if emits else ():
            with contextlib.suppress(kgen.KgenError):
                target_named(target).sources(op, machine)
    return True


def findings(seeds: range, outcomes: Counter, emits: bool = True) -> Iterator[tuple[int, bytes, BaseException]]:
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            (path := Path(folder, f"{seed}.yaml")).write_bytes(content := mutant(random.Random(seed)))
            start = time.process_time()
            try:
                with warnings.catch_warnings(action="ignore"):
                    outcomes["accepted" if is_accepted(path, emits) else "refused"] += 1
                assert time.process_time() - start < MOST_SECONDS, "it takes too long"
            except Exception as error:
                yield seed, content, error
            path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first mutant")
    parser.add_argument("--no-emit", action="store_true", help="leave the emitters out, which is much faster")
    options, outcomes, places = parser.parse_args(), Counter[str](), set()
    for seed, content, error in findings(
        range(options.seed, options.seed + options.count), outcomes, not options.no_emit
    ):
        outcomes["failed"] += 1
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := f"{frame.filename}:{frame.lineno}") not in places:
            places.add(place)
            print(f"Seed {seed}: {error!r:.300} at {place}\n{content.decode(errors='replace')[:1000]}\n", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    sys.exit(bool(places))


if __name__ == "__main__":
    main()
