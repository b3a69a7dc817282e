"""Checks the arguments of `load`."""

import os
import warnings
from typing import Any

import numpy as np

from kgen.errors import KgenError, KgenWarning, SpecError
from kgen.llm.builder import CacheEncoding
from kgen.llm.settings import MAX_CONTEXT
from kgen.llm.stored_model import StoredModel
from kgen.ops.schema import dtype_named
from kgen.runtime.formats import WeightFormat, load_format
from kgen.spec.document import brief
from kgen.spec.dtypes import BY_NUMPY, FLOATS

KvCache = Any  # a float type or a format, by name, by path or as an object; or a pair of those


def cache_encodings(kv_cache: KvCache) -> tuple[CacheEncoding, CacheEncoding]:
    k, v = kv_cache if isinstance(kv_cache, tuple | list) and len(kv_cache) == 2 else (kv_cache, kv_cache)
    return _encoding(k), _encoding(v)


def _encoding(given: Any) -> CacheEncoding:
    if isinstance(given, WeightFormat):
        return given._spec
    usage = f"kv_cache is {', '.join(map(str, FLOATS))} or a format"
    dtype = dtype_named(given) if isinstance(given, str) else None
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        dtype = BY_NUMPY.get(np.dtype(given))
    if dtype in FLOATS:
        return dtype.numpy
    if dtype or not isinstance(given, str | os.PathLike):
        raise KgenError(f"{usage}, such as q8_0 or f8_e4m3; not {brief(given)}")
    try:
        return load_format(given)._spec
    except SpecError as error:
        raise SpecError(f"{usage}: {error}") from None


def checked_context(context: Any, model: StoredModel) -> int:
    if context is None:
        return model.trained_context
    if not isinstance(context, int | np.integer) or isinstance(context, bool) or not 0 < context <= MAX_CONTEXT:
        raise KgenError(f"context is a number of tokens from 1 to {MAX_CONTEXT}, not {brief(context)}")
    if context > model.trained_context:
        message = f"the model was trained for {model.trained_context} tokens, and may predict badly past them"
        warnings.warn(message, KgenWarning, stacklevel=3)
    return int(context)
