"""Running ops: `prepare` packs a layer's constants once, and `dispatch` runs it."""

from kgen.runtime.api import dispatch, prepare, synchronize
from kgen.runtime.prepared import Prepared
from kgen.runtime.saved import load, save

__all__ = ["Prepared", "dispatch", "load", "prepare", "save", "synchronize"]
