"""Reads a YAML spec into plain data, and keeps the line of every key for error messages.

Scalars follow YAML 1.2, so `N`, `y`, `no` and `on` are text and `1e-3` is a number. Keys are always text.
"""

import difflib
import re
import typing
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from kgen.errors import SpecError

VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded

Keys = tuple[str | int, ...]
Model = TypeVar("Model", bound=pydantic.BaseModel)

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?([0-9]{1,40}|0x[0-9a-fA-F]{1,32})")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MOST_OPTIONS = 12
_MOST_ERRORS = 200
_SLIPS = (
    (r" *\t\s*[^#\s]", "this line is indented with a tab. Use spaces"),
    (r" *```", "this line is a Markdown fence. Remove it"),
    (r"[^#]*[^\S \t\r]", "this line has a no-break space, or another that YAML does not know. Use plain spaces"),
    (r"[ -]*\w+:[^\s:]", "this line needs a space after its colon"),
)


def suggest(word: object, options: Iterable[str]) -> str:
    """The sentence that follows "unknown ...": the nearest option, or else all of them."""
    known = list(options)
    lowered = {option.lower(): option for option in known}
    if nearest := difflib.get_close_matches(unicodedata.normalize("NFKC", str(word)[:100]).lower(), lowered, n=1):
        return f"Did you mean {lowered[nearest[0]]!r}?"
    more = ", ..." if len(known) > _MOST_OPTIONS else ""
    return f"Use one of: {', '.join(known[:_MOST_OPTIONS])}{more}" if known else "Remove it"


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass(frozen=True)
class Document:
    path: Path
    data: dict[str, Any]  # without the `version` key
    lines: dict[Keys, int] = field(repr=False)

    def error(self, keys: Keys, problem: str) -> SpecError:
        """An error at `keys`, or at the nearest key above it that the file has."""
        known = next(keys[:length] for length in range(len(keys), -1, -1) if keys[:length] in self.lines)
        return _error(self.path, self.lines[known], keys, problem)

    def validate(self, model: type[Model], keys: Keys = ()) -> Model:
        """The data at `keys` as a pydantic model."""
        data: Any = self.data
        for key in keys:
            data = data[key]
        try:
            return model.model_validate(data)
        except pydantic.ValidationError as failure:
            errors = failure.errors(include_url=False)[:_MOST_ERRORS]
            errors.sort(key=lambda error: "too_long" not in error["type"])
            found = [_describe(model, data, error) for error in errors]
            # A misspelt key also makes one missing, and a union's deepest complaint is about the branch that was meant.
            _, place, problem = max(found, key=lambda item: (item[0], len(item[1])))
            raise self.error((*keys, *place), problem) from None


def read_content(path: Path) -> bytes:
    """At most one byte more than a spec may have."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from None


def read_document(path: Path | str, content: bytes | None = None) -> Document:
    """With `content`, the path only names it in errors."""
    path = Path(path)
    content = read_content(path) if content is None else content
    if len(content) > MAX_BYTES:
        raise SpecError(f"{path}: a spec may have at most {MAX_BYTES} bytes")
    reader = _YamlReader(path, yaml.parse(content, _LOADER))
    try:
        data = reader.document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, content, error) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise _error(path, line, (), f"not text ({error.reason}). Save the file as UTF-8") from None
    if not isinstance(data, dict):
        raise _error(path, 1, (), "a spec is a list of `key: value` lines that has `op: NAME` or `format: NAME`")
    document = Document(path, data, reader.lines)
    if (version := data.pop("version", VERSION)) != VERSION:
        raise document.error(("version",), f"this kgen reads version {VERSION}, not {brief(version)}. Upgrade kgen")
    return document


def _error(path: Path, line: int, keys: Keys, problem: str) -> SpecError:
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in keys).removeprefix(".")
    return SpecError(f"{path}:{line}: {place}: {problem}" if place else f"{path}:{line}: {problem}")


def _syntax_error(path: Path, content: bytes, error: yaml.MarkedYAMLError) -> SpecError:
    line = error.problem_mark.line if error.problem_mark else 0
    lines = content.decode("utf-8-sig", errors="replace").split("\n")
    # The parser can pass over the line that is at fault, and stop on the next.
    for number, text in reversed(list(enumerate(lines[: line + 1], 1))[-2:]):
        for pattern, problem in _SLIPS:
            if re.match(pattern, text):
                return _error(path, number, (), problem)
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return _error(path, line + 1, (), f"not valid YAML: {error.problem}{context}")


class _YamlReader:
    """Builds data from the parser's events, so that a limit stops the work as soon as it is passed."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path = path
        self.events = events
        self.lines: dict[Keys, int] = {(): 1}
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many values it holds, and its height
        self.values = 0
        self.deepest = 0

    def document(self) -> Any:
        next(self.events)
        if isinstance(next(self.events), yaml.StreamEndEvent):
            return None
        data = self.value(next(self.events), ())
        for event in self.events:
            if isinstance(event, yaml.CollectionStartEvent) or (isinstance(event, yaml.ScalarEvent) and event.value):
                raise self.fail(event, (), "a second document starts here. Give each spec its own file")
        return data

    def fail(self, event: Any, keys: Keys, problem: str) -> SpecError:
        return _error(self.path, _line(event), keys, problem)

    def count(self, event: Any, keys: Keys, values: int, height: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, len(keys) + height)
        if self.deepest > MAX_DEPTH:
            raise self.fail(event, keys[:2], f"nested more than {MAX_DEPTH} levels deep")
        if self.values > MAX_VALUES:
            raise self.fail(event, keys, f"a spec may hold at most {MAX_VALUES} values, with aliases expanded")

    def value(self, event: Any, keys: Keys) -> Any:
        self.lines.setdefault(keys, _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.fail(event, keys, f"*{event.anchor} names no finished anchor above it")
            value, values, height = self.anchors[event.anchor]
            self.count(event, keys, values, height)
            return value
        if event.tag:
            raise self.fail(event, keys, f"YAML tags such as {brief(event.tag)} have no meaning in a spec. Remove it")
        values_before, deepest_before, self.deepest = self.values, self.deepest, 0
        self.count(event, keys, 1, 0)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, (*keys, index)) for index, item in enumerate(self.members())]
        else:
            value = self.mapping(keys)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.values - values_before, self.deepest - len(keys))
        self.deepest = max(self.deepest, deepest_before)
        return value

    def members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, keys: Keys) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for event in self.members():
            if not isinstance(event, yaml.ScalarEvent):
                raise self.fail(event, keys, "a key must be plain text")
            place = (*keys, event.value)
            if event.value in data:
                raise self.fail(event, place, f"duplicate key, first given on line {self.lines[place]}. Remove one")
            self.lines[place] = _line(event)
            value = next(self.events)
            if isinstance(value, yaml.ScalarEvent) and not (value.value or value.style or value.tag):
                raise self.fail(event, place, "this key has no value. Give it one, indent what follows, or remove it")
            data[event.value] = self.value(value, place)
        merged = data.pop("<<", [])
        inherited: dict[str, Any] = {}
        for source in reversed(merged) if isinstance(merged, list) else [merged]:  # the first has the last word
            if not isinstance(source, dict):
                raise _error(self.path, self.lines[*keys, "<<"], keys, "`<<` merges mappings only")
            inherited |= source
        return inherited | data


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text, 16 if "x" in text else 10)
    return float(text) if _FLOAT.fullmatch(text) else text


def _describe(model: type[pydantic.BaseModel], data: Any, error: Any) -> tuple[bool, Keys, str]:
    """Whether a pydantic error is about an unknown key, where it is in `data`, and what to tell the user."""
    place: Keys = ()
    for key in error["loc"]:  # which also holds the names of a union's branches
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and key in range(len(data))):
            place, data = (*place, key), data[key]
    match error["type"]:
        case "extra_forbidden":
            return True, place, f"unknown key {brief(place[-1])}. {suggest(place[-1], _keys_at(model, place[:-1]))}"
        case "missing":
            problem = f"the key {error['loc'][-1]!r} is missing. Add it"
        case "literal_error":
            options = [word.strip("'") for word in re.split(", | or ", error["ctx"]["expected"])]
            problem = f"unknown value {brief(data)}. {suggest(data, options)}"
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "too_long" | "string_too_long":
            problem = f"this has a length of {len(error['input'])}; the limit is {error['ctx']['max_length']}"
        case "model_type" | "dict_type":
            problem = f"expected `key: value` entries, not {brief(data)}"
        case _:
            problem = f"{error['msg'].replace('Input should be', 'expected')}, not {brief(error['input'])}"
    return False, place, problem


def _keys_at(annotation: Any, keys: Keys) -> list[str]:
    """The keys that the models at `keys` in a type accept."""
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        fields = {info.alias or name: info.annotation for name, info in annotation.model_fields.items()}
        return _keys_at(fields.get(str(keys[0])), keys[1:]) if keys else list(fields)
    rest = keys[1:] if typing.get_origin(annotation) in (dict, list, tuple) else keys
    return [key for argument in typing.get_args(annotation) for key in _keys_at(argument, rest)]
