"""Reads a model's config.json, or its GGUF metadata, by the declaration of its architecture."""

import re
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pydantic

from kgen.errors import KgenWarning, ModelError
from kgen.llm.architecture import LAYER, Architecture, FileKind, FileLayout, architecture_for
from kgen.llm.formula import formula
from kgen.llm.settings import Settings
from kgen.spec.document import brief

# config.json also holds notes of the tools that wrote it. An unknown key with one of these in its name is no note.
_ARITHMETIC = re.compile(
    "attention|attn|qk|kv|head|window|alibi|rope|rotary|position|norm|_eps|scal|multiplier|factor|clip|clamp|softcap|"
    "bias|expert|rout|moe|gat(e|ing)|mlp|ffn|activation|_act|glu|residual|embed|logit|hidden|layer|parallel|spars",
    re.IGNORECASE,
)


class ModelConfig(NamedTuple):
    architecture: Architecture
    kind: FileKind
    layers: tuple[Settings, ...]

    @property
    def layout(self) -> FileLayout:
        return self.architecture.layouts[self.kind]

    @property
    def whole(self) -> Settings:
        """For what is the same in all layers."""
        return self.layers[0]


def read_config(kind: FileKind, raw: Mapping[str, Any]) -> ModelConfig:
    """`raw` is config.json, or all of a GGUF file's metadata."""
    key = "general.architecture" if kind == "gguf" else "model_type"
    if not isinstance(name := raw.get(key), str):
        raise ModelError(f"names no architecture: it lacks the key {key}")
    architecture = architecture_for(kind, name)
    layout, prefix = architecture.layouts[kind], f"{name}." if kind == "gguf" else ""
    given = {key.removeprefix(prefix): _plain(value) for key, value in raw.items() if key.startswith(prefix)}
    if isinstance(given.get(layout.section), Mapping):
        given |= given.pop(layout.section)
    given.pop(key, None)
    _refuse_unknown_keys(given, layout, prefix)
    keys = layout.defaults | given
    first = _settings(layout, keys | {LAYER: 0})
    varies = any(LAYER in formula(text).keys for text in (*layout.settings.values(), *layout.requires))
    varies |= any(isinstance(value, list) and len(value) == first.layers for value in given.values())
    layers = (_settings(layout, keys | {LAYER: layer}) if varies else first for layer in range(first.layers))
    return ModelConfig(architecture, kind, tuple(layers))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _refuse_unknown_keys(given: Mapping[str, Any], layout: FileLayout, prefix: str) -> None:
    """A key that is null, false or 0 turns nothing on. In GGUF, all other keys of the architecture are arithmetic."""
    read = {key for text in (*layout.settings.values(), *layout.requires) for key in formula(text).keys}
    for key, value in given.items():
        is_read = any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in read)
        if is_read or not value or any(fnmatchcase(key, pattern) for pattern in layout.ignored_keys):
            continue
        named = f"the key {brief(prefix + key)}, which is {brief(value)},"
        if prefix or _ARITHMETIC.search(key):
            raise ModelError(f"{named} changes the arithmetic in a way that kgen does not know")
        if type(value) in (int, float):
            warnings.warn(f"{named} is unknown, and is taken to change nothing", KgenWarning, stacklevel=2)


def _settings(layout: FileLayout, keys: Mapping[str, Any]) -> Settings:
    values = {}
    try:
        for condition in map(formula, layout.requires):
            if not condition(keys):
                raise ModelError(f"{condition.given(keys)}, but kgen needs {condition.text}")
        for name, text in layout.settings.items():
            value = formula(text)(keys)
            values[name] = value[keys[LAYER]] if isinstance(value, list) and len(value) > keys[LAYER] else value
    except ValueError as failure:
        raise ModelError(str(failure)) from None
    try:
        return Settings.model_validate(values)
    except pydantic.ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        if not error["loc"]:
            raise ModelError(str(error["ctx"]["error"])) from None
        name, *inner = map(str, error["loc"])
        source = formula(layout.settings[name])
        if error["type"] == "extra_forbidden":
            raise ModelError(f"the RoPE setting {brief(inner[0])} is unknown") from None
        if error["type"] == "missing":
            raise ModelError(f"lacks the key {' or '.join(source.keys)}") from None
        subject = f"the RoPE setting {inner[0]} is {brief(error['input'])}" if inner else source.given(keys)
        raise ModelError(f"{subject or name}: {error['msg'].replace('Input should be', 'expected')}") from None
