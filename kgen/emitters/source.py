"""What an emitter gives to the toolchain."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import jinja2


@dataclass(frozen=True)
class Source:
    """One self-contained translation unit."""

    name: str  # an identifier that says what it holds, and the stem of its files
    target: Literal["c", "cuda", "tpc"]
    machine: str  # an instruction set such as "avx2", or an architecture such as "sm_90a"
    text: str


@cache
def templates(package: str) -> jinja2.Environment:
    """The templates in `package`/templates, and those that all targets share."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("kgen.emitters")]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
