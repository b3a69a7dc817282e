"""`kgen autotune`."""

import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.build import DEFAULT_FOLDER
from kgen.cli.options import (
    A8,
    Inputs,
    KvCache,
    Shapes,
    Target,
    XType,
    are_models,
    language_models,
    named_cases,
    op_cases,
)
from kgen.cli.terminal import counted, duration, progress
from kgen.errors import KgenError, TargetError
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.spec.search import RESOLVED, kgen_path
from kgen.toolchain.manifest import read_manifest
from kgen.tuning.campaign import CampaignSettings, Outcome, tasks_for, tune_tasks
from kgen.tuning.cluster import tune_on_cluster
from kgen.tuning.search import Tuned
from kgen.tuning.trials import Task

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_INTERRUPTED = 130


def autotune(
    names: Annotated[
        list[str] | None, typer.Argument(help="Ops, specs, .gguf files, checkpoints or models. Default: a build's ops.")
    ] = None,
    shape: Shapes = None,
    target: Target = "c",
    dtype: XType = None,
    inputs: Inputs = None,
    build: Annotated[Path | None, typer.Option(help="Default: the builds in KGEN_PATH, else generated.")] = None,
    budget: Annotated[str | None, typer.Option(help="The time for all shapes together, such as 90s or 10m.")] = None,
    timeout: Annotated[str | None, typer.Option(help="The time after which a candidate is taken to hang.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Measure anew what has a record.")] = False,
    isolate: Annotated[bool, typer.Option(help="Run candidates in a child process, which may be lost.")] = True,
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address, to tune on its workers.")] = None,
    kv_cache: KvCache = "f16",
    a8: A8 = True,
) -> None:
    """Checks each way to run an op against the reference, times it, and stores the fastest for the dispatcher."""
    settings = CampaignSettings(_seconds("--budget", budget), _seconds("--timeout", timeout), again, isolate)
    from kgen.tuning.layers import layer_tasks
    from kgen.tuning.model_runs import ModelRun

    whole, others = language_models(names or [], shape)
    tasks: list[Task] = []
    if whole:
        from kgen.tuning.language_runs import language_runs

        tasks += layer_tasks(run for name in whole for run in language_runs(name, target, shape or [], kv_cache, a8))
    if are_models(others, inputs):
        tasks += layer_tasks(ModelRun(name, target, shape or [], inputs) for name in others)
    elif others or not whole:
        cases = named_cases(others, shape) if others else op_cases(_built_ops(build, target.partition(":")[0]), shape)
        tasks += tasks_for(cases, target, dtype)
    if not tasks:
        print("There is nothing to tune: each layer has only one way to run")
        return
    numbers = {id(task): f"{number} of {len(tasks)}" for number, task in enumerate(tasks, 1)}
    try:
        with progress(logged=False) as show:

            def advance(task: Task, done: int, total: int) -> None:
                show(f"Tuning {task} ({numbers[id(task)]})", done, total)

            found = tune_on_cluster(tasks, settings, scheduler) if scheduler else tune_tasks(tasks, settings, advance)
            with closing(found):
                outcomes = list(_reported(found, len(tasks)))
    except KeyboardInterrupt:
        print("Interrupted. What was measured is stored, and the same command goes on from there", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    _summarize(outcomes)


def _seconds(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{0,9}\.?[0-9]{1,9}) *(s|m|min|h|)", text.strip().lower())
    if not found or not float(found[1]):
        raise KgenError(f"{option} is {text!r}; expected a time such as 90s, 10m or 1.5h")
    return float(found[1]) * _UNITS[found[2]]


def _reported(found: Iterator[tuple[Task, Outcome]], total: int) -> Iterator[Outcome]:
    for number, (task, outcome) in enumerate(found, 1):
        count = f" [{number}/{total}]" if total > 1 else ""
        if isinstance(outcome, Tuned):
            print(f"{task} on {outcome.target}: {_described(outcome)}{count}")
            for choice, reason in outcome.rejected.items():
                print(f"  rejected {choice}: {reason}")
        elif outcome and total > 1:
            print(f"{task} failed: {outcome}{count}")
        sys.stdout.flush()
        yield outcome


def _described(tuned: Tuned) -> str:
    notes = [
        f"{tuned.gain:.2f}x the default, {tuned.default}" if tuned.best != tuned.default else "the default",
        counted(len(tuned.seconds), "candidate"),
        *([f"no time for {tuned.untried} more"] if tuned.untried else []),
        *([] if tuned.is_new else ["tuned before"]),
    ]
    return f"{tuned.best}, {duration(tuned.seconds[tuned.best])} ({'; '.join(notes)})"


def _summarize(outcomes: list[Outcome]) -> None:
    tuned = [outcome for outcome in outcomes if isinstance(outcome, Tuned)]
    if tuned:
        new, gain = sum(result.is_new for result in tuned), statistics.geometric_mean(result.gain for result in tuned)
        kept = f", and kept {len(tuned) - new} (--again measures them anew)" if new < len(tuned) else ""
        print(f"Stored {counted(new, 'record')}{kept}. The gain over the defaults is {gain:.2f}x, by geometric mean")
    if left := outcomes.count(None) + sum(not result.record.finished for result in tuned):
        print(f"Time ran out for {counted(left, 'shape')}. The same command goes on from there")
    if failures := [outcome for outcome in outcomes if isinstance(outcome, KgenError)]:
        raise (
            failures[0] if len(outcomes) == 1 else KgenError(f"{counted(len(failures), 'shape')} failed: {failures[0]}")
        )


def _built_ops(folder: Path | None, target: str) -> list[Op]:
    folders = [folder] if folder else [path for path in kgen_path() if read_manifest(path)] or [DEFAULT_FOLDER]
    ops = []
    for path in folders:
        if (manifest := read_manifest(path)) is None:
            raise KgenError(f"there is no build in {path}. Name the ops to tune, or run `kgen build specs/` first")
        for name, variants in manifest.ops.items():
            if any(machine.startswith(f"{target}:") and variant.kernels for machine, variant in variants.items()):
                spec = f"{RESOLVED}/ops/{name}.yaml"
                ops.append(load_op(path / spec if spec in manifest.specs else name))
    if not ops:
        raise TargetError(f"the build in {folders[0]} has no op for {target}")
    return list(dict.fromkeys(ops))
