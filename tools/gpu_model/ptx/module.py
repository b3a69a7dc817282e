"""Splits a PTX module into its kernels and variables."""

import math
import re
import struct
from dataclasses import dataclass

from ..errors import UnsupportedPtx

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/|^\s*?\.(?:loc|file)\s[^\n]*', re.S | re.M)
_ROUTINE = re.compile(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_BRACE = re.compile(r"[{}]")
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?(?:\.v(\d)\s+)?\.([a-z]+)(\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)\s*((?:\[\d*\])*)\s*(?:=([^;]*))?"
)
_INTEGER = re.compile(r"-?(?:0[xX][\da-fA-F]+|0[bB][01]+|\d+)")


def literal(text: str, float_bits: int = 32) -> int:
    """The 64 bits of a PTX number. A float is given in the width of the instruction that uses it."""
    if _INTEGER.fullmatch(digits := text.rstrip("U")):
        return int(digits, 8 if digits.lstrip("-")[0] == "0" and digits.lstrip("-").isdigit() else 0) % 2**64
    prefix = text[:2].lower()
    if prefix == ("0d" if float_bits == 64 else "0f"):
        return int(text[2:], 16)
    try:
        value = struct.unpack(f">{prefix[1]}", bytes.fromhex(text[2:]))[0] if prefix in ("0f", "0d") else float(text)
    except ValueError:
        raise UnsupportedPtx(f"unknown operand {text}") from None
    return int.from_bytes(struct.pack("<d" if float_bits == 64 else "<f", value), "little")


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    alignment: int
    size: int  # 0 for dynamic shared memory
    element_size: int
    initializer: str

    def contents(self) -> bytes:
        items = re.findall(r"[^\s,{}]+", self.initializer)
        values = (literal(item, 8 * self.element_size).to_bytes(8, "little")[: self.element_size] for item in items)
        return b"".join(values).ljust(self.size, b"\0")


def variables(text: str) -> list[Variable]:
    found = []
    for space, alignment, vector, _, bits, name, sides, initializer in _VARIABLE.findall(text):
        size = int(bits) // 8 * int(vector or 1)
        count = math.prod(int(side or 0) for side in re.findall(r"\[(\d*)\]", sides))
        found.append(Variable(name, space, int(alignment or size), size * count, int(bits) // 8, initializer))
    return found


@dataclass(frozen=True)
class Entry:
    name: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # such as maxntid
    body: str
    line: int  # where the body starts


@dataclass(frozen=True)
class PtxModule:
    text: str
    target: str
    variables: list[Variable]
    entries: dict[str, Entry]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise UnsupportedPtx("a function has no closing brace")


def parse_module(original: str) -> PtxModule:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), original)
    target = re.search(r"\.target\s+(sm_\d+[af]?)", text)
    if not target:
        raise UnsupportedPtx("there is no .target directive")
    entries, declared, position = {}, [], 0
    while routine := _ROUTINE.search(text, position):
        declared += variables(text[position : routine.start()])
        kind, name, parameters, tuning, opener = routine.groups("")
        start = routine.end()
        position = _closing_brace(text, start) if opener == "{" else start
        if kind == "entry" and opener == "{":
            directives = {
                key: tuple(map(int, re.findall(r"\d+", values)))
                for key, values in re.findall(r"\.(\w+)([^.]*)", tuning)
            }
            line = text.count("\n", 0, start) + 1
            entries[name] = Entry(name, variables(parameters), directives, text[start:position], line)
    return PtxModule(original, target[1], declared + variables(text[position:]), entries)
