"""Compiles and links kernels for macOS on Arm with zig, which needs no Mac. Nothing is run.

It takes a few units that between them use every template and every statement of Arm assembly, and fails if a template
is left out. With --all it takes every unit of its ops, for each instruction set.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

from kgen.emitters.c import gemm_sources, igemm, unit
from kgen.emitters.c.igemm_method import SLIDES, arithmetic_for
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.method import Floats, method_for
from kgen.emitters.c.target import TARGET
from kgen.emitters.quantizer import quantizer_source
from kgen.emitters.source import Source, templates
from kgen.ops.library import load_op
from kgen.runtime.c.processor import thread_count
from kgen.spec.dtypes import F32
from kgen.toolchain import cc

OPS = ["linear_w8a8", "linear_q4_k_a8", "linear_q8_0_a8", "conv2d_w8a8", "attention_q8_0_a8"]
ON_ONE_ISA = ["attention", "linear_iq2_xxs_a8", "linear_tq1_0_a8", "linear_nf4", "linear_mxfp4_a4", "dequantize_q4_0"]
ON_ONE_ISA += ["quantize_q8_0", "quantize_u8", "softmax_u8", "max_pool2d_u8", "rope", "top_k", "hadamard"]
# The C library is for Linux, a header's plan is made of a whole model, and the rest are for x86 alone.
NOT_FOR_MACOS = re.compile("library/|serial_plan|pairs/|winograd")


def units(isa: Isa, is_first: bool) -> Iterator[Source]:
    for name in OPS + ON_ONE_ISA * is_first:
        yield from TARGET.sources(load_op(name), isa.name)
    if is_first:  # those that no op usually needs
        convolution, floats = load_op("conv2d_w8a8"), method_for(load_op("linear_nf4"), isa)
        assert isinstance(floats, Floats)
        late, depthwise = arithmetic_for(convolution, isa, False, False), arithmetic_for(convolution, isa, True, True)
        yield from igemm._sources(convolution, late, igemm.unfolded(convolution, late), False, True).values()
        yield igemm._microkernel(replace(depthwise, slide=SLIDES[0]))
        yield from (gemm_sources.sum_slots_source(F32, isa), gemm_sources.picked_rows_source(floats, "nf4"))
        yield from (unit.unit("serial", "", isa, "serial"), quantizer_source(isa.name))


def rendered_units() -> tuple[dict[Source, set[str]], set[str]]:
    """Each with its templates and its assembly; and the templates that none has."""
    environment, seen, used = templates("kgen.emitters.c"), set[str](), dict[Source, set[str]]()
    get_template = environment.get_template

    def watched(name: str, *more: Any) -> Any:
        seen.add(name)
        return get_template(name, *more)

    def finished(*fields: Any) -> Source:
        used[source := Source(*fields)] = set(seen)
        seen.clear()
        return source

    arm = [isa for isa in ISAS.values() if isa.architecture == "aarch64"]
    with mock.patch.object(environment, "get_template", watched), mock.patch.object(unit, "Source", finished):
        sources = [source for isa in arm for source in units(isa, isa is arm[0])]
    found = {s: used.get(s, {s.name}) | {s.machine, *re.findall(r'__asm__\("[^"]+', s.text)} for s in sources}
    own = {name for name in environment.list_templates() if name.endswith(".c.j2") and not NOT_FOR_MACOS.search(name)}
    return found, own.difference(*used.values())


def fewest(found: dict[Source, set[str]]) -> Iterator[Source]:
    wanted = set().union(*found.values())
    while wanted:
        yield (best := max(found, key=lambda source: (len(found[source] & wanted), -len(source.text))))
        wanted -= found[best]


def fault(source: Source) -> str:
    with tempfile.TemporaryDirectory() as folder:
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos", "-g0", *cc.flags_for_zig(source)]
        command = [*zig, "-x", "c", "-", "-o", f"{folder}/unit.dylib"]
        done = subprocess.run(command, input=source.text, text=True, capture_output=True)
    return f"{source.name}:\n{done.stderr}" if done.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    takes_all, (found, left_out) = parser.parse_args().all, rendered_units()
    sources = list(found if takes_all else fewest(found))
    with ThreadPoolExecutor(thread_count()) as compilers:
        faults = [each for each in compilers.map(fault, sources) if each]
    print(*faults, f"{len(sources) - len(faults)} of {len(sources)} units build for macOS on Arm", sep="\n")
    if left_out:
        print(f"No unit uses {', '.join(sorted(left_out))}. Add an op that does")
    return int(bool(faults or left_out))


if __name__ == "__main__":
    sys.exit(main())
