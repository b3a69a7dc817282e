"""tools/emulate-gpu, around programs that know nothing of the model."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "emulate-gpu"
PROGRAM = """
from cuda.bindings import driver
from nvmath.bindings import cublasLt
driver.cuInit(0)
print(driver.cuDeviceGetName(64, 0)[1].split(b"\\0")[0].decode(), driver.cuDeviceGetCount()[1], cublasLt.get_version())
raise SystemExit(7)
"""


def emulate(*arguments):
    return subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True)


def test_a_command_and_its_children_see_the_model():
    done = emulate("--arch", "sm_89", "--devices", "2", "sh", "-c", '"$0" -c "$1"', sys.executable, PROGRAM)
    assert (done.stdout, done.returncode) == ("CPU model of sm_89 2 130100\n", 7), done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [([], 2, "give a command"), (["--devices", "0", "true"], 2, "at least 1"), (["./absent"], 127, "cannot run")],
)
def test_a_bad_command_line(arguments, status, message):
    done = emulate(*arguments)
    assert done.returncode == status
    assert message in done.stderr
