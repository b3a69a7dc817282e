"""Checks kgen on a real GPU, offline, and writes one report. Each part ends within 8 minutes."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench_gpu import RACES
from gpu_peers import LIBRARIES

from kgen.errors import KgenError
from kgen.runtime.cuda import cublaslt
from kgen.runtime.cuda.device import open_device
from kgen.toolchain import nvrtc

CHECKOUT = Path(__file__).resolve().parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
SANITIZED = (
    *("tests/cuda/test_cuda_tiles.py", "tests/cuda/test_cuda_stream_k.py", "tests/cuda/test_cuda_fused.py"),
    *("tests/cuda/test_cuda_attention.py", "-k"),
    "each_kind and sm_90a or mma_weights_tiles or narrow or stream_k or no_rows or one_pass "
    "or ragged_pages or integer_products or UTMALDG",
)
PARTS = ("tests", "sanitizers", "matmuls", "experts", "scaled", "peers", "ops", "attention", "model", "tuning")
PART_SECONDS = 470


@dataclass(frozen=True)
class Stage:
    name: str
    command: tuple[str, ...]
    skipped: str = ""  # the reason


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    verdict: str
    seconds: float = 0.0
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict != "passed" and not self.stage.skipped


def parts(on_model: bool) -> dict[str, list[Stage]]:
    """The stages of one part run side by side; those that time anything run alone."""
    workers = str(min(12, os.cpu_count() or 1))
    tests = ("tests/cuda/test_cuda_runtime.py", "-k", "host_arrays") if on_model else ("-n", workers, "tests/cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    no_sanitizer = "it needs a real GPU" if on_model else "" if sanitizer else "compute-sanitizer is not installed"
    # The probe of what the driver offers makes calls that are meant to fail.
    watch = (str(sanitizer), "--error-exitcode=1", "--report-api-errors=no")
    shapes = ["M=3,N=64,K=256"] if on_model else [f"M={m},N=4096,K=4096" for m in (1, 16, 512)]
    ops = ("linear_w8a8_dynamic",) if on_model else ("linear_q4_0", "linear_w8a8_dynamic")
    tune = (sys.executable, "-m", "kgen", "autotune", *ops, "--target=cuda", *(f"--shape={shape}" for shape in shapes))
    rehearse = ("--rehearse",) if on_model else ()
    bench = (sys.executable, "tools/bench_gpu.py", *rehearse)
    fused = [name for name in RACES if not name.startswith("linear_")]
    scaled = [name for name in RACES if name.endswith(("_block", "_a4"))]
    plain = [name for name in RACES if name not in (*fused, *scaled)]
    if on_model:
        plain, fused, scaled = list(ops), fused[-1:], scaled[:1]
    caches = ("q8_0", *rehearse) if on_model else ()
    installed = [name for name in LIBRARIES if importlib.util.find_spec(name)]
    no_peers = "it needs a real GPU" if on_model else "" if installed else "neither Humming nor GemLite is installed"
    races = (*bench, "linear_int4_g128", "--layers=4", "--rows", "1", "16", *(f"--peer={name}" for name in installed))
    return {
        "tests": [Stage("Tests", (*PYTEST, *tests))],
        "sanitizers": [
            Stage(f"compute-sanitizer {tool}", (*watch, "--tool", tool, *PYTEST, *SANITIZED), no_sanitizer)
            for tool in ("memcheck", "racecheck", "synccheck")
        ],
        "matmuls": [Stage("Benchmark, untuned", (*bench, *plain))],
        "experts": [Stage("Benchmark of experts and gated layers", (*bench, *fused, "--layers=4"))],
        "scaled": [Stage("Benchmark of FP8 and FP4 in blocks", (*bench, *scaled, "--layers=4"))],
        "peers": [Stage("Benchmark against 4-bit libraries", races, no_peers)],
        "ops": [Stage("Benchmark of the other ops", (sys.executable, "tools/bench_gpu_ops.py", *rehearse))],
        "attention": [Stage("Benchmark of attention", (sys.executable, "tools/bench_gpu_attention.py", *caches))],
        "model": [Stage("Benchmark of a language model", (sys.executable, "tools/bench_gpu_llm.py", *rehearse))],
        "tuning": [Stage("Tuning", tune)],
    }


def run(stage: Stage, environment: dict[str, str]) -> Outcome:
    if stage.skipped:
        return Outcome(stage, f"skipped: {stage.skipped}")
    start = time.monotonic()
    with subprocess.Popen(
        stage.command,
        cwd=CHECKOUT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=PART_SECONDS)
            verdict = f"failed with status {process.returncode}" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, verdict = process.communicate()[0], "ran out of time"
    return Outcome(stage, verdict, time.monotonic() - start, output)


def report(heading: str, outcomes: list[Outcome]) -> str:
    lines = ["# GPU check", "", heading, "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {outcome.stage.name} | {outcome.verdict} | {outcome.seconds:.0f} |" for outcome in outcomes]
    for outcome in outcomes:
        if outcome.output:
            lines += ["", f"## {outcome.stage.name}", "", "````", outcome.output.strip(), "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"), help="the report's path")
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this part; may be repeated")
    options = parser.parse_args()
    path = options.output
    on_model = os.environ.get("KGEN_GPU_MODEL") == "1"
    try:
        heading = f"{open_device(None).identity}, {nvrtc.compiler_version()}, cuBLASLt {cublaslt.version()}."
        if on_model:
            heading += " This is a rehearsal on the CPU model: its times mean nothing."
        outcomes: list[Outcome] = []
        path.write_text(report(heading, outcomes))
    except (KgenError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    print(heading, flush=True)

    with tempfile.TemporaryDirectory(prefix="kgen-check-") as cache, ThreadPoolExecutor() as pool:
        search_path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"KGEN_CACHE": cache, "KGEN_TEST_CACHE": cache, "PYTHONPATH": search_path}
        environment |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "KGEN_TEST_GPU": "0" if on_model else "1"}
        for part in options.part or PARTS:
            for outcome in pool.map(lambda stage: run(stage, environment), parts(on_model)[part]):
                print(f"{outcome.stage.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
                outcomes.append(outcome)
                path.write_text(report(heading, outcomes))
    print(f"The report is in {path}")
    return int(any(outcome.failed for outcome in outcomes))
