"""Scalar C, for any target, that makes one block of a format from its values, as `kgen.formats.quick` defines.

It is the inverse of `stored_blocks`, and its loops too have constant lengths, so that compilers make vector code of it.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from kgen.emitters.literals import literal, table
from kgen.emitters.stored_blocks import c_type, field_loops, step_length
from kgen.formats.inverse import holds_signs, preimages, reachable
from kgen.formats.normal import reduction
from kgen.formats.quick import QUIET_NANS, FactorRule, Ladder, quick_quantizer
from kgen.formats.recipe import Assemble, Concat, Join, Read, Remap, Step
from kgen.ir.op import EncodedPart
from kgen.ir.printer import Dialect, render_program
from kgen.ir.program import Program
from kgen.ir.program import Step as ProgramStep
from kgen.spec.format_layout import TRITS_A_BYTE, Field

_FLOATS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "product({}, {})", "div": "{} / {}", "sqrt": "root({})"},
    **{"min": "either({0} < {1}, {0}, {1})", "max": "either({0} > {1}, {0}, {1})"},
    **{"if_less": "either({} < {}, {}, {})", "if_nan": "either({0} != {0}, {1}, {2})"},
    "abs": "float_of(bits_of({}) & 0x7FFFFFFF)",
}
_DIALECT = Dialect(_FLOATS, {}, literal)
_MOST_COMPARED = 32  # thresholds, each of which is tested. More are searched by halves


class _BlockScope:
    def __init__(self, prefix: str, loads: dict[str, str]) -> None:
        self.prefix, self.loads, self.lines = prefix, loads, list[str]()

    def source(self, step: ProgramStep, arguments: Sequence[str]) -> str:
        return self.loads[str(step.detail)]

    def declare(self, index: int, step: ProgramStep, expression: str) -> str:
        if step.primitive == "load":
            return expression
        self.lines.append(f"const float {self.prefix}{index} = {expression};")
        return f"{self.prefix}{index}"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class BlockEncoder:
    """`statements` read the floats `x`, the statistics `row` and `peak`, and fill the bytes of `places`."""

    def __init__(self, encoded: EncodedPart) -> None:
        fmt, part, self.peak = encoded
        self.fmt, self.part, self.quick = fmt, fmt.parts[part], quick_quantizer(fmt, self.peak is not None)
        self.tables: list[str] = []
        self.statements: list[str] = []
        self._fields: dict[str, str] = {}  # the array of each field's entries
        self._spans: dict[str, int] = {}  # of the factors that are set, by name
        self._arrays = itertools.count()
        normal = reduction(fmt)
        for span in sorted({rule.factor.span for rule in self.quick.rules} - {0}):
            self.statements.append(f"statistics of{span}[{fmt.weights // span}];")
            self._loop(fmt.weights // span, f"of{span}[i] = statistics_of(x + {span} * i, {span});")
        for rule in self.quick.rules:
            self._set(rule)
        self._codes(normal.codes, normal.form.group or fmt.weights)
        self._invert(normal.codes, "codes", self.quick.size is not None)
        for rule in self.quick.rules:
            self._invert(normal.factors[rule.factor.name], f"stored_{rule.factor.name}")
        for field in fmt.fields:
            if field.part == self.part.name and field.name in self._fields:
                self._write(field, self._fields[field.name])
        self.has_row_factor = any(
            not (rule.factor.span or rule.is_of_tensor) and rule.wanted.loads for rule in self.quick.rules
        )

    @property
    def places(self) -> dict[str, int]:
        sizes = {"head": self.part.head_bytes, "block": self.part.block_bytes, "tail": self.part.tail_bytes}
        return {place: size for place, size in sizes.items() if size}

    def _loop(self, count: int, *body: str, counter: str = "i") -> None:
        head = f"for (int {counter} = 0; {counter} < {count}; {counter}++)"
        self.statements += [f"{head} {body[0]}"] if len(body) == 1 else [f"{head} {{", *_indented(body), "}"]

    def _table(self, kind: str, name: str, entries: Sequence[object]) -> str:
        name = f"{name}{len(self.tables)}"
        self.tables.append(table(kind, name, entries))
        return name

    def _printed(self, program: Program, name: str, first: str, more: dict[str, str]) -> list[str]:
        """Statements that give `name` the program's value. `first` is the column from which its factors are read."""
        loads = {
            factor: f"value_{factor}[{f'{first} / {span}' if 0 < span < self.fmt.weights else 0}]"
            for factor, span in self._spans.items()
        }
        scope = _BlockScope(name[0], loads | more)
        [value] = render_program(program, _DIALECT, scope)
        return [*scope.lines, f"const float {name} = {value};"]

    def _set(self, rule: FactorRule) -> None:
        factor, name = rule.factor, rule.factor.name
        count, source = (self.fmt.weights // factor.span, f"of{factor.span}[i].") if factor.span else (1, "row->")
        statistics = {key: source + key[1:] for key in rule.wanted.loads if key[0] == "@"}
        if rule.is_of_tensor:
            statistics |= {"@low": "(-peak)", "@high": "peak"}
        body = self._printed(rule.wanted, "wanted", f"{factor.span} * i", statistics)
        if rule.ladder:
            body += self._place(rule.ladder, "wanted")
            body.append(f"stored_{name}[i] = {self._stored(rule.ladder, 'wanted', 'place')};")
            values = "rung" if rule.ladder.is_even else self._floats("values", rule.ladder.values) + "[place]"
            body.append(f"value_{name}[i] = {values};")
        else:
            kind = str(factor.float_type)
            body.append(f"stored_{name}[i] = finite_or(nearest_{kind}(wanted), {QUIET_NANS[kind]:#x});")
            body.append(f"value_{name}[i] = {'1.0f / ' * factor.divides}value_of_{kind}(stored_{name}[i]);")
        self.statements += [f"float value_{name}[{count}];", f"uint32_t stored_{name}[{count}];"]
        self._loop(count, *body)
        self._spans[name] = factor.span

    def _floats(self, name: str, values: np.ndarray) -> str:
        return self._table("float", name, list(map(literal, values)))

    def _place(self, ladder: Ladder, value: str) -> list[str]:
        """Statements that find the `place` of a value."""
        zero = literal(ladder.values[ladder.zero_place])
        lines = [f"const float rung = either({value} == {value}, {value}, {zero});"]
        if ladder.is_even:
            lines.append(f"const int place = (int)rung - {int(ladder.values[0])};".replace("- -", "+ "))
        elif len(ladder.thresholds) <= _MOST_COMPARED:
            tests = " + ".join(f"(rung > {literal(threshold)})" for threshold in ladder.thresholds)
            lines += re.findall(r"\S.{0,100}(?:;|\+)", f"const int place = {tests or 0};")
        else:
            size = 1 << len(ladder.thresholds).bit_length()
            largest = np.finfo(np.float32).max
            name = self._floats("thresholds", np.append(ladder.thresholds, [largest] * (size - len(ladder.thresholds))))
            lines.append(f"const int place = count_below({name}, {size}, {len(ladder.thresholds)}, rung);")
        return lines

    def _stored(self, ladder: Ladder, value: str, place: str) -> str:
        stored = self._looked_up(ladder.stored, place)
        is_plain = ladder.for_nan == ladder.stored[ladder.zero_place]
        return stored if is_plain else f"{value} == {value} ? {stored} : {ladder.for_nan}"

    def _looked_up(self, entries: np.ndarray, index: str) -> str:
        places, first = np.arange(len(entries)), int(entries[0])
        if np.array_equal(entries, places + first):
            return f"{index} + {first}" if first else index
        if np.array_equal(entries, places ^ first):
            return f"({index} ^ {first})"
        return f"{self._table('uint8_t' if entries.max() < 256 else 'uint32_t', 'entries', entries.tolist())}[{index}]"

    def _codes(self, step: Step, group: int) -> None:
        quick, at = self.quick, f"{group} * group"
        terms = {"@x": f"x[{at} + i]", "@offset": "offset", "@inverse": "inverse"}
        each = [*self._printed(quick.level, "level", "", terms), *self._place(quick.levels, "level")]
        code = self._stored(quick.levels, "level", "place")
        is_looked_up = code.endswith("[place]")  # in a loop of its own, so that the search is vector code
        each.append(f"codes[{at} + i] = {'place' if is_looked_up else code};")
        if quick.size:
            self.statements.append(f"uint8_t weight_sizes[{self.fmt.weights}];")
            each += [
                *self._printed(quick.size, "size", "", {"@level": "level"}),
                f"weight_sizes[{at} + i] = (uint8_t)size;",
            ]
        body = self._printed(quick.offset, "offset", at, {}) if "@offset" in quick.level.loads else []
        body += [*self._printed(quick.inverse, "inverse", at, {}), f"for (int i = 0; i < {group}; i++) {{"]
        self.statements.append(f"{c_type(step)} codes[{self.fmt.weights}];")
        self._loop(self.fmt.weights // group, *body, *_indented(each), "}", counter="group")
        if is_looked_up:
            self._loop(self.fmt.weights, f"codes[i] = {code.replace('[place]', '[codes[i]]')};")

    def _pass_on(self, step: Step, *body: str, is_sized: bool = False) -> None:
        """`body` ends with an expression for entry i of the step."""
        name = f"step{next(self._arrays)}"
        self.statements.append(f"{c_type(step)} {name}[{max(step.entries, 1)}];")
        self._loop(max(step.entries, 1), *body[:-1], f"{name}[i] = {body[-1]};")
        self._invert(step, name, is_sized and step.entries == self.fmt.weights)

    def _invert(self, step: Step, wanted: str, is_sized: bool = False) -> None:
        """As `kgen.formats.inverse.invert` does."""
        count = max(step.entries, 1)
        match step:
            case Read(field):
                self._fields[field.name] = wanted
            case Assemble(fragments):
                shift = 0
                for field in fragments:
                    share = field.count // count
                    bits = f"{wanted}[i / {share}] >> ({shift} + i % {share} * {field.bits})"
                    self._pass_on(Read(field), f"{bits} & {(1 << field.bits) - 1}u")
                    shift += share * field.bits
            case Join(low, high):
                lower, upper = (f"{wanted}[{count // max(source.entries, 1)} * i]" for source in (low, high))
                self._pass_on(low, f"{lower} % {low.size}u" if high.size > 1 else lower, is_sized=is_sized)
                self._pass_on(high, f"{upper} / {low.size}u" if high.size > 1 else "0", is_sized=is_sized)
            case Concat(steps):
                for source, start in zip(
                    steps, itertools.accumulate((s.entries for s in steps), initial=0), strict=False
                ):
                    entry, most = f"{wanted}[{start} + i]", source.size - 1
                    self._pass_on(source, entry if source.size >= step.size else f"{entry} < {most} ? {entry} : {most}")
            case Remap(source, width=1):
                self._pass_on(source, self._looked_up(preimages(step), f"{wanted}[i]"), is_sized=is_sized)
            case Remap(source, entries, _, width):
                options = reachable(source)
                rows = self._table(c_type(step), "rows", np.reshape(entries, (-1, width))[options].ravel().tolist())
                error = f"{rows}[{width} * option + j] - (int){wanted}[{width} * i + j]"
                cost = f"weight_sizes[{width} * i + j] * " * (is_sized and holds_signs(step))
                search = [
                    "int nearest = 0; /* the first of the codebook's rows that lies nearest */",
                    f"for (int option = 0, least = 0x7FFFFFFF; option < {len(options)} && least; option++) {{",
                    "    int distance = 0;",
                    f"    for (int j = 0; j < {width}; j++) distance += {cost}squared({error});",
                    "    if (distance < least) nearest = option, least = distance;",
                    "}",
                ]
                self._pass_on(source, *search, self._looked_up(options, "nearest"))

    def _write(self, field: Field, entries: str) -> None:
        if step_length(Read(field)) > field.count:  # the last byte of trits is not full
            self.statements.append(f"uint8_t all_{entries}[{step_length(Read(field))}] = {{0}};")
            self._loop(field.count, f"all_{entries}[i] = {entries}[i];")
            entries = f"all_{entries}"
        loops, points = field_loops(field)
        body = []
        for entry, byte, bit, position in points:
            place, value = f"{field.place}{byte}", f"{entries}[{entry}]"
            if field.type == "trit":
                body.append(f"add_trit({place}, {bit}{position}, {value});")
            elif not bit and position % 8 + field.bits <= 8:
                body.append(f"({place})[{position // 8}] |= {value} << {position % 8};")
            else:
                body.append(f"put_bits({place}, {bit}{position}, {field.bits}, {value});")
        self.statements += [f"{loops}{{ /* {field.name} */", *_indented(body), "}"]
        if field.type == "trit":
            byte, whole = f"{field.place}[{field.start // 8} + i]", 3**TRITS_A_BYTE
            self._loop(step_length(Read(field)) // TRITS_A_BYTE, f"{byte} = ({byte} * 256 + {whole - 1}) / {whole};")
