"""The attention family. One kernel runs the softmax of every op; each encoding of K or V adds only what reads it."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, Literal

from kgen.emitters.block_decoder import BlockDecoder
from kgen.emitters.c import printing
from kgen.emitters.c.attention_records import AttentionSlot, ElementType
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels, PackerRunner, isa_of, size_terms
from kgen.emitters.c.planner_records import AttentionSet, AttentionVariant
from kgen.emitters.c.stored_codes import stored_float, stored_levels, unpacked_levels
from kgen.emitters.c.unit import kernel_unit, runtime_source
from kgen.emitters.literals import table
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.formats.normal import reduction
from kgen.ir.attention import caches, named, stored_slots
from kgen.ir.functions import tanh
from kgen.ir.op import Op, Tensor
from kgen.ir.printer import render_program
from kgen.ir.program import Builder, Step
from kgen.ops.attention import MAX_CACHE_ARRAYS
from kgen.reference.activations import CODE_LIMIT
from kgen.spec.dtypes import F32, I8, I16, DType
from kgen.spec.format import Format

_LONGEST_RUN = 8


class AttentionFamily:
    name = "attention"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.kind == "attention"

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        """They serve every shape, all strides, and each type of q."""
        k, v = caches(op)
        types = itertools.product(k.choices or [k.dtype], v.choices or [v.dtype])
        sets = [attention_kernels(op.with_dtypes({k.name: a, v.name: b}), ISAS[machine]) for a, b in types]
        variants = (variant for kernels in sets for variant in kernels.variants)
        return list(dict.fromkeys([runtime_source(), *(s for variant in variants for s in variant().values())]))

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        return {}, {}

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return attention_kernels(op, isa_of(packed))


@dataclass(frozen=True)
class KeySums:
    """How keys meet quantized queries. Formats that agree in this share the microkernel."""

    sub_block: int  # elements that are summed in integers
    products: Literal["bytes", "pairs", "words"]  # by a dot product of bytes, in 16 bits for a `run`, or widened
    run: int
    lowest: int  # a code is its level less this
    has_offsets: bool

    @property
    def code_bytes(self) -> int:
        return 2 if self.products == "words" else 1


def key_sums(op: Op, isa: Isa) -> KeySums | None:
    """None if the products are taken in floats: q is not quantized, or K's levels or groups do not suit integers."""
    fmt, block = caches(op)[0].format, op.x.compute_block
    if not (fmt and block):
        return None
    plan = reduction(fmt)
    form, sub_block = plan.form, math.gcd(plan.form.group, fmt.weights, block)
    if form.kind == "float_table" or plan.invalid_code is not None or sub_block % 4:
        return None
    least, most, sums = int(min(form.levels)), int(max(form.levels)), partial(KeySums, has_offsets=bool(form.offsets))
    if max(-least, most) > I16.high:
        return None
    if isa.has_dot:
        fits = least >= I8.low and most <= I8.high
        return sums(sub_block, "bytes", 1, (0 if fits else least - int(I8.low)) if isa.signed_dot else least)
    safe = min(int(I16.high) // (2 * CODE_LIMIT * max(most - least, 1)), _LONGEST_RUN)
    run = max((run for run in range(1, safe + 1) if sub_block // 4 % run == 0), default=0)
    return sums(sub_block, "pairs", run, least) if run > 1 else sums(sub_block, "words", 1, 0)


@lru_cache(maxsize=1024)
def attention_kernels(op: Op, isa: Isa) -> LayerKernels:
    """The second variant, if there is one, is for heads that are not whole vectors. It reads no floats in place."""
    k, v = caches(op)
    tensors = [op.output if role == AttentionSlot.Y else named(op, role.name.lower()) for role in AttentionSlot][:-1]
    slots = [*(tensor.slot if tensor else None for tensor in tensors), *stored_slots(k), *stored_slots(v)]
    facts = AttentionSet(len(stored_slots(k)), op.x.compute_block)
    if sums := key_sums(op, isa):
        facts.sub_block, facts.code_bytes, facts.lowest = sums.sub_block, sums.code_bytes, sums.lowest
    facts.key_row_bytes, facts.value_row_bytes = _row_bytes(k), _row_bytes(v)
    facts.types[: len(slots)] = [ElementType[slot.dtype.name.upper()] if slot else 0 for slot in slots]
    in_place = dict.fromkeys([(not k.format, not v.format), (False, False)])
    variants = [(AttentionVariant(*reads), partial(_sources, op, isa, *reads)) for reads in in_place]
    return LayerKernels(op, isa, slots, variants, attention=facts)


def _row_bytes(cache: Tensor) -> Any:
    """Of its largest array."""
    if fmt := cache.format:
        return size_terms([(fmt.weights, fmt.parts[0].block_bytes), (0, fmt.parts[0].row_bytes(0))])
    return size_terms([(1, cache.dtype.size)])


def _sources(op: Op, isa: Isa, reads_keys: bool, reads_values: bool) -> dict[str, Source]:
    k, v = caches(op)
    sources = {
        "run": _item(isa),
        "decode_keys": _read_blocks(k.format, isa, None) if k.format else _read_floats(k.dtype, isa),
        "decode_values": _read_blocks(v.format, isa, None) if v.format else _read_floats(v.dtype, isa),
        "score_quad": _quad("score", k.dtype if reads_keys else F32, isa),
        "add_quad": _quad("add", v.dtype if reads_values else F32, isa),
    }
    if k.format and (sums := key_sums(op, isa)):
        sources |= {"pack_keys": _read_blocks(k.format, isa, sums), "score_panel": _panel(replace(sums, lowest=0), isa)}
    return sources


@cache
def _item(isa: Isa) -> Source:
    heading = ["One item of attention: some rows by some keys, with an online softmax."]
    context = {"tanh": _Tanh().lines, "dtype": F32, "most_arrays": MAX_CACHE_ARRAYS}
    return kernel_unit(["attention"], heading, isa, "attention/item", **context)


class _Tanh:
    """The statements that compute it of `x`, and last the name of the result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        builder = Builder()
        program = builder.finish(tanh(builder.apply("load", detail="x")))
        results = render_program(program, printing.DIALECT, self)
        self.lines += results

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        return str(step.detail)

    def declare(self, index: int, step: Step, expression: str) -> str:
        statement, name = printing.declaration(f"t{index}", expression, is_integer=False, is_gang=False)
        self.lines.append(statement)
        return name


@cache
def _quad(work: Literal["score", "add"], dtype: DType, isa: Isa) -> Source:
    heading = {
        "score": f"The scores of up to four queries, by keys of {dtype}.",
        "add": f"Adds values of {dtype}, weighted, to up to four outputs.",
    }
    return kernel_unit(["attention", work, dtype], [heading[work]], isa, f"attention/{work}_quad", dtype=dtype)


@cache
def _panel(sums: KeySums, isa: Isa) -> Source:
    words = ["attention_score", sums.products, sums.sub_block, *["offsets"] * sums.has_offsets]
    heading = ["The scores of a panel of quantized queries, by keys of integer codes."]
    steps = sums.sub_block * sums.code_bytes // 4
    return kernel_unit(words, heading, isa, "attention/score_panel", sums=sums, steps=steps)


@cache
def _read_floats(dtype: DType, isa: Isa) -> Source:
    heading = [f"Reads keys or values of {dtype} into a tile of floats."]
    return kernel_unit(["attention_read", dtype], heading, isa, "attention/read_floats", dtype=dtype)


@lru_cache(maxsize=512)
def _read_blocks(fmt: Format, isa: Isa, sums: KeySums | None) -> Source:
    decoder = BlockDecoder(fmt, stored_float)
    levels, context = decoder.form.levels, dict[str, Any](decoder=decoder, sums=sums, parts=fmt.parts)
    if not sums:
        context["vector_level"] = unpacked_levels(decoder, isa.lanes)
    elif decoder.has_table:
        decoder.reader.tables[-1] = table("int16_t", "levels", [int(level) - sums.lowest for level in levels])
        context["code"] = "levels[u.codes[i]]"
    else:
        context["code"] = f"u.codes[i] + {int(levels[0]) - sums.lowest}"
    context["stored_levels"] = not sums and stored_levels(decoder, isa.lanes)
    heading = [f"Reads stored blocks of {fmt.name} into a tile of {'integer codes' if sums else 'floats'}."]
    words = ["attention", "pack" if sums else "read", fmt.name]
    return kernel_unit(words, heading, isa, "attention/read_blocks", **context)
