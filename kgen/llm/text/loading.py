"""Finds the tokenizer of a model's files."""

from pathlib import Path
from typing import Any

from kgen.errors import KgenError, ModelError
from kgen.llm.checkpoints import ModelFiles
from kgen.llm.checkpoints.folder import read_json
from kgen.llm.extra import library
from kgen.llm.text.gguf_vocabulary import gguf_tokenizer, has_vocabulary
from kgen.llm.text.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"


def has_tokenizer(files: ModelFiles) -> bool:
    """Or the files of one that kgen cannot read."""
    if files.kind == "gguf":
        return has_vocabulary(files.config)
    return any((files.path / name).exists() for name in (TOKENIZER, "tokenizer.model", "vocab.json"))


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    try:
        return gguf_tokenizer(files.config) if files.kind == "gguf" else _folder_tokenizer(files)
    except ModelError as error:
        raise ModelError(f"{files.path}: {error}") from None
    except KgenError:
        raise
    except Exception as error:  # the library raises no class of its own, and any key may have a wrong type
        raise ModelError(f"{files.path}: its tokenizer is damaged: {error}") from None


def _folder_tokenizer(files: ModelFiles) -> Tokenizer:
    folder = files.path
    if not (folder / TOKENIZER).is_file():
        raise ModelError(
            f"it has no {TOKENIZER}, so it takes only tokens. If it has a tokenizer in older files, transformers "
            "converts them: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    backend = library("tokenizers").Tokenizer.from_str((folder / TOKENIZER).read_text("utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    special = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    ids = {key: backend.token_to_id(text) for key, text in special.items()}

    sample = backend.encode("a")
    first = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
    if settings.get("add_bos_token") is not None and ids.get("bos_token") is not None:
        first = [ids["bos_token"]] * bool(settings["add_bos_token"])
    ends = read_json(folder / "generation_config.json").get("eos_token_id")
    ends = files.config.get("eos_token_id") if ends is None else ends
    stops: set[Any] = {*(ends if isinstance(ends, list) else [ends]), ids.get("eos_token")} - {None}
    return Tokenizer(backend, tuple(first), frozenset(stops), special, _chat_template(folder, settings))


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8-sig")
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
