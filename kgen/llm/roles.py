"""Finds the tensor for each role in a model, by names and shapes alone, and refuses files that do not fit."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from kgen.errors import ModelError
from kgen.llm.config import ModelConfig
from kgen.llm.rope import rope_width
from kgen.llm.settings import Settings
from kgen.spec.document import brief

Shape = tuple[int, ...]

_MOST_NAMED = 3


class StoredRole(NamedTuple):
    """The tensors of one role, by their names in the file."""

    names: tuple[str, ...]  # one; or one for each expert, if they are stored apart
    shape: Shape  # with the experts' axis, in either case
    bias: str | None = None

    @property
    def name(self) -> str:
        return self.names[0]


class StoredRoles(NamedTuple):
    model: Mapping[str, StoredRole]  # it has no head if that is the embedding
    layers: tuple[Mapping[str, StoredRole], ...]
    zero_biases: tuple[str, ...]  # that the config rules out. Some quantizers write them all the same, as zeros

    @property
    def vocabulary(self) -> int:
        return self.model["embedding"].shape[0]


def find_roles(config: ModelConfig, shapes: Mapping[str, Shape]) -> StoredRoles:
    """`shapes` has every tensor of the file, in NumPy's order and counted in weights."""
    finder, whole = _Finder(config, shapes), config.whole
    vocabulary = whole.vocabulary or next(iter(finder.shape_of("embedding")), 0)
    model = finder.parts({"embedding": (vocabulary, whole.hidden), "final_norm": (whole.hidden,)})
    if whole.tied is False or finder.has("head"):
        model |= finder.parts({"head": (vocabulary, whole.hidden)}, bias=None)
    factors = filter(finder.has, ("rope_factors", "rope_long_factors", "rope_short_factors"))
    model |= finder.parts({role: (rope_width(whole) // 2,) for role in factors})
    layers = tuple(finder.layer(number, settings) for number, settings in enumerate(config.layers))
    ignored = config.layout.ignored_tensors
    if left := [name for name in finder.unused if not any(fnmatchcase(name, pattern) for pattern in ignored)]:
        more = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        raise ModelError(
            f"has tensors with no place in {len(layers)} layers of {config.architecture.name}: "
            f"{', '.join(map(brief, left[:_MOST_NAMED]))}{more}"
        )
    return StoredRoles(model, layers, tuple(finder.zero_biases))


class _Finder:
    def __init__(self, config: ModelConfig, shapes: Mapping[str, Shape]) -> None:
        self.declared, self.shapes = config.layout.tensors, shapes
        self.unused, self.zero_biases, self.number = dict.fromkeys(shapes), list[str](), 0
        self.own_names = {name: name for name in shapes}
        for prefix, replacement in config.layout.prefixes.items():
            self.own_names |= {replacement + name[len(prefix) :]: name for name in shapes if name.startswith(prefix)}

    def layer(self, number: int, settings: Settings) -> dict[str, StoredRole]:
        self.number, hidden, head = number, settings.hidden, settings.head_size
        q, kv = settings.heads * head, settings.kv_heads * head
        norms = {"q_norm": (head,), "k_norm": (head,)}
        norms |= dict.fromkeys(("attention_norm", "output_norm", "mlp_norm", "down_norm"), (hidden,))
        parts = self.parts({role: shape for role, shape in norms.items() if self.declared.get(role)})
        parts |= self.apart_or_joined({"q": q, "k": kv, "v": kv}, "qkv", (hidden,), settings.qkv_bias)
        parts |= self.parts({"output": (hidden, q)}, settings.output_bias)
        if not settings.experts:
            width = settings.mlp_width or 0
            parts |= self.apart_or_joined({"gate": width, "up": width}, "gate_up", (hidden,), settings.mlp_bias)
            return parts | self.parts({"down": (hidden, width)}, settings.mlp_bias)
        count, width = settings.experts, settings.expert_width
        parts |= self.apart_or_joined({"expert_gate": width, "expert_up": width}, "expert_gate_up", (count, hidden))
        return parts | self.parts({"expert_down": (count, hidden, width), "router": (count, hidden)})

    def apart_or_joined(
        self, rows: Mapping[str, int], joined: str, others: Shape, bias: bool | None = False
    ) -> dict[str, StoredRole]:
        """Matrices that read one input, or the one that holds their rows in order."""
        if self.has(joined) or not self.declared.get(next(iter(rows))):
            rows = {joined: sum(rows.values())}
        return self.parts({role: (*others[:-1], count, others[-1]) for role, count in rows.items()}, bias)

    def parts(self, shapes: Mapping[str, Shape], bias: bool | None = False) -> dict[str, StoredRole]:
        """`bias` is None where the file decides."""
        parts = {}
        for role, shape in shapes.items():
            if not self.declared.get(role):
                raise ModelError(f"needs the tensor {role!r}, which the declaration of its architecture does not name")
            stem = self.stem(role) or self.stems(role)[0]
            is_apart = "{expert}" in stem
            stems = [stem.replace("{expert}", str(expert)) for expert in range(shape[0] if is_apart else 1)]
            own = shape[is_apart:]
            names = tuple(self.take(each if each in self.own_names else f"{each}.weight", own) for each in stems)
            biases = [f"{each}.bias" for each in stems if bias or f"{each}.bias" in self.own_names]
            biases = [self.take(name, own[:-1]) for name in biases if len(own) > 1]
            self.zero_biases += biases if bias is False else []
            parts[role] = StoredRole(names, shape, biases[0] if biases and bias is not False else None)
        return parts

    def take(self, name: str, shape: Shape) -> str:
        if (own := self.own_names.get(name)) is None:
            raise ModelError(f"lacks the tensor {name!r}")
        if tuple(self.shapes[own]) != shape:
            raise ModelError(f"the tensor {own!r} is {list(self.shapes[own])}, but the config makes it {list(shape)}")
        self.unused.pop(own, None)
        return own

    def stems(self, role: str) -> list[str]:
        return [name.replace("{layer}", str(self.number)) for name in self.declared.get(role, ())]

    def stem(self, role: str) -> str | None:
        """The first of the role's names that the file has."""
        return next((stem for stem in self.stems(role) if self.first_name(stem)), None)

    def first_name(self, stem: str) -> str | None:
        stem = stem.replace("{expert}", "0")
        return self.own_names.get(f"{stem}.weight") or self.own_names.get(stem)

    def has(self, role: str) -> bool:
        return self.stem(role) is not None

    def shape_of(self, role: str) -> Shape:
        return self.shapes.get(self.first_name(self.stem(role) or "") or "", ())
