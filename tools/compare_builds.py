"""Compares the machine code of two builds, to show that a change left the hot loops alone.

    kgen build linear_w8a8 conv2d_w8a8 --target c:avx2,cuda --arch sm_90a -o OLD    # and NEW, from the other tree
    python tools/compare_builds.py OLD NEW

It times nothing, so it also checks instruction sets and GPUs that are not at hand. Kernels may be renamed.

- C, on x86: each innermost loop with vector arithmetic must have a match in the op's new kernels. A match has the same
  count of each vector opcode, at most two more scalar instructions, and no more accesses to the stack.
- CUDA: the loops that hold an MMA must have the same opcodes in the same order. A kernel may grow by 2%, and may use
  no more registers or local memory.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility

_MORE_SCALARS = 2
_GROWTH = 1.02
_MOVES = re.compile(r"vmov|vzero")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str
    target: int | None  # of a branch


class VectorLoop(NamedTuple):
    kernel: str
    vectors: Counter[str]
    scalars: int
    stack_accesses: int

    def excess_over(self, old: "VectorLoop") -> tuple[int, int, int]:
        changed = (self.vectors - old.vectors) + (old.vectors - self.vectors)
        more_scalars = max(0, self.scalars - old.scalars - _MORE_SCALARS)
        return changed.total(), more_scalars, max(0, self.stack_accesses - old.stack_accesses)


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def _x86_code(binary: Path) -> list[Instruction]:
    lines = re.findall(r"^ *(\w+):\t(\S+) *(.*)", _output("objdump", "-d", "--no-show-raw-insn", binary), re.MULTILINE)
    return [
        Instruction(
            int(at, 16), opcode, rest, int(rest.split()[0], 16) if re.match(r"j\w+ \w+ <", f"{opcode} {rest}") else None
        )
        for at, opcode, rest in lines
        if "nop" not in opcode + rest
    ]


def _sass_code(binary: Path) -> list[Instruction]:
    text = _output(find_nvidia_binary_utility("nvdisasm"), "-c", binary)
    labels = {label: int(at, 16) for label, at in re.findall(r"^(\.L\w+):\s+/\*(\w+)\*/", text, re.MULTILINE)}
    return [
        Instruction(
            int(at, 16), opcode, rest, labels.get("".join(re.findall(r"\.L\w+", rest))) if "BRA" in opcode else None
        )
        for at, opcode, rest in re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+ +)?([A-Z][\w.]*)(.*);", text)
        if opcode != "NOP"
    ]


def _loops(code: Sequence[Instruction]) -> list[list[Instruction]]:
    """From the target of each backward branch to that branch."""
    spans = [(i.target, i.address) for i in code if i.target is not None and i.target < i.address]
    return [[i for i in code if start <= i.address <= end] for start, end in spans]


def _innermost(code: Sequence[Instruction], counts: Callable[[Instruction], bool]) -> list[list[Instruction]]:
    """Of the loops that hold an instruction that counts."""
    loops = [loop for loop in _loops(code) if any(map(counts, loop))]
    return [a for a in loops if not any(b is not a and a[0] <= b[0] and b[-1] <= a[-1] for b in loops)]


def _is_vector_arithmetic(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("v") and not _MOVES.match(instruction.opcode)


def _vector_loops(binaries: Sequence[Path]) -> Iterator[VectorLoop]:
    for binary in binaries:
        for loop in _innermost(_x86_code(binary), _is_vector_arithmetic):
            if not any(i.opcode in ("ret", "jmp") for i in loop):  # else it is a jump back from code that is set aside
                vectors = Counter(i.opcode for i in filter(_is_vector_arithmetic, loop))
                scalars = sum(not i.opcode.startswith("v") for i in loop)
                stack = sum(bool(re.search(r"\(%rsp|-0x\w+\(%rbp\)", i.operands)) for i in loop)
                yield VectorLoop(binary.stem, vectors, scalars, stack)


def c_differences(old: Sequence[Path], new: Sequence[Path]) -> Iterator[str]:
    offered = list(_vector_loops(new))
    for loop in _vector_loops(old):
        nearest = min(
            offered, key=lambda other: other.excess_over(loop), default=VectorLoop("nothing", Counter(), 0, 0)
        )
        if any(nearest.excess_over(loop)):
            yield (
                f"{loop.kernel} -> {nearest.kernel}: a loop of {loop.vectors.total()} vector instructions lost "
                f"{dict(loop.vectors - nearest.vectors)} and gained {dict(nearest.vectors - loop.vectors)}; "
                f"scalars {loop.scalars} -> {nearest.scalars}, stack {loop.stack_accesses} -> {nearest.stack_accesses}"
            )


def _main_loops(code: Sequence[Instruction]) -> list[list[str]]:
    return [[i.opcode for i in loop] for loop in _innermost(code, lambda i: "MMA" in i.opcode)]


def _resources(binary: Path) -> list[int]:
    log = binary.with_suffix(".log").read_text()
    return [int(re.findall(rf"(\d+) {what}", log)[0]) for what in ("registers", "bytes stack frame")]


def cuda_differences(old: Sequence[Path], new: Sequence[Path]) -> Iterator[str]:
    if len(old) != len(new):
        yield f"{len(old)} kernels became {len(new)}"
    for before, after in zip(old, new, strict=False):
        pair, a, b = f"{before.stem} -> {after.stem}", _sass_code(before), _sass_code(after)
        if _main_loops(a) != _main_loops(b):
            yield f"{pair}: main loops differ: {[*map(len, _main_loops(a))]} -> {[*map(len, _main_loops(b))]}"
        if len(b) > _GROWTH * len(a):
            yield f"{pair}: {len(a)} instructions became {len(b)}"
        if any(now > then for then, now in zip(_resources(before), _resources(after), strict=True)):
            yield f"{pair}: registers and local bytes {_resources(before)} became {_resources(after)}"


def _binaries(folder: Path) -> dict[tuple[str, str], list[Path]]:
    """By op and machine."""
    manifest = json.loads((folder / "manifest.json").read_text())
    return {
        (op, machine): [folder / manifest["kernels"][key]["binary"] for key in variant["kernels"]]
        for op, variants in manifest["ops"].items()
        for machine, variant in variants.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    arguments = parser.parse_args()
    old, new, count = _binaries(arguments.old), _binaries(arguments.new), 0
    for key in sorted(old.keys() & new.keys()):
        compare = {"c": c_differences, "cuda": cuda_differences}.get(key[1].partition(":")[0])
        if compare and old[key]:
            found = list(dict.fromkeys(compare(old[key], new[key])))
            print(f"{' on '.join(key)}: {'differs' if found else 'the same'}", *found, sep="\n    ")
            count += len(found)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
