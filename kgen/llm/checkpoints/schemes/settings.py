"""The keys of a checkpoint's quantization. Each is read, is known to change nothing, or is refused."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from kgen.errors import ModelError
from kgen.llm.extra import library
from kgen.spec.document import brief

_T = TypeVar("_T")
_REQUIRED: Any = object()
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    str: "a text",
    float: "a number",
    list: "a list",
    dict: "keys",
}
_MATCH_SECONDS = 1


class SchemeSettings:
    def __init__(self, where: str, values: Mapping[str, Any]) -> None:
        self.where, self.values = where, values
        self._read: set[str] = set()

    def get(self, key: str, kind: type[_T], default: Any = _REQUIRED) -> _T:
        self._read.add(key)
        if (value := self.values.get(key)) is None:
            if default is _REQUIRED:
                raise ModelError(f"{self.where}{key} is missing")
            return default
        if type(value) is not kind:
            raise ModelError(f"{self.where}{key} is {brief(value)}; expected {_KINDS[kind]}")
        return value

    def choice(self, key: str, options: Collection[Any], default: Any = None) -> Any:
        """Texts may be in any case."""
        self._read.add(key)
        if (value := default if self.values.get(key) is None else self.values[key]) is None:
            raise ModelError(f"{self.where}{key} is missing")
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(option) and value == option for option in options):
            raise self.unsupported(key, f"It reads: {', '.join(map(str, options))}")
        return value

    def group_size(self, key: str, default: Any = _REQUIRED) -> int:
        """0 for a whole row, which configs write as -1."""
        if (size := self.get(key, int, default)) != -1 and (size < 8 or size % 8):
            raise self.unsupported(key, "A group is a multiple of 8 weights, or -1 for a row")
        return max(size, 0)

    def block_shape(self, key: str) -> tuple[int, int]:
        match self.get(key, list):
            case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 8 == 0:
                return rows, columns
        raise self.unsupported(key, "A block is [rows, columns], with a multiple of 8 columns")

    def spelling(self, *keys: str) -> str:
        """Which of the names of one key these settings use."""
        self._read.update(keys)
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def section(self, key: str) -> "SchemeSettings":
        return SchemeSettings(f"{self.where}{key}.", self.get(key, dict, {}))

    def unsupported(self, key: str, advice: str = "") -> ModelError:
        return ModelError(
            f"{self.where}{key} is {brief(self.values.get(key))}, which kgen does not run. {advice}".strip()
        )

    def refuse(self, *keys: str) -> None:
        """Those that change the arithmetic whenever they are set."""
        if key := next((key for key in keys if self.values.get(key)), None):
            raise self.unsupported(key)

    def finish(self, harmless: str = "") -> None:
        """Refuses each key that is set, unless it was read or is among the words of `harmless`."""
        known = {*self._read, *harmless.split()}
        for key, value in self.values.items():
            if value and key not in known and not key.startswith("_"):
                raise ModelError(
                    f"{self.where}{key} is {brief(value)}. kgen does not know this key, which may change the "
                    "arithmetic. If it does not, remove it"
                )

    def matches(self, pattern: str, name: str) -> bool:
        """Whether a regular expression of the config matches from the start. It cannot take for ever."""
        regex = library("regex")
        try:
            return bool(regex.match(pattern, name, timeout=_MATCH_SECONDS))
        except (regex.error, TimeoutError, RecursionError) as error:
            raise ModelError(f"{self.where.rstrip('.: ')}: cannot use the pattern {brief(pattern)}: {error}") from None
