"""Search and measurement."""

from kgen.tuning.campaign import tune
from kgen.tuning.search import Tuned

__all__ = ["Tuned", "tune"]
