"""Writes the source of a TPC kernel: a skeleton, its decoder and epilogue, and the shared functions that they call."""

import re
from functools import cache, lru_cache
from typing import Any

from kgen.emitters.source import templates
from kgen.emitters.tpc.decoder import TpcDecoder
from kgen.emitters.tpc.packing import WORDS, signed_shift
from kgen.emitters.tpc.program import TpcCode, literal, place, render, stores
from kgen.emitters.tpc.schedule.kernel import LOCAL_VECTORS, REGISTERS, TpcKernel, parts_of
from kgen.errors import TargetError
from kgen.reference.activations import CODE_LIMIT

PACKAGE = "kgen.emitters.tpc"
_DEFINED = re.compile(r"^static inline \w+ (\w+)\(|^} (\w+);", re.MULTILINE)
_USED = re.compile(r"\b(?:[a-z]\w*(?=\()|[A-Z]\w*)")
_COMMENT = re.compile(r"//.*")


@lru_cache(maxsize=1024)
def kernel_source(kernel: TpcKernel) -> str:
    body = templates(PACKAGE).get_template(f"{kernel.skeleton}.c.j2").render(_context(kernel))
    return "\n\n".join([_heading(kernel), *_functions_for(body), body])


def _context(kernel: TpcKernel) -> dict[str, Any]:
    y, ((_, columns), (_, rows)) = kernel.outputs[0], kernel.space
    parts = parts_of(y.dtype) if kernel.skeleton in ("dequantize", "decode", "rows") else 4
    context = {"kernel": kernel, "y": y, "columns": columns, "rows": rows, "parts": range(parts)}
    if kernel.skeleton == "round_blocks":
        return context | {"code_limit": literal(CODE_LIMIT)}
    if kernel.skeleton == "integer":
        zero_point = kernel.x_zero_point and place(kernel.operand(kernel.x_zero_point))
        shift = signed_shift(kernel.inputs[0].dtype)
        return context | {"code": _integer_epilogue(kernel), "x_shift": shift, "zero_point_place": zero_point}
    if kernel.packing:
        context["d"] = decoder = TpcDecoder(kernel.packing)
        if kernel.skeleton == "dequantize":
            _check_local_memory(decoder, parts)
    if kernel.program:
        sums = [f"sums[row - top][{part}]" for part in range(parts) if kernel.skeleton == "rows"]
        context["code"] = render(kernel, kernel.program, parts, sums, {y.name: "scale" for y in kernel.outputs[1:]})
    if kernel.dynamic:
        context["sizes"] = render(kernel, kernel.dynamic[0], parts, prefix="p")
        context["scale"] = render(kernel, kernel.dynamic[1], 1, known={"largest": "largest"}, prefix="s")
    return context


def _integer_epilogue(kernel: TpcKernel) -> TpcCode:
    if kernel.program:
        exact = "from_wide_sum(as_int64(sum{0}), bias{0})" if kernel.bias else "from_int(sum{0})"
        return render(kernel, kernel.program, 4, [exact.format(part) for part in range(4)])
    exact = "v_i32_add_b(as_int64(sum{0}), bias{0}, SW_SAT)" if kernel.bias else "as_int64(sum{0})"
    return TpcCode(stores=stores(kernel.outputs[0], [exact.format(part) for part in range(4)]))


def _check_local_memory(decoder: TpcDecoder, parts: int) -> None:
    if parts * decoder.layers * (4 * len(decoder.terms) + 1) > LOCAL_VECTORS - REGISTERS:
        raise TargetError(f"with a scale for every {decoder.group} weights, it needs more than a TPC's local memory")


def _heading(kernel: TpcKernel) -> str:
    lines = [f"{kernel.guid}: written by kgen for Gaudi2. Tensors, fastest dim first:"]
    for operand in kernel.operands:
        lines.append(f"  {operand.name}: {operand.dtype} {{{', '.join(axis.extent for axis in operand.axes)}, batch}}")
    if packing := kernel.packing:
        lines.append(
            f"A panel of w has {packing.channels} channels: {packing.fixed_vectors} fixed vectors, then "
            f"{packing.step_vectors} of {packing.form.bits}-bit codes for each {packing.step} of K."
        )
        if packing.form.factors:
            lines.append(
                f"From vector `stream` on, each of the {WORDS} words holds a channel's factors: "
                f"{packing.row_bits} bits for the row, then {packing.block_bits} for each {packing.form.weights} of K."
            )
    return "\n".join(f"// {line}" for line in lines)


def _names_in(text: str) -> set[str]:
    return set(_USED.findall(_COMMENT.sub("", text)))


@cache
def _shared_functions() -> list[tuple[str, str, set[str]]]:
    """The name and text of each, and the names that it uses. None uses a later one."""
    files = (templates(PACKAGE).get_template(name).render() for name in ("numbers.c.j2", "exact.c.j2", "memory.c.j2"))
    texts = [text for file in files for text in file.strip().split("\n\n")]
    return [("".join(_DEFINED.findall(text)[0]), text, _names_in(text)) for text in texts]


def _functions_for(body: str) -> list[str]:
    """No more than it needs, since tpc-clang counts an unused function as an error."""
    needed, texts = _names_in(body), []
    for name, text, used in reversed(_shared_functions()):
        if name in needed:
            needed |= used
            texts.append(text)
    return texts[::-1]
