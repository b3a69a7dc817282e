"""The numbers and choices that, with the names of the tensors, describe a model. A declaration says where each is."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_CONTEXT = 2**30

Size = Annotated[int, Field(gt=0, le=2**24, strict=True)]
Length = Annotated[int, Field(gt=0, le=MAX_CONTEXT, strict=True)]
Positive = Annotated[float, Field(gt=0, lt=1e30, strict=True)]
Cap = Annotated[float, Field(ge=0, lt=1e30, strict=True)]  # 0 is none
Flag = Annotated[bool, Field(strict=True)]

_ACTIVATIONS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_ROPE_KINDS = {"default": "none", "su": "longrope"}


def _renamed(names: dict[str, str]) -> BeforeValidator:
    return BeforeValidator(lambda value: names.get(value, value) if isinstance(value, str) else value)


def _also(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Record(BaseModel):
    """A value of None is as good as none."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _given(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        if "rope_type" in data:
            data.pop("type", None)  # its older name
        return data


class RopeScaling(_Record):
    """`rope_parameters` or `rope_scaling` of config.json, or `rope.scaling` of GGUF."""

    kind: Annotated[Literal["none", "linear", "dynamic", "llama3", "yarn", "longrope"], _renamed(_ROPE_KINDS)] = _also(
        "rope_type", "type", default="linear"
    )
    rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[Positive, Field(le=1)] | None = None
    factor: Cap | None = None
    original_context: Length | None = _also("original_max_position_embeddings", "original_context_length")
    attention_factor: Positive | None = _also("attention_factor", "yarn_attn_factor")  # in place of the kind's own
    attn_factor: Positive = 1.0  # GGUF's, which multiplies that
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive = _also("beta_fast", "yarn_beta_fast", default=32.0)
    beta_slow: Positive = _also("beta_slow", "yarn_beta_slow", default=1.0)
    truncate: Flag = _also("truncate", "yarn_truncate", default=True)
    extrapolation_factor: Annotated[float, Field(ge=1, le=1)] = _also(
        "extrapolation_factor", "yarn_ext_factor", default=1
    )
    mscale: Cap = 0.0
    mscale_all_dim: Cap = 0.0
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    finetuned: bool = False  # says only how the model was trained


class Settings(_Record):
    """Of one layer. Those in `MODEL_WIDE` are the same in all."""

    layers: Annotated[Size, Field(le=MAX_LAYERS)]
    vocabulary: Size | None = None  # None: as many as the embedding has rows
    hidden: Size
    context: Length  # that the model was trained for
    tied: Flag | None = None  # None: if the file has no head
    embedding_scale: Positive = 1.0
    logit_scale: Positive = 1.0
    logit_softcap: Cap = 0.0

    epsilon: Positive
    norm_offset: Cap = 0.0  # is added to the weights of every norm
    residual_scale: Positive = 1.0  # of what attention and the MLP add

    heads: Size
    kv_heads: Size = 0  # by default, `heads`
    head_size: Size = 0  # by default, `hidden // heads`
    attention_scale: Positive | None = None  # None: head_size ** -0.5
    attention_softcap: Cap = 0.0
    window: Annotated[int, Field(ge=0, le=MAX_CONTEXT, strict=True)] = 0  # the keys that a query sees; 0 is all
    slides: Flag = True  # whether this layer has the window
    qkv_bias: Flag | None = None  # None: if the file has one
    output_bias: Flag | None = None

    rope_pairs: Literal["halves", "adjacent", "none"] = "halves"
    rope_base: Annotated[Positive, Field(gt=1)] = 10000.0
    rope_scaling: RopeScaling = RopeScaling()
    rope_fraction: Annotated[Positive, Field(le=1)] = 1.0  # of a head, that is rotated
    rope_width: Size | None = None  # or the same as a count
    rope_original_context: Length | None = None
    sliding_rope_base: Annotated[Positive, Field(gt=1)] | None = (
        None  # with it, sliding layers have a RoPE of their own
    )
    sliding_rope_scaling: RopeScaling = RopeScaling()

    mlp_width: Size | None = None
    mlp_bias: Flag | None = None
    activation: Annotated[Literal["silu", "gelu", "gelu_tanh", "relu"], _renamed(_ACTIVATIONS)] = "silu"
    experts: Annotated[int, Field(ge=0, le=MAX_EXPERTS, strict=True)] = 0
    active_experts: Annotated[int, Field(ge=0, strict=True)] = 0
    expert_width: Annotated[int, Field(ge=0, le=2**24, strict=True)] = 0  # by default, `mlp_width`
    renormalize: Flag = True  # whether the chosen experts' probabilities are divided by their sum

    @model_validator(mode="after")
    def _completed(self) -> Self:
        vars(self).update(
            kv_heads=self.kv_heads or self.heads,
            head_size=self.head_size or self.hidden // self.heads,
            window=self.window * self.slides,
            expert_width=self.expert_width or self.mlp_width or 0,
        )
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} KV heads evenly")
        if not self.head_size:
            raise ValueError(f"{self.heads} heads do not fit in a hidden size of {self.hidden}")
        if not (self.expert_width if self.experts else self.mlp_width):
            raise ValueError("the width of the MLP is not given")
        if self.experts and not 0 < self.active_experts <= self.experts:
            raise ValueError(f"a token cannot go to {self.active_experts} of {self.experts} experts")
        return self


MODEL_WIDE = ("layers", "vocabulary", "hidden", "context", "tied", "embedding_scale", "logit_scale", "logit_softcap")
