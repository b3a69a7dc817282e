"""The angles of rotary position embeddings, with each way of scaling them to a longer context."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kgen.errors import ModelError
from kgen.llm.settings import RopeScaling, Settings


class Rope(NamedTuple):
    """At position p, pair i turns by `p * base ** (-i / len(divisors)) / divisors[i]`, and grows by `magnitude`."""

    base: float
    divisors: tuple[float, ...]
    magnitude: float

    @property
    def frequencies(self) -> np.ndarray:
        return _unscaled(self.base, len(self.divisors)) / self.divisors


def _unscaled(base: float, pairs: int) -> np.ndarray:
    return base ** -(np.arange(pairs) / pairs)


def has_own_rope(settings: Settings) -> bool:
    """Whether this is a sliding layer that does not share the model's base and scaling."""
    return bool(settings.window and settings.sliding_rope_base)


def scaling_of(settings: Settings) -> RopeScaling:
    return settings.sliding_rope_scaling if has_own_rope(settings) else settings.rope_scaling


def rope_width(settings: Settings) -> int:
    """How many of a head's numbers are rotated."""
    fraction = scaling_of(settings).partial_rotary_factor or settings.rope_fraction
    width = settings.rope_width or int(settings.head_size * fraction)
    if width % 2 or not 0 < width <= settings.head_size:
        raise ModelError(f"RoPE cannot rotate {width} of a head's {settings.head_size} numbers in pairs")
    return width


def trained_context(settings: Settings) -> int:
    """YaRN is often turned on with no change to the config's context."""
    scaling = settings.rope_scaling
    if scaling.kind != "yarn" or scaling.long_factor or not scaling.factor:
        return settings.context
    return max(settings.context, int(_original_context(settings, scaling) * scaling.factor))


def _original_context(settings: Settings, scaling: RopeScaling) -> int:
    return settings.rope_original_context or scaling.original_context or settings.context


def rope_of(settings: Settings, context: int, factors: Mapping[str, np.ndarray]) -> Rope:
    """`factors` has the tensors of divisors that a GGUF file may hold, by role."""
    scaling, pairs = scaling_of(settings), rope_width(settings) // 2
    base = scaling.rope_theta or (settings.sliding_rope_base if has_own_rope(settings) else None) or settings.rope_base
    original = _original_context(settings, scaling)
    length = "long" if context > original else "short"
    divisors, magnitude = np.ones(pairs), 1.0
    if scaling.long_factor or scaling.short_factor:  # early files of Phi-3 call this YaRN
        divisors = np.array(getattr(scaling, f"{length}_factor"))
        if len(divisors) != pairs:
            raise ModelError(f"the RoPE setting {length}_factor has {len(divisors)} numbers, not {pairs}")
        stretch = scaling.factor or settings.context / original
        magnitude = math.sqrt(1 + math.log(stretch, original)) if stretch > 1 and original > 1 else 1.0
    elif scaling.kind == "longrope" and f"rope_{length}_factors" not in factors:
        raise ModelError(f"LongRoPE needs {length}_factor, which is not given")
    elif scaling.kind == "linear":
        divisors *= scaling.factor or 1
    elif scaling.kind == "llama3":
        divisors = _llama3(scaling, _unscaled(base, pairs), original)
    elif scaling.kind == "yarn":
        divisors, magnitude = _yarn(scaling, base, pairs, original, scaling.factor or settings.context / original)
    elif scaling.kind == "dynamic" and context > settings.context:
        raise ModelError(
            f"the RoPE type 'dynamic' changes the angles of cached keys past {settings.context} tokens, "
            "which kgen does not do. Give a context of at most that"
        )
    for role in ("rope_factors", f"rope_{length}_factors"):
        if role in factors and not has_own_rope(settings):
            divisors = divisors * factors[role]
    if not (np.isfinite(divisors) & (divisors > 0)).all():
        raise ModelError("the factors of RoPE must be positive numbers")
    return Rope(base, tuple(divisors.tolist()), (scaling.attention_factor or magnitude) * scaling.attn_factor)


def _llama3(scaling: RopeScaling, frequencies: np.ndarray, original: int) -> np.ndarray:
    """Pairs that turn seldom in the original context are slowed by the factor, and those that turn often are not."""
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    if not (scaling.factor and low and high and low <= high):
        raise ModelError("the RoPE type 'llama3' needs factor, low_freq_factor, and a high_freq_factor above that")
    turns = original * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low) * 1.0
    return 1 / (kept + (1 - kept) / scaling.factor)


def _yarn(scaling: RopeScaling, base: float, pairs: int, original: int, factor: float) -> tuple[np.ndarray, float]:
    """As Llama 3's, but the ramp is over the pairs' numbers, and the vectors grow."""
    low, high = (
        pairs * math.log(original / (2 * math.pi * turns), base) for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    is_ratio = scaling.mscale and scaling.mscale_all_dim
    magnitude = growth(scaling.mscale) / growth(scaling.mscale_all_dim) if is_ratio else growth(1)
    return 1 / (1 - slowed + slowed / factor), magnitude
