"""No flag in CC changes results, or the floating-point state of the process."""

import ctypes

import numpy as np
import pytest

from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.toolchain import cc

PROBE = Source(
    "probe",
    "c",
    "portable",
    """enum small { ONE };
    void probe(float *x) {
        x[0] = x[0] + 12582912.0f - 12582912.0f;
        x[1] = x[1] / 7.0f;
        x[2] = x[2] != x[2];
        x[3] = (float)(x[3] * 0.1 - 1);
        x[4] = sizeof(enum small) + sizeof(struct { char a; int b; });
    }""",
)


@pytest.mark.parametrize(
    "flags",
    [
        "-ffast-math",
        "-Ofast",
        "-funsafe-math-optimizations",
        "-fassociative-math -fno-signed-zeros -fno-trapping-math -freciprocal-math -ffinite-math-only",
        "-fsingle-precision-constant -mfpmath=387 -mpc32 -mdaz-ftz -fshort-enums -fpack-struct",
    ],
)
def test_an_unsafe_flag_in_cc_is_left_out(monkeypatch, tmp_path, flags):
    monkeypatch.setenv("CC", f"{cc._compiler()} {flags}")
    x = np.float32([2.5, 45.5, np.nan, 10.000001, 0])
    want = [2, 6.5, 1, np.float32(float(x[3]) * 0.1 - 1), 12]
    ctypes.CDLL(str(cc.compile_into(PROBE, tmp_path))).probe(ctypes.c_void_p(x.ctypes.data))
    assert x.tolist() == want
    assert np.uint32(1).view(np.float32) * np.float32(1) != 0


@pytest.mark.parametrize("command", ['{cc} "$@" -ffast-math', '{cc} -fno-signed-zeros "$@"', '{cc} @{flags} "$@"'])
def test_a_script_that_adds_one_is_refused(monkeypatch, tmp_path, command):
    (flags := tmp_path / "flags").write_text("-ffinite-math-only")
    (script := tmp_path / "cc.sh").write_text(command.format(cc=cc._compiler(), flags=flags))
    monkeypatch.setenv("CC", f"sh {script}")
    with pytest.raises(TargetError, match=r"adds -[fm].*would change results"):
        cc.compile_into(PROBE, tmp_path)
