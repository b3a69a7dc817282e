"""The folder that holds the compiled model and decoded kernels."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parent


def cache_folder() -> Path:
    return Path(os.environ.get("KGEN_GPU_MODEL_CACHE") or platformdirs.user_cache_dir("kgen-gpu-model")).absolute()


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


def sources(*patterns: str) -> list[str]:
    """The text of the model's own files, for keys that must change when they do."""
    return [path.read_text() for pattern in patterns for path in sorted(PACKAGE.glob(pattern))]
