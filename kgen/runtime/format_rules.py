"""Formats by patterns of names, as `kgen quantize` and `replace_linears` take them."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import KgenError
from kgen.ops.schema import dtype_named
from kgen.runtime.formats import WeightFormat, load_format
from kgen.spec.document import brief, suggest
from kgen.spec.dtypes import FLOATS

FormatLike = str | os.PathLike[str] | WeightFormat
Formats = FormatLike | Iterable[FormatLike] | Mapping[str, FormatLike]

_RULE = re.compile(r"([^=(]*)=(.*)", re.DOTALL)  # in `gptq(group=64)`, the sign is not a pattern's


class FormatRule(NamedTuple):
    pattern: str | None  # None: for whatever no pattern matches
    encoding: WeightFormat | np.dtype


def read_rules(given: Formats) -> list[FormatRule]:
    """From a format, a list of formats and of texts `PATTERN=FORMAT`, or a mapping from patterns to formats."""
    if isinstance(given, Mapping):
        return [FormatRule(None if key == "*" else str(key), _encoding(value)) for key, value in given.items()]
    rules = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        rule = _RULE.fullmatch(each) if isinstance(each, str) and not os.path.isfile(each) else None
        rules += read_rules({rule[1].strip(): rule[2].strip()}) if rule else [FormatRule(None, _encoding(each))]
    return rules


def _encoding(given: Any) -> WeightFormat | np.dtype:
    if isinstance(given, WeightFormat):
        return given
    if not isinstance(given, str | os.PathLike):
        raise KgenError(f"a format is a name, a spec's path or what load_format returns, not {brief(given)}")
    if isinstance(given, str) and (dtype := dtype_named(given)) in FLOATS:
        return dtype.numpy
    return load_format(given)


def by_pattern(rules: Iterable[FormatRule], names: Collection[str], kind: str) -> dict[str, WeightFormat | np.dtype]:
    """For the names that a pattern matches, or lie in a module that one matches. A later pattern wins."""
    chosen: dict[str, WeightFormat | np.dtype] = {}
    for pattern, encoding in rules:
        if pattern is None:
            continue
        if not (matched := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            is_inside = pattern and any(fnmatchcase(name, f"*{pattern}*") for name in names)
            hint = f"Did you mean {brief(f'*{pattern}*')}?" if is_inside else suggest(pattern, names)
            raise KgenError(f"the pattern {brief(pattern)} matches no {kind}. {hint}")
        chosen |= dict.fromkeys(matched, encoding)
    return chosen
