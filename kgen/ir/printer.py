"""Prints a program in any C-like language. This is the only loop that does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from kgen.ir.program import Program, Step
from kgen.ir.quantize import expanded


@dataclass(frozen=True)
class Dialect:
    """A format string for each primitive. A target may add primitives of its own, and rewrite programs to use them."""

    floats: Mapping[str, str]
    integers: Mapping[str, str]
    float_constant: Callable[[float], str]
    integer_constant: Callable[[int], str] = str

    def constant(self, value: float, is_integer: bool) -> str:
        return self.integer_constant(int(value)) if is_integer else self.float_constant(value)


class ProgramScope(Protocol):
    """The kernel that a program is printed into."""

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        """The expression for a step that the dialect lacks, such as a load."""

    def declare(self, index: int, step: Step, expression: str) -> str:
        """Adds a statement to the loop in which the step belongs, and returns how later ones refer to its value."""


def render_program(program: Program, dialect: Dialect, scope: ProgramScope) -> list[str]:
    """Returns the name of each result. Constants are written where they are used."""
    program = expanded(program)
    formats = dialect.integers if program.is_integer else dialect.floats
    names: list[str] = []
    for index, step in enumerate(program.steps):
        arguments = [names[argument] for argument in step.arguments]
        if step.primitive == "constant":
            assert isinstance(step.detail, int | float)
            names.append(dialect.constant(step.detail, program.is_integer))
        elif step.primitive in formats:
            names.append(scope.declare(index, step, formats[step.primitive].format(*arguments)))
        else:
            names.append(scope.declare(index, step, scope.source(step, arguments)))
    return [names[result] for result in program.results]
