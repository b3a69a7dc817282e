"""Runs `kgen` and small scripts, in this process or in one of their own."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from kgen.cli.main import main

ROOT = Path(__file__).parents[1]


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def kgen(*arguments, status=0):
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code or 0
    ran = Ran(code, out.getvalue(), err.getvalue())
    assert ran.status == status, ran
    return ran


def start(*arguments, cwd=None, **variables):
    """A Python process with these arguments and further environment variables."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, cwd=cwd, **pipes)


def finish(process):
    """What it printed. It must succeed."""
    out, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    return out
