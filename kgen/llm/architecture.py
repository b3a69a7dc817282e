"""The declarations in specs/models/: where each kind of file keeps a model's settings and tensors."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from kgen.errors import ModelError, SpecError
from kgen.llm.formula import formula
from kgen.llm.settings import MODEL_WIDE, Settings
from kgen.spec.document import Document, brief, read_document, suggest
from kgen.spec.search import Stamp, find_spec, list_specs, stamp

FileKind = Literal["huggingface", "gguf"]
ModelRole = Literal["embedding", "final_norm", "head", "rope_factors", "rope_long_factors", "rope_short_factors"]
LayerRole = Literal[
    "attention_norm", "q", "k", "v", "qkv", "q_norm", "k_norm", "output", "output_norm",
    "mlp_norm", "gate", "up", "gate_up", "down", "down_norm",
    "router", "expert_gate", "expert_up", "expert_gate_up", "expert_down",
]  # fmt: skip
LAYER = "layer"  # in a formula, the number of the layer, from 0

_MOST_ANCESTORS = 16
_REQUIRED_ROLES = ("embedding", "final_norm", "attention_norm", "output", "mlp_norm")


def _checked_formula(text: str) -> str:
    return formula(text).text


def _as_text(value: Any) -> Any:
    return repr(value) if value is None or isinstance(value, bool | int | float) else value


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


_Formula = Annotated[str, AfterValidator(_checked_formula), BeforeValidator(_as_text)]


class FileLayout(BaseModel):
    """How one kind of file holds an architecture."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    names: Annotated[list[str], Field(min_length=1)]  # its `model_type` or `general.architecture`
    section: str = ""  # a mapping in the config whose keys count as the config's own
    defaults: dict[str, Any] = {}  # for keys that the config lacks
    settings: dict[str, _Formula] = {}
    requires: list[_Formula] = []
    ignored_keys: list[str] = []  # patterns, as in a shell
    prefixes: dict[str, str] = {}  # of tensors' names, and what stands for each in `tensors`
    tensors: dict[str, Annotated[list[str], BeforeValidator(_listed)]] = {}  # by role: its names, less ".weight"
    ignored_tensors: list[str] = []

    def over(self, base: "FileLayout | None") -> "FileLayout":
        """With what it inherits: entries replace those of `base`, and lists but for `names` add to its own."""
        if base is None:
            return self
        merged = {}
        for key, own in self:
            inherited = getattr(base, key)
            is_added = isinstance(own, list) and key != "names"
            merged[key] = (
                inherited | own if isinstance(own, dict) else inherited + own if is_added else own or inherited
            )
        return self.model_copy(update=merged)


class ArchitectureSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    like: str | None = None
    huggingface: FileLayout | None = None
    gguf: FileLayout | None = None


class Architecture(NamedTuple):
    name: str
    layouts: dict[FileKind, FileLayout]  # with what they inherit
    own: tuple[FileKind, ...]  # those that it declares itself. Any other is that of the architecture that it is like


def read_architecture(name_or_path: str | Path, descendants: tuple[Path, ...] = ()) -> Architecture:
    path = find_spec("model", name_or_path, descendants[-1] if descendants else None).absolute()
    document, spec = _read(path, stamp(path))
    layouts: dict[FileKind, FileLayout] = {}
    if spec.like:
        if path in descendants or len(descendants) > _MOST_ANCESTORS:
            raise document.error(("like",), "this leads back to itself. Give the model a name of its own")
        layouts = read_architecture(spec.like, (*descendants, path)).layouts
    own = tuple(kind for kind in get_args(FileKind) if getattr(spec, kind))
    if not own:
        raise document.error((), "a model needs the key `huggingface` or `gguf`, or both")
    for kind in own:
        layouts[kind] = getattr(spec, kind).over(layouts.get(kind))
        _check(document, kind, layouts[kind])
    return Architecture(spec.model, layouts, own)


@lru_cache(maxsize=256)
def _read(path: Path, _: Stamp) -> tuple[Document, ArchitectureSpec]:
    document = read_document(path)
    return document, document.validate(ArchitectureSpec)


def _check(document: Document, kind: FileKind, layout: FileLayout) -> None:
    for name, text in layout.settings.items():
        if name not in Settings.model_fields:
            raise document.error((kind, "settings", name), f"unknown setting. {suggest(name, Settings.model_fields)}")
        if name in MODEL_WIDE and LAYER in formula(text).keys:
            raise document.error((kind, "settings", name), "this is the same in all layers, so it cannot use `layer`")
    roles = (*get_args(ModelRole), *get_args(LayerRole))
    for role, names in layout.tensors.items():
        if role not in roles:
            raise document.error((kind, "tensors", role), f"unknown tensor. {suggest(role, roles)}")
        needed = set() if role in get_args(ModelRole) else {"{layer}"}
        allowed = needed | ({"{expert}"} if role.startswith("expert_") else set())
        for name in names:
            if not needed <= set(re.findall(r"\{\w*\}|[{}]", name)) <= allowed:
                wanted = " and may have ".join(sorted(allowed, reverse=True)) or "no braces"
                raise document.error((kind, "tensors", role), f"{brief(name)} must have {wanted}")
    required = [name for name, field in Settings.model_fields.items() if field.is_required()]
    for key, names in (("settings", required), ("tensors", list(_REQUIRED_ROLES))):
        if missing := [name for name in names if not getattr(layout, key).get(name)]:
            raise document.error((kind, key), f"this lacks {', '.join(missing)}. Add them, or `like: llama`")


def architecture_for(kind: FileKind, name: object) -> Architecture:
    """The first that knows this `model_type` or `general.architecture`. A user's come before the built-in ones."""
    known: list[str] = []
    unreadable = None
    for path in list_specs("model").values():
        try:
            read_document(path)
        except SpecError as error:  # it may be any kind of spec, so it stands in the way of no other model
            unreadable = unreadable or error
            continue
        architecture = read_architecture(path)
        if kind in architecture.own:
            if name in architecture.layouts[kind].names:
                return architecture
            known += architecture.layouts[kind].names
    raise unreadable or ModelError(
        f"unknown architecture {brief(name)}. kgen knows {', '.join(sorted(known))}. "
        "To add one, put its declaration in a folder of KGEN_PATH"
    )
