"""Search and measurement."""

from kgen.tuning.search import Tuned, tune

__all__ = ["Tuned", "tune"]
