"""What the model pretends to be, and how it schedules."""

import json
import os
from dataclasses import dataclass

KIB = 1024
SETTINGS_VARIABLE = "KGEN_GPU_MODEL_SETTINGS"
ORDERS = ("forward", "reverse")
DELIVERIES = ("late", "immediate")
SUMS = ("rounded", "truncated")


@dataclass(frozen=True)
class Architecture:
    major: int
    minor: int
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    # How many products a tensor core adds at a time, and the bits that it keeps: for FP8, and then for 16-bit floats.
    adders: tuple[int, int, int, int] = (32, 25, 16, 25)

    @property
    def shared_per_block(self) -> int:
        return self.shared_per_sm - KIB

    def runs(self, target: str, from_ptx: bool = False) -> bool:
        """Whether it loads a cubin built for `target`, such as sm_80 or sm_90a, or else the PTX."""
        major, minor = divmod(int(target.removeprefix("sm_").rstrip("af")), 10)
        if from_ptx and target[-1].isdigit():
            return (major, minor) <= (self.major, self.minor)
        return major == self.major and (minor == self.minor if target.endswith("a") else minor <= self.minor)


ARCHITECTURES = {
    "sm_80": Architecture(8, 0, 164 * KIB, 2048, 32, (0, 0, 8, 24)),
    "sm_89": Architecture(8, 9, 100 * KIB, 1536, 24, (16, 13, 8, 24)),
    "sm_90a": Architecture(9, 0, 228 * KIB, 2048, 32, (32, 13, 16, 25)),
    "sm_100a": Architecture(10, 0, 228 * KIB, 2048, 32),
    **dict.fromkeys(("sm_120", "sm_120a"), Architecture(12, 0, 100 * KIB, 1536, 24)),
    "sm_121a": Architecture(12, 1, 100 * KIB, 1536, 24),
}
FUTURE = {"sm_200": Architecture(20, 0, 100 * KIB, 1536, 24)}  # no compiler knows it, so it runs PTX alone


@dataclass(frozen=True)
class Settings:
    arch: str = "sm_90a"
    order: str = "forward"
    delivery: str = "late"
    sums: str = "rounded"
    devices: int = 1
    sm_count: int = 4
    memory: int = 8 << 30

    def __post_init__(self) -> None:
        for name, choices in (
            ("arch", ARCHITECTURES | FUTURE),
            ("order", ORDERS),
            ("delivery", DELIVERIES),
            ("sums", SUMS),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose from {', '.join(choices)}")
        for name in ("devices", "sm_count", "memory"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be at least 1")

    @property
    def architecture(self) -> Architecture:
        return (ARCHITECTURES | FUTURE)[self.arch]


def inherited_settings() -> Settings:
    """The settings that tools/emulate-gpu gave this process, else the defaults."""
    return Settings(**json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))
