"""`kgen bench`."""

from collections import defaultdict
from typing import Annotated

import typer

from kgen.cli.options import A8, Inputs, KvCache, Shapes, Target, XType, are_models, language_models, named_cases
from kgen.cli.terminal import duration, print_table, progress
from kgen.tuning.cases import Case
from kgen.tuning.measure import Measurement, checked_error, measure

USUAL_OPS = ["linear_w8a8", "linear_q4_k_a8", "linear_q4_k"]
_FIGURES = ("time", "GOP/s", "GB/s", "error")


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(help=f"Ops, specs, .gguf files, checkpoints or models. Default: {', '.join(USUAL_OPS)}."),
    ] = None,
    shape: Shapes = None,
    target: Target = "c",
    dtype: XType = None,
    inputs: Inputs = None,
    kv_cache: KvCache = "f16",
    a8: A8 = True,
) -> None:
    """Checks ops or models against the reference, and prints their error and speed."""
    whole, names = language_models(names or USUAL_OPS, shape)
    for path in whole:
        from kgen.cli.language_models import bench_language_model
        from kgen.tuning.language_runs import language_runs

        bench_language_model(language_runs(path, target, shape or [], kv_cache, a8))
    if not names:
        return
    if are_models(names, inputs):
        from kgen.cli.models import bench_models

        bench_models(names, target, shape or [], inputs)
        return
    cases = named_cases(names, shape)
    rows, ran_on = [], target
    passes: dict[tuple[bool, int], float] = defaultdict(float)  # seconds, by int8 activations or not, and by M
    with progress(logged=False) as show:
        for done, case in enumerate(cases):
            show(f"Running {case.op.name}", done, len(cases))
            others = max(map(checked_error, case.other_matrices(target, dtype)), default=0.0)
            for workbench in case.workbenches(target, dtype):
                found, ran_on = measure(workbench), workbench.layer.target
                figures = _figures(found._replace(error=max(found.error, others)))
                rows.append((_weights(case), case.op.name, str(workbench.shape), *figures, found.choice.kernel))
                if case.matrices:
                    passes[bool(case.op.x.compute_block), workbench.shape.m] += len(case.matrices) * found.seconds
    first = 0 if passes else 1
    print_table(("weights", "op", "shape", *_FIGURES, "kernel")[first:], [row[first:] for row in rows], _FIGURES)
    print(f"\nOn {ran_on}, every result agrees with the reference. Error is relative, with x taken as exact.")
    for (is_int8, m), seconds in passes.items():
        print(f"The sum over all matrices, by {'linear_F_a8' if is_int8 else 'linear_F'} at M={m}: {duration(seconds)}")


def _weights(case: Case) -> str:
    more = f" and {len(case.matrices) - 1} more" if len(case.matrices) > 1 else ""
    name = next(iter(case.matrices), "random")
    return (name if name.isprintable() else ascii(name)) + more


def _figures(found: Measurement) -> tuple[str, ...]:
    rate = f"{found.operations / found.seconds / 1e9:,.1f}" if found.operations else ""
    error = f"{found.error:.1e}" if found.error else "0"
    return duration(found.seconds), rate, f"{found.traffic / found.seconds / 1e9:,.1f}", error
