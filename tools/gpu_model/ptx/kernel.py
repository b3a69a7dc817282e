"""Decodes one kernel's body into the interpreter's arrays."""

import re
from dataclasses import dataclass

from ..codes import OPERATIONS, SHARED_BASE, TYPES, Flag
from ..errors import UnsupportedPtx
from .form import Form, Members
from .module import Entry, PtxModule, Variable, variables
from .opcodes import decode_opcode
from .slots import Slots

PARAMETERS = "<parameters>"  # the symbol of the parameter block

_STATEMENT = re.compile(r"(\s*)(?:([{};])|([\w$]+)\s*:|(?:@(!?)\s*([\w$%]+)\s+)?([\w.:]+)([^;]*);|(\S))")
_OPERAND = re.compile(r"\[[^]]*\]|[^\s,{}|]+")
_BRANCH_TABLE = re.compile(r"([\w$]+)\s*:\s*\.branchtargets([^;]*);")
_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
_CLOCKS = {"%clock", "%clock64", "%globaltimer"}


@dataclass
class Kernel:
    code: list[list[int]]  # rows of Instruction in csrc/model.h
    operands: list[int]
    constants: list[tuple[str, int]]  # a symbol or "", and what is added to its address
    slots: int
    static_shared: int  # the bytes before dynamic shared memory
    local_bytes: int


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def lay_out(declared: list[Variable], start: int = 0) -> tuple[dict[str, int], int]:
    """Each variable's offset, and the end of the last."""
    offsets = {}
    for variable in declared:
        offsets[variable.name] = round_up(start, variable.alignment)
        start = offsets[variable.name] + variable.size
    return offsets, start


class _Decoder:
    def __init__(self, module: PtxModule, entry: Entry) -> None:
        self.entry = entry
        self.slots = Slots()
        self.code: list[list[int]] = []
        self.operands: list[int] = []
        self.line = entry.line
        self.labels: list[dict[str, int]] = [{}]
        self.branches: list[tuple[list[int], str, list[dict[str, int]]]] = []
        self.tables = dict(_BRANCH_TABLE.findall(entry.body) if ".branchtargets" in entry.body else ())
        self._place_variables(module)

    def _place_variables(self, module: PtxModule) -> None:
        own = re.findall(r"(?:^|[\s;{])(\.(?:shared|local)\s[^;]*;)", self.entry.body)
        declared = [v for v in module.variables if v.name in self.entry.body] + variables("".join(own))
        shared, end = lay_out([v for v in declared if v.space == "shared" and v.size], SHARED_BASE)
        dynamic = [v for v in declared if v.space == "shared" and not v.size]
        end = round_up(end, max((v.alignment for v in dynamic), default=1))
        local, local_end = lay_out([v for v in declared if v.space == "local"])
        self.static_shared, self.local_bytes = end - SHARED_BASE, round_up(local_end, 16)
        self.slots.symbols = {
            **{name: ("", offset) for name, offset in (shared | local | {v.name: end for v in dynamic}).items()},
            **{name: (PARAMETERS, offset) for name, offset in lay_out(self.entry.parameters)[0].items()},
            **{v.name: (v.name, 0) for v in declared if v.space in ("global", "const")},
        }

    def decode(self) -> Kernel:
        for space, mark, label, negated, guard, opcode, text, stray in _STATEMENT.findall(self.entry.body):
            self.line += space.count("\n")
            if stray:
                raise UnsupportedPtx(f"cannot read a statement that starts with {stray}")
            if label:
                self.labels[-1][label] = len(self.code)
            elif mark == "{":
                self.slots.open_scope()
                self.labels.append({})
            elif mark == "}":
                self.slots.close_scope()
                self.labels.pop()
            elif opcode.startswith("."):
                self._directive(opcode, text)
            elif opcode:
                self._instruction(decode_opcode(opcode), text.strip(), guard, bool(negated))
            self.line += text.count("\n")
        self._emit(Form("exit"), [], 0)
        for row, label, scopes in self.branches:
            row[-1] = next(scope[label] for scope in reversed(scopes) if label in scope)
        constants = list(self.slots.constants)
        return Kernel(self.code, self.operands, constants, self.slots.count, self.static_shared, self.local_bytes)

    def _directive(self, opcode: str, text: str) -> None:
        if opcode.startswith(".reg"):
            self.slots.declare(opcode + text)
        elif opcode == ".param":
            raise UnsupportedPtx("function calls are not modelled; mark device functions __forceinline__")
        elif opcode not in (".shared", ".local", ".pragma", ".branchtargets"):
            raise UnsupportedPtx(f"the directive {opcode} is not modelled")

    def _emit(
        self, form: Form, operands: list[int], results: int, op: str = "", flags: int = 0, guard: int = 0
    ) -> None:
        members = 0
        if form.members is not Members.NONE:
            members = self.slots.constant(2**32 - 1) if form.members is Members.WARP else operands[-1]
        meaning = [_NUMBERS[op or form.op], TYPES[form.type], TYPES[form.source_type], form.mode, form.space]
        place = [results, len(operands), len(self.operands), form.vector]
        self.code.append([*meaning, form.flags | flags, self.line, guard, members, *place])
        self.operands += operands

    def _computed(self, op: str, *sources: int) -> int:
        """Emits an instruction for an operand that the interpreter cannot read directly."""
        slot = self.slots.fresh()
        self._emit(Form(op), [slot, *sources], 1)
        return slot

    def _operands(self, form: Form, text: str) -> list[int]:
        names, slots = self.slots.names, []
        for token in _OPERAND.findall(text):
            if token in names:
                slots.append(names[token])
            elif token[0] == "[":
                slots += self.slots.address(token)
            elif token[0] == "!":
                slots.append(self._computed("not", self.slots.value(token[1:])))
            elif token in _CLOCKS:
                slots.append(self._computed("clock"))
            else:
                wide = (form.source_type if form.op == "cvt" else form.type) in ("f64", "u64")
                slots.append(self.slots.value(token, 64 if wide else 32))
        return slots

    def _branch(self, label: str, flags: int = 0, guard: int = 0) -> None:
        self._emit(Form("bra"), [], 0, "bra", flags, guard)
        self.branches.append((self.code[-1], label, self.labels.copy()))

    def _instruction(self, form: Form, text: str, guard_name: str, negated: bool) -> None:
        if form.op == "nop":
            return
        guard = self.slots.value(guard_name) if guard_name else 0
        op, flags = form.op, int(Flag.NEGATED) if negated else 0
        if op == "bra":
            return self._branch(text, flags, guard)
        if op == "branch_index":
            index, table = _OPERAND.findall(text)
            labels = _OPERAND.findall(self.tables[table])
            self._emit(form, [self.slots.value(index), self.slots.constant(len(labels))], 0, op, flags, guard)
            self.code[-1][-1] = len(self.code) + 1  # a table of branches, which lanes that the guard excludes jump over
            self._emit(Form("bra", vector=len(self.code) + 1 + len(labels)), [], 0)
            for label in labels:
                self._branch(label)
            return
        operands = self._operands(form, text)
        results = 0
        if form.has_result:
            results = text.partition("}")[0].count(",") + 1 if text[0] == "{" else 1 + ("|" in text)
        if op == "mov" and len(operands) > 2:
            op = "unpack" if results > 1 else "pack"
        elif op == "lop3" and results > 1:
            raise UnsupportedPtx("lop3 with a predicate is not modelled")
        elif op == "cp_async" and len(operands) > 5 and operands[5] in self.slots.predicates:
            flags |= Flag.PREDICATE.value
        elif op == "wgmma":
            in_registers = text.count("{") == 2
            flags |= Flag.A_IN_REGISTERS.value if in_registers else 0
            transposes = operands[results + (8 if in_registers else 5) :]
            is_transposed = [slot != self.slots.constant(0) for slot in transposes]
            if any(is_transposed[:-1]):
                raise UnsupportedPtx("wgmma is modelled only for a K-major A")
            flags |= Flag.TRANS.value if any(is_transposed) else 0
        self._emit(form, operands, results, op, flags, guard)


def decode_kernel(module: PtxModule, entry: Entry) -> Kernel:
    decoder = _Decoder(module, entry)
    try:
        return decoder.decode()
    except UnsupportedPtx as reason:
        raise UnsupportedPtx(f"PTX line {decoder.line}: {reason}") from None
