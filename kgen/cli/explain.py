"""`kgen explain`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.options import A8, Inputs, KvCache, Shapes, Target, XType, are_models, is_checkpoint, named_ops, op_cases
from kgen.cli.terminal import counted, print_table
from kgen.emitters.target import check_target, target_named, targets, usual_constants
from kgen.ir.epilogue import epilogue
from kgen.ir.fused import fused_form
from kgen.ir.op import Op, Tensor
from kgen.ir.printer import Dialect, render_program
from kgen.ir.program import Program, Step
from kgen.ir.quantize import expanded
from kgen.ir.reductions import RowStage
from kgen.ir.split import TEMPORARY, split
from kgen.runtime import records
from kgen.spec.document import read_document
from kgen.spec.format import read_format
from kgen.spec.search import find_spec, is_path, list_specs
from kgen.tuning.workbench import Workbench

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_MOST_CANDIDATES = 8


def explain(
    name: Annotated[str, typer.Argument(help="An op or a format, by name or path, or a model.")],
    shape: Shapes = None,
    target: Target = "c",
    dtype: XType = None,
    steps: Annotated[bool, typer.Option("--steps", help="List the float32 steps of the epilogue.")] = False,
    inputs: Inputs = None,
    draw: Annotated[Path | None, typer.Option(help="Draws a model's graph in this .svg file.")] = None,
    kv_cache: KvCache = "f16",
    a8: A8 = True,
) -> None:
    """Shows what an op, a format or a model became, and why."""
    if name.lower().endswith(".gguf") or is_checkpoint(name):
        from kgen.cli.language_models import explain_language_model
        from kgen.tuning.language_runs import language_runs

        explain_language_model(language_runs(name, target, shape or [], kv_cache, a8), draw, steps)
        return
    if are_models([name], inputs, draw):
        from kgen.cli.models import explain_model

        explain_model(name, target, shape or [], inputs, draw, steps)
        return
    if _is_format(name):
        from kgen.cli.explain_format import show

        show(read_format(name))
        return
    if all(each.name != target for each in targets()):
        check_target(target)
    for case in op_cases(named_ops([name]), shape):
        _print_op(case.op, steps, target)
        if describe := next((each.describe_op for each in targets() if each.name == target), None):
            print("\n".join(describe(case.op)))
            continue
        for bench in case.workbenches(target, dtype):
            print(f"\n{bench.shape} on {bench.layer.target}, with {bench.layer.packed_bytes:,} bytes packed:")
            if len(bench.layer.stages) == 1:
                _print_selection(bench)
            else:
                _print_stages(bench)


def _is_format(name: str) -> bool:
    base = name.rpartition("(")[0].strip() if name.endswith(")") else name
    if not is_path(base):
        return base.lower() in list_specs("format")
    return "format" in read_document(find_spec("op", base)).data


def _print_op(op: Op, list_steps: bool, target: str) -> None:
    print(f"{op.name}: {op.yaml_kind or op.kind}\n")
    print_table(("tensor", "type", "layout", "meaning"), [row for tensor in op.tensors for row in _rows(op, tensor)])
    for output, fusion in () if op.is_decode or op.kind == "attention" else zip(op.outputs, op.fusions, strict=True):
        print(f"\nFusion{f' of {output.name}' * (len(op.outputs) > 1)}: {fusion}")
    stages = split(op, usual_constants(op), target_named(target).fuses)
    if len(stages) > 1:
        print(f"\nNo kernel runs it whole, so the general family runs it as {len(stages)} ops, one after another.")
    for number, (part, slots, reason) in enumerate(stages, 1):
        if len(stages) > 1:
            read, written = (", ".join(_outer(slots, t) for t in group) for group in (part.inputs, part.outputs))
            print(f"\nOp {number}: a {part.kind} from {read} to {written}" + f" ({reason})" * bool(reason))
        if part.kind == "attention":
            queries = ", over queries that are quantized to int8" if part.x.compute_block else ""
            print(f"\nScores: in float32{queries}\nSoftmax: online, one tile of keys at a time")
        elif part.is_fused:
            _print_fused(part, list_steps)
        elif not part.is_decode:
            _print_program(part, list_steps)
    for target, setting, values in op.launch:
        print(f"Launch: on {target}, {setting} is {' or '.join(map(str, values))}")


def _outer(slots: Mapping[str, str], tensor: Tensor) -> str:
    """A stage's tensor, as the whole op calls it. A temporary keeps its mark."""
    name = slots.get(tensor.name, tensor.name)
    return TEMPORARY + name.lstrip(f"{TEMPORARY}_") if name[0] in f"{TEMPORARY}_" else name


def _print_fused(op: Op, list_steps: bool) -> None:
    form = fused_form(op)
    assert form is not None
    if form.prologue:
        print(f"\nWhile {op.x.name} is loaded:")
        _print_program(form.prologue, list_steps)
    for matmul, is_last in form.gemms:
        rows = f", on the rows that {op.index.name} gives each expert" if op.index else ""
        print(f"\nBy {matmul.w.name}{rows}{'' if is_last else ', whose sums are kept for a later epilogue'}:")
        _print_program(matmul, list_steps)
    if form.sums_slots:
        print(f"\nThen the sum over {', '.join(form.slots)}, in float32")


def _print_program(op: Op, list_steps: bool) -> None:
    plan = epilogue(op)
    for number, stage in enumerate(plan.stages):
        function = stage.function if isinstance(stage, RowStage) else stage.combine
        print(f"Stage {number}: the {function} over {', '.join(op.over)}")
        if list_steps:
            print("\n".join(f"  {line}" for line in _Listing(stage.program).lines))
    if op.is_gemm:
        exact = "exact, in integers" if op.sum_type.is_integer else "in float32"
        exact += f", over activations that are quantized to {op.x.compute.codes}" if op.x.compute_block else ""
        print(f"Sum: {exact}" + (f", with {plan.bias.name} added before any rounding" if plan.bias else ""))
    if plan.program:
        each = sum(step.axes == "MN" and bool(step.arguments) for step in expanded(plan.program).steps)
        operations = counted(each, f"{'int64' if op.is_integer else 'float32'} operation")
        stored = (
            f"the quick quantizer of {op.encodes[0].name}" if op.encodes else f"one conversion to {op.output.dtype}"
        )
        print(f"Epilogue: {operations} for each element, then {stored}")
        if list_steps:
            print("\n".join(f"  {line}" for line in _Listing(plan.program).lines))


def _rows(op: Op, tensor: Tensor) -> list[tuple[str, ...]]:
    layout = f"[{', '.join(tensor.layout)}]"
    if tensor.format:
        return [(tensor.name, tensor.format.name, layout, f"{tensor.format.bits_per_weight:g} bits a weight")]
    dtype = f"as {op.x.name}" if tensor.follows_x else " or ".join(map(str, tensor.choices or [tensor.dtype]))
    notes = ["the output" + ", updated in place" * op.is_scatter] if tensor in op.outputs else []
    if tensor.indexes:
        notes.append(f"positions along {tensor.indexes}")
    if op.prologue and tensor == op.x:
        notes.append(f"becomes {op.prologue}")
    if tensor.compute_block:
        notes.append(f"quantized to {tensor.compute.described(tensor.compute_block)}")
    if grid := tensor.grid:
        code = f"(code - {tensor.zero_point.name})" if tensor.zero_point else "code"
        unscaled = "codes on the accumulator's grid" if grid.accumulator else code
        notes.append(f"{code} * {tensor.scale.name}" if tensor.scale else unscaled)
        if tensor in op.outputs and tensor.scale:
            notes.append(f"rounded {grid.rounding.replace('_', ' ')} into [{grid.low:g}, {grid.high:g}]")
    returned = "computed and returned" if tensor.grid and tensor.grid.dynamic else ""
    counts = {axis: f"ceil({axis}/{length})" for axis, length in tensor.blocks.items()}
    slots = [
        (slot.name, str(slot.dtype), f"[{', '.join(counts.get(axis, axis) for axis in slot.layout)}]", returned)
        for slot in tensor.grid_slots
    ]
    return [(tensor.name, dtype, layout, "; ".join(notes)), *slots]


class _Listing:
    """A program as numbered lines."""

    def __init__(self, program: Program) -> None:
        self.lines: list[str] = []
        formats = {primitive: f"{{}} {operator} {{}}" for primitive, operator in _OPERATORS.items()}
        [result] = render_program(program, Dialect(formats, formats, "{:.9g}".format), self)
        self.lines.append(f"result = {result}")

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        if arguments:
            return f"{step.primitive}({', '.join(arguments)})"
        return f"stage{step.detail}" if step.primitive == "reduced" else str(step.detail or step.primitive)

    def declare(self, index: int, step: Step, expression: str) -> str:
        if not step.arguments:
            return expression
        self.lines.append(f"t{len(self.lines)} = {expression}")
        return f"t{len(self.lines) - 1}"


def _print_stages(bench: Workbench) -> None:
    for stage in dict.fromkeys(number for number, _ in bench.layer.signature(bench.tensors).problems):
        bench.stage = stage
        print(f"  Op {stage + 1}, general, at {bench.planned}:")
        _print_selection(bench)


def _print_selection(bench: Workbench) -> None:
    shape = bench.planned
    candidates = [str(choice) for choice in bench.candidates]
    stored = records.lookup(bench.tuning_key, shape)
    if stored in candidates:
        chosen = stored
        reason = f"a tuning record for up to {counted(records.bucket(records.sizes_of(shape).m), 'row')} names it"
    else:
        chosen = candidates[0]
        reason = "the cost model ranks it first, and nothing is tuned" if len(candidates) > 1 else "there is no other"
    for rank, candidate in enumerate(candidates):
        if candidate == chosen:
            print(f"  * {candidate}  (chosen: {reason})")
        elif rank < _MOST_CANDIDATES:
            print(f"    {candidate}")
    if len(candidates) > _MOST_CANDIDATES:
        print(f"    ... {len(candidates)} candidates in all")
