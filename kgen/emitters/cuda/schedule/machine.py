"""What scheduling needs to know of a GPU."""

from dataclasses import dataclass

from kgen.errors import TargetError


@dataclass(frozen=True)
class GpuMachine:
    arch: str
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    bytes_per_us: float  # from device memory
    cycles_per_us: float
    mma_rate: int  # 16-bit multiply-adds a cycle on one multiprocessor, through mma.sync
    peak_rate: int  # the same, through the best instruction that it has

    @property
    def capability(self) -> int:
        return capability(self.arch)

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_scaled_mma(self) -> bool:
        """Whether `mma.sync` takes 4-bit floats with a scale for each block."""
        return self.arch in ("sm_120a", "sm_121a")

    @property
    def has_clusters(self) -> bool:
        """And with them, launches that overlap the kernel before."""
        return self.capability >= 90


# A well-known card of each architecture, which stands in when there is no device to ask.
_USUAL = {
    machine.arch: machine
    for machine in (
        GpuMachine("sm_80", 108, 163 << 10, 1.8e6, 1410, 1024, 1024),
        GpuMachine("sm_86", 84, 99 << 10, 0.7e6, 1700, 256, 256),
        GpuMachine("sm_89", 142, 99 << 10, 0.8e6, 2500, 256, 256),
        GpuMachine("sm_90a", 132, 227 << 10, 3.0e6, 1750, 1280, 2048),
        GpuMachine("sm_100a", 148, 227 << 10, 7.0e6, 1850, 1024, 4096),
        GpuMachine("sm_120a", 170, 99 << 10, 1.6e6, 2400, 256, 256),
        GpuMachine("sm_121a", 48, 99 << 10, 0.25e6, 2400, 256, 256),
    )
}


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def arch_name(major: int, minor: int) -> str:
    name = f"sm_{major}{minor}"
    return f"{name}a" if f"{name}a" in _USUAL else name


def usual_machine(arch: str) -> GpuMachine:
    """For an architecture that is not listed, the figures are those of the nearest earlier one."""
    digits = arch.removeprefix("sm_").removesuffix("a")
    if not (arch.startswith("sm_") and digits.isascii() and digits.isdigit()) or int(digits) < 80:
        raise TargetError(f"kgen has no CUDA kernels for {arch!r}. It needs sm_80 or later: {', '.join(_USUAL)}")
    nearest = [machine for machine in _USUAL.values() if machine.capability <= int(digits)][-1]
    return GpuMachine(**{**vars(nearest), "arch": arch})
