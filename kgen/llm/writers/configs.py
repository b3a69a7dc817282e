"""A model's settings as the other kind of file spells them. The result is read back, and must mean the same."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import KgenWarning, ModelError
from kgen.llm.architecture import FileLayout, read_architecture
from kgen.llm.config import ModelConfig, read_config
from kgen.llm.formula import formula
from kgen.llm.rope import Rope, has_own_rope, rope_of, rope_width, trained_context
from kgen.llm.settings import RopeScaling, Settings
from kgen.llm.stored_model import StoredModel
from kgen.llm.text.gguf_vocabulary import PREFIX, SPECIAL_TOKENS
from kgen.spec.search import list_specs

Factors = dict[str, np.ndarray]  # the divisors of RoPE that GGUF keeps as tensors, by role

# They are compared by what they come to, or are made good in the tensors.
_SPELLING = re.compile(r"(sliding_)?rope_.*|.*_bias|vocabulary|context|tied|norm_offset|slides|window|.*_width")


class Converted(NamedTuple):
    keys: dict[str, Any]  # config.json, or GGUF's metadata
    config: ModelConfig  # what a reader makes of them
    factors: Factors


def converted_config(model: StoredModel) -> Converted:
    to_gguf = model.config.kind != "gguf"
    layouts = [model.config.architecture.layouts.get("gguf")] if to_gguf else list(_huggingface_layouts(model))
    refusals = []
    for layout in filter(None, layouts):
        try:
            converted = _to_gguf(model, layout) if to_gguf else _to_huggingface(model, layout)
            _check_same(model, converted)
        except ModelError as error:
            refusals.append(str(error))
            continue
        if (context := converted.config.whole.context) < model.config.whole.context:
            message = (
                f"GGUF has no sliding window for this model, so the file's context is the window: {context} tokens"
            )
            warnings.warn(message, KgenWarning, stacklevel=2)
        return converted
    reason = refusals[0] if refusals else f"the declaration of {model.config.architecture.name} has no such files"
    raise ModelError(f"it cannot be written as {'GGUF' if to_gguf else 'a folder'}: {reason}")


def _huggingface_layouts(model: StoredModel) -> Iterator[FileLayout | None]:
    """Several architectures may share one in GGUF, as Mixtral shares Llama's."""
    yield model.config.architecture.layouts.get("huggingface")
    for architecture in map(read_architecture, list_specs("model").values()):
        if architecture.own == ("huggingface",) and architecture.layouts.get("gguf") == model.config.layout:
            yield architecture.layouts["huggingface"]


def _keys(model: StoredModel, layout: FileLayout, computed: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is one key is written there. `computed` has keys that formulas may use in other ways."""
    layers = model.config.layers
    values = dict(max(layers, key=lambda own: own.experts)) | {
        "vocabulary": model.vocabulary,
        "tied": model.tensors["head"] is model.tensors["embedding"],
        "window": max(own.window for own in layers),
        "rope_width": rope_width(model.config.whole),
    }
    plain = {text: values[name] for name, text in layout.settings.items() if formula(text).keys == (text,)}
    plain = {key: value for key, value in plain.items() if not isinstance(value, RopeScaling)}
    read = {key for text in (*layout.settings.values(), *layout.requires) for key in formula(text).keys}
    keys = plain | {key: value for key, value in computed.items() if key in read}
    return {key: value for key, value in keys.items() if value is not None and (value is False or value)}


def _global_layer(model: StoredModel) -> Settings:
    return next((own for own in model.config.layers if not has_own_rope(own)), model.config.whole)


def _sliding(model: StoredModel) -> tuple[int, float | None]:
    """Every how many layers one has no window, and the base of RoPE in the others."""
    layers = model.config.layers
    period = next((number + 1 for number, own in enumerate(layers) if not own.window), len(layers) + 1)
    return period, next((_ropes(own, {})[0].base for own in layers if has_own_rope(own)), None)


def _ropes(settings: Settings, factors: Mapping[str, np.ndarray]) -> tuple[Rope, Rope]:
    """For a short context and for the longest, which LongRoPE tells apart."""
    return rope_of(settings, 1, factors), rope_of(settings, trained_context(settings), factors)


def _factors(model: StoredModel) -> Factors:
    return {role: tensor.values() for role, tensor in model.tensors.items() if role.startswith("rope_")}


def _original_context(settings: Settings) -> int:
    return settings.rope_original_context or settings.rope_scaling.original_context or settings.context


def _to_gguf(model: StoredModel, layout: FileLayout) -> Converted:
    own, (period, sliding_base) = _global_layer(model), _sliding(model)
    (short, long), scaling, original = _ropes(own, {}), own.rope_scaling, _original_context(own)
    rope: dict[str, Any] = {}
    factors = {}
    if scaling.long_factor:
        rope = {"type": "longrope", "original_context_length": original, "attn_factor": long.magnitude}
        factors = {"rope_long_factors": scaling.long_factor, "rope_short_factors": scaling.short_factor}
    elif scaling.kind == "llama3":
        factors = {"rope_factors": short.divisors}
    elif scaling.kind == "yarn":
        factor = scaling.factor or own.context / original
        rope = {"type": "yarn", "factor": factor, "original_context_length": original}
        if not math.isclose(ratio := short.magnitude / (1 + 0.1 * math.log(max(factor, 1))), 1):
            rope["attn_factor"] = ratio
    elif scaling.kind == "linear" and scaling.factor:
        rope = {"type": "linear", "factor": scaling.factor}
    windows = [layer.window for layer in model.config.layers if layer.window and "window" not in layout.settings]
    computed = {
        "context_length": min([own.context, *windows]),
        "feed_forward_length": own.mlp_width or own.expert_width,
        "expert_feed_forward_length": max(layer.experts and layer.expert_width for layer in model.config.layers),
        "attention.value_length": own.head_size,
        "attention.sliding_window_pattern": period,
        "rope.freq_base": short.base,
        "rope.freq_base_swa": sliding_base,
    }
    keys = _keys(model, layout, computed) | {f"rope.scaling.{key}": value for key, value in rope.items()}
    name = layout.names[0]
    keys = {"general.architecture": name, **{f"{name}.{key}": value for key, value in keys.items()}}
    return Converted(keys, read_config("gguf", keys), {role: np.array(each, "f4") for role, each in factors.items()})


def _to_huggingface(model: StoredModel, layout: FileLayout) -> Converted:
    own, (period, sliding_base), factors = _global_layer(model), _sliding(model), _factors(model)
    (short, long), scaling, first = _ropes(own, factors), own.rope_scaling, model.layers[0]
    rope: dict[str, Any] = {
        "original_max_position_embeddings": _original_context(own),
        "attention_factor": long.magnitude,
    }
    if factors:  # the numbers that they were made from are lost, and LongRoPE takes any divisors
        rope |= {"rope_type": "longrope", "short_factor": [*short.divisors], "long_factor": [*long.divisors]}
        rope["factor"] = own.context / _original_context(own)
    elif scaling.kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": scaling.factor, "beta_fast": scaling.beta_fast}
        rope |= {"beta_slow": scaling.beta_slow}
    else:
        rope = {"rope_type": "linear", "factor": scaling.factor} if scaling.kind == "linear" and scaling.factor else {}
    activation = "gelu_pytorch_tanh" if own.activation == "gelu_tanh" else own.activation
    computed = {
        "rope_theta": short.base,
        "rope_scaling": rope,
        "partial_rotary_factor": rope_width(own) / own.head_size if rope_width(own) < own.head_size else None,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "rope_local_base_freq": sliding_base,
        "sliding_window_pattern": period,
        "query_pre_attn_scalar": round(own.attention_scale**-2) if own.attention_scale else own.head_size,
        "attention_bias": "q_bias" in first,
        "mlp_bias": "down_bias" in first,
        "norm_topk_prob": own.renormalize,
        **dict.fromkeys(("hidden_act", "hidden_activation"), activation),
        **dict.fromkeys(("num_experts", "num_local_experts"), own.experts),
    }
    keys = {"model_type": layout.names[0], **_keys(model, layout, computed)}
    for variable, name in SPECIAL_TOKENS.items():  # null, where transformers would fill in another model's
        keys[f"{variable}_id"] = model.files.config.get(f"{PREFIX}{name}_token_id")
    return Converted(keys, read_config("huggingface", keys), {})


def _check_same(model: StoredModel, converted: Converted) -> None:
    context, factors = converted.config.whole.context, _factors(model)

    def meaning(own: Settings, factors: Factors) -> dict[str, Any]:
        ropes = [rope_of(own, length, factors) for length in (1, context)] if own.rope_pairs != "none" else []
        return {name: value for name, value in own if not _SPELLING.fullmatch(name)} | {
            "window": own.window if own.window < context else 0,
            "width": own.expert_width if own.experts else own.mlp_width,
            "attention_scale": own.attention_scale or own.head_size**-0.5,
            "renormalize": own.renormalize or not own.experts,
            "RoPE": [number for rope in ropes for number in (*rope.frequencies, rope.magnitude)],
        }

    for ours, theirs in dict.fromkeys(zip(model.config.layers, converted.config.layers, strict=True)):
        wanted, got = meaning(ours, factors), meaning(theirs, converted.factors)
        for name, value in wanted.items():
            is_close = isinstance(value, float | list) and np.shape(value) == np.shape(got[name])
            if not (np.allclose(value, got[name], 1e-6, 0) if is_close else value == got[name]):
                shown = "" if isinstance(value, list) else f" of {value}"
                raise ModelError(f"that has no key for its {name}{shown}")
