"""Runs the generated C under the address, undefined-behaviour and thread sanitizers.

    python tools/sanitize.py [OP...] [--sanitizer address,thread] [--isa avx2,portable] [--shape 3x17x256]...

With no op, every shipped one: on two cores that takes an hour or so. Each candidate runs on buffers of exactly the
sizes that it asks for, and is checked against the reference. Needs gcc with its sanitizers' libraries.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kgen.cli.options import named_ops, op_cases
from kgen.emitters.c.isa import ISAS
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ir.reductions import ROW_FUNCTIONS
from kgen.ir.rows import calls_of
from kgen.ops.library import load_ops
from kgen.spec.search import BUILT_IN
from kgen.toolchain import cc

# The flags, and the library that has to be loaded before Python's own code.
SANITIZERS = {
    "address": ("-fsanitize=address,undefined -fno-sanitize-recover=all", "libasan.so"),
    "thread": ("-fsanitize=thread", "libtsan.so"),
}
_CALLERS = 3


def library(sanitizer: str) -> Path | None:
    if not shutil.which("gcc"):
        return None
    found = subprocess.check_output(["gcc", f"-print-file-name={SANITIZERS[sanitizer][1]}"], text=True).strip()
    return Path(found) if os.path.isabs(found) else None


def under(sanitizer: str, arguments: list[str], **options: Any) -> subprocess.CompletedProcess:
    """Runs Python so that the kernels which it compiles are instrumented."""
    environment = os.environ | {
        "CC": f"env -u LD_PRELOAD gcc -g1 {SANITIZERS[sanitizer][0]}",
        "LD_PRELOAD": str(library(sanitizer)),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
        "KGEN_NUM_THREADS": "4",
        "KGEN_PATH": "",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # The sanitizers' fixed maps collide with the wide address randomization of recent kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    can_fix = shutil.which(fixed[0]) and not subprocess.run([*fixed, "true"], capture_output=True).returncode
    return subprocess.run([*(fixed if can_fix else []), sys.executable, *arguments], env=environment, **options)


def edge_shapes(op: Op) -> list[str]:
    """One element, tails on each axis, and enough work for several threads."""
    if op.output.format or calls_of(op, ROW_FUNCTIONS):
        block = op.output.format.weights if op.output.format else 1
        return [f"{op.x.layout[-1]}={block * count}" + ",k=1" * bool(op.output_axis) for count in (2, 8, 64)]
    block = op.format.weights if op.format else 1
    sizes = [(1, 1, 1), (3, 17, 67), (4, 200, 1024), (13, 65, 259), (131, 97, 1100)]
    return [f"M={m},N={n},K={-(-k // block) * block}" for m, n, k in sizes]


def sweep(ops: list[Op], isas: list[str], shapes: list[str]) -> int:
    runs = 0
    for op in ops:
        [case] = op_cases([op], shapes or edge_shapes(op))
        for isa in isas:
            before = runs
            for dtype in map(str, op.x.choices or [op.x.dtype]):
                try:
                    benches = list(case.workbenches(f"c:{isa}", dtype))
                except TargetError as reason:
                    print(f"Skipped: {reason}")
                    continue
                for bench in benches:
                    for choice in bench.candidates:
                        with ThreadPoolExecutor(_CALLERS) as callers:
                            faults = list(map(bench.fault, list(callers.map(bench.run, [choice] * _CALLERS))))
                        if fault := next(filter(None, faults), None):
                            sys.exit(f"{op.name} at {bench.shape} on c:{isa}, by {choice}: {fault}")
                        runs += 1
            print(f"{op.name} on c:{isa}: {runs - before} runs", flush=True)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--sanitizer", default=",".join(SANITIZERS), help="address brings undefined behaviour along")
    parser.add_argument("--isa", default=",".join(isa for isa in ISAS if not cc.missing_features(isa)))
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        ops = named_ops(options.ops) if options.ops else load_ops(BUILT_IN)
        sys.exit(0 if sweep(ops, options.isa.split(","), options.shape) else "nothing was run")
    for sanitizer in options.sanitizer.split(","):
        if sanitizer not in SANITIZERS or not library(sanitizer):
            parser.error(f"gcc has no sanitizer {sanitizer!r} here. This tool knows {', '.join(SANITIZERS)}")
        if under(sanitizer, [__file__, *sys.argv[1:], "--inside"]).returncode:
            sys.exit(f"{sanitizer}: failed")
        print(f"{sanitizer}: clean", flush=True)


if __name__ == "__main__":
    main()
