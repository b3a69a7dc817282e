"""Compiler flags that would change a kernel's results, or the floating-point state of the process that loads it."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from kgen.errors import TargetError

# As users write them, and as the drivers of GCC and Clang pass them on.
_UNSAFE = re.compile(
    r"""-Ofast
    | -f( fast-math | unsafe-math-optimizations | finite-math-only | associative-math | reciprocal-math
        | no-signed-zeros | approx-func | no-honor-(nans|infinities) | single-precision-constant
        | fp-contract=(?!off).* | fp-model=(fast|aggressive) | fp-eval-method=(double|extended)
        | denormal-fp-math(-f32)?=(?!ieee(,ieee)?$).*
        | short-enums | pack-struct(=.*)? | sso-struct=.* )
    | -m( fpmath=.*(387|both).* | no-sse2? | soft-float | pc(32|64|80) | daz-ftz | recip(=(?!none).*)?
        | low-precision-.* | reassociate | enable-no-(nans|infs) | enable-unsafe-fp-math )
    | .*\bcrt(fastmath|prec\d+)\.o""",
    re.VERBOSE,
)


@cache
def without_unsafe(compiler: str) -> str:
    """A compiler's command line, less those flags."""
    try:
        words = shlex.split(compiler)
    except ValueError:  # running it reports that
        return compiler
    kept = [word for word in words if not _UNSAFE.fullmatch(word)]
    return compiler if kept == words else shlex.join(kept)


@cache
def check_compiler(compiler: str, flags: Sequence[str], variable: str) -> None:
    """Asks the driver what it would run, which shows the flags that a script, a file or the environment adds."""
    with TemporaryDirectory() as folder:
        (empty := Path(folder, "empty.c")).touch()
        try:
            command = [*shlex.split(compiler), *flags, "-###", str(empty), "-o", str(empty.with_suffix(".so"))]
            commands = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
        except (OSError, ValueError):  # running it reports that
            return
    lines = (line for line in commands.splitlines() if line.startswith(" "))
    if found := next((word for line in lines for word in re.split(r'[\s"]+', line) if _UNSAFE.fullmatch(word)), None):
        raise TargetError(
            f"the compiler {compiler!r} adds {found}, which would change results or this process's floating-point "
            f"state. Name another in {variable}"
        )
