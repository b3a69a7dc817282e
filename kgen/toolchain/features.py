"""What this processor can run. Finding out needs no compiler."""

import ctypes
import platform
import sys
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from kgen.emitters.c.isa import ISAS, Feature

_GLIBC_LEAF_7_1, _AVX_VNNI_BIT = 6, 4  # in EAX


def architecture() -> str:
    return platform.machine().replace("arm64", "aarch64")


@cache
def present() -> set[str]:
    """The names of the features that the processor has, and whose registers the operating system saves."""
    if architecture() == "aarch64":
        known = {feature for isa in ISAS.values() if isa.architecture == "aarch64" for feature in isa.features}
        return {feature.name for feature in known if _has_arm_feature(feature)}
    found = {name for name, is_there in __cpu_features__.items() if is_there}
    return found | {"AVXVNNI"} if "AVX2" in found and _has_avx_vnni() else found


def sysctl(name: str) -> bytes:
    """A value of macOS. It is empty if this release or processor has none of that name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def sysctl_number(name: str) -> int:
    return int.from_bytes(sysctl(name), sys.byteorder)


def _has_arm_feature(feature: Feature) -> bool:
    if sys.platform == "darwin":
        return bool(sysctl_number(feature.sysctl))
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    entry, bit = feature.hwcap
    return bool(getauxval(entry) >> bit & 1)


def _has_avx_vnni() -> bool:
    """NumPy's table lacks it. From 2.33, glibc hands out what cpuid told this process; before, only Linux does."""
    if sys.platform != "linux":
        return False  # no Intel Mac has it
    if leaf := getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None):
        leaf.restype = ctypes.POINTER(ctypes.c_uint)
        return bool(leaf(_GLIBC_LEAF_7_1)[0] >> _AVX_VNNI_BIT & 1)
    listing = Path("/proc/cpuinfo")
    return listing.exists() and "avx_vnni" in listing.read_text(errors="replace").split()
