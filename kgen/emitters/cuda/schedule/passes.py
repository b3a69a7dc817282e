"""A fused contraction as GEMMs, which share their activations and follow one choice.

Weights of one encoding lie in one matrix: those of several outputs one after another, and the two of a gated output in
alternate rows. Any others have a GEMM of their own, whose sums wait in the workspace.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kgen.emitters.cuda.packing.forms import has_weight_tiles
from kgen.emitters.cuda.schedule.candidates import candidates, ranked_choices
from kgen.emitters.cuda.schedule.columns import COLUMNS
from kgen.emitters.cuda.schedule.cost import microseconds
from kgen.emitters.cuda.schedule.fused import Fused, FusedEpilogue, FusedOutput, Routing
from kgen.emitters.cuda.schedule.launches import LaunchSequence
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.problem import DenseCall, WeightFacts
from kgen.emitters.cuda.schedule.steps import DenseWriter
from kgen.emitters.cuda.schedule.tiles import RUN
from kgen.emitters.cuda.split_x import can_stage
from kgen.ir.fused import FusedForm, FusedGemm, fused_form, widths, x_slots
from kgen.ir.op import ACC, Op, Tensor
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.spec.dtypes import FLOATS
from kgen.spec.expr import Name, substituted


class PassFacts(NamedTuple):
    """What packing found out about one GEMM."""

    outputs: tuple[tuple[int, ...], ...]  # for each, one or two of the form's `gemms`
    weights: WeightFacts
    sorted_k: int = 0  # if the weights' columns were sorted
    columns: int = 0  # and then the first GEMM that sorts them so

    @staticmethod
    def stored(facts: Any) -> "PassFacts":
        return PassFacts(facts[0], WeightFacts.stored(facts[1]), *facts[2:])


def takes_whole(op: Op) -> bool:
    """Whether these kernels run a contraction that has a `fused_form`."""
    form = flat_form(op)
    straddles = op.x.compute_block % RUN and not all(has_weight_tiles(gemm.op) for gemm in form.gemms)
    return not straddles and (form.prologue is None or can_stage(form.prologue))


@lru_cache(maxsize=1024)
def flat_form(op: Op) -> FusedForm:
    """Its `fused_form`, in which the sums that wait for another GEMM have identifiers for names."""
    form = fused_form(op)
    assert form is not None
    names = {gemm.op.output.name: f"_{gemm.op.w.name}_sums" for gemm in form.gemms if not gemm.is_last}

    def named(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(replace(tensor, name=names.get(tensor.name, tensor.name)) for tensor in tensors)

    def renamed(gemm: FusedGemm) -> FusedGemm:
        fusion = substituted(gemm.op.fusion, {old: Name(new) for old, new in names.items()})
        own = replace(gemm.op, inputs=named(gemm.op.inputs), outputs=named(gemm.op.outputs), fusions=(fusion,))
        return gemm._replace(op=own)

    return replace(form, gemms=tuple(map(renamed, form.gemms)))


def merged(form: FusedForm, orders: list[int]) -> list[tuple[tuple[int, ...], ...]]:
    """The `outputs` of each GEMM. `orders` has a number for each weight, equal where their columns' order is."""

    def kind(number: int) -> object:
        op = form.gemms[number].op
        return number if op.x.dtype not in FLOATS else (op.w.dtype, op.w.format, orders[number])

    early: dict[object, list[tuple[int, ...]]] = {}
    late: dict[object, list[tuple[int, ...]]] = {}
    waiting: list[int] = []
    for number, gemm in enumerate(form.gemms):
        if not gemm.is_last:
            waiting.append(number)
            continue
        # The sums of a partner are used as they are, so it may have no scale.
        partner = [other for other in waiting if kind(other) == kind(number) and not form.gemms[other].op.w.grid][:1]
        others, waiting = [other for other in waiting if other not in partner], []
        for other in others:
            early.setdefault(kind(other), []).append((other,))
        (late if others else early).setdefault(kind(number), []).append((*partner, number))
    return [tuple(outputs) for outputs in (*early.values(), *late.values())]


def fused_output(form: FusedForm, gemms: tuple[int, ...]) -> FusedOutput:
    return FusedOutput(form.gemms[gemms[-1]].op, *(form.gemms[number].op.output.name for number in gemms[:-1]))


@dataclass(frozen=True)
class FusedCall:
    problem: Problem
    machine: GpuMachine
    facts: tuple[PassFacts, ...]

    @cached_property
    def passes(self) -> tuple[DenseCall, ...]:
        """Those that have something to write."""
        problem, op, form = self.problem, self.problem.op, flat_form(self.problem.op)
        tokens, slots, _, k = problem.sizes
        routing = Routing(op.index.name, tokens, slots, x_slots(problem), problem.extent) if op.index else None
        reach = tuple((name, own) for name, own in form.reach.items() if any(own))
        calls = []
        for number, facts in enumerate(self.facts):
            outputs = tuple(fused_output(form, gemms) for gemms in facts.outputs)
            own = tuple(widths(problem)[gemms[-1]] for gemms in facts.outputs)
            columns = f"{COLUMNS}{facts.columns}" if facts.sorted_k else ""
            epilogue = FusedEpilogue(outputs, reach, bool(routing))
            fused = Fused(op, number, epilogue, own, form.prologue, routing, k, columns)
            shape = MatrixShape(tokens * slots, sum(map(FusedOutput.columns, outputs, own)), facts.sorted_k or k)
            calls.append(DenseCall(outputs[0].op, shape, self.machine, facts.weights, fused))
        return tuple(call for call in calls if call.shape.m and call.shape.n)

    @cached_property
    def main(self) -> DenseCall | None:
        """The one that a choice is for."""
        return max(self.passes, key=lambda call: call.shape.n, default=None)

    @cached_property
    def _ranked(self) -> dict[DenseCall, list[Choice]]:
        return {call: ranked_choices(call) for call in self.passes}

    def choices(self, choice: Choice, lead: DenseCall | None = None) -> list[tuple[DenseCall, Choice]]:
        """The other GEMMs take their best choice among those that can share the activations of `lead`, or `main`."""

        def differences(other: Choice) -> tuple[bool, bool]:
            return other["tile_m"] != dict(choice.settings).get(
                "tile_m", other["tile_m"]
            ), other.kernel != choice.kernel

        return [(c, choice if c is (lead or self.main) else min(self._ranked[c], key=differences)) for c in self.passes]


def fused_candidates(call: FusedCall, algorithms: int = 0) -> list[Choice]:
    if call.main is None:
        return [Choice("stream")]
    found = candidates(call.main, algorithms)
    if len(call.passes) == 1:
        return found
    return sorted(found, key=lambda choice: sum(microseconds(*pair) for pair in call.choices(choice)))


def fused_steps(call: FusedCall, choices: Sequence[tuple[DenseCall, Choice]]) -> LaunchSequence:
    op, writer = call.problem.op, DenseWriter()
    (tokens, slots, *_), form = call.problem.sizes, flat_form(op)
    for each in call.passes:
        assert each.fused is not None
        for output, width in zip(each.fused.epilogue.outputs, each.fused.widths, strict=True):
            if (name := output.op.output.name) not in (y.name for y in op.outputs):
                writer.buffers[name] = writer.reserve(tokens * slots * width * 4)
    for each, own in choices:
        writer.write(each, own)
    if form.sums_slots:
        gemm, n = form.gemms[-1].op, widths(call.problem)[-1]
        operands = (Tensor(tensor.name, gemm.output.dtype, tensor.layout) for tensor in (gemm.x, gemm.w))
        y = Tensor(op.output.name, op.output.dtype, gemm.output.layout)
        total = Op("sum_slots", "contraction", tuple(operands), (y,), (ACC,))
        writer.sum_slots(DenseCall(total, MatrixShape(tokens, n, 0), call.machine), gemm.output.name, slots)
    return writer.sequence()
