"""Joins translation units into one, as a linker would, but in source.

Every name at file scope gets a prefix and internal linkage. Definitions that are equal, and rest on equal ones, become
one; those that only share a name are numbered. What no entry point needs is left out.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""/\*.*?\*/ | //[^\n]* | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \.?\d(?:[eEpP][+-]|[\w.])* | \w+ | -> | \.\.\.
        | \\\n | \n | [^\S\n]+ | .""",
    re.DOTALL | re.VERBOSE,
)
_ATTRIBUTE = re.compile(r"__attribute__\(\((?:[^()]|\([^()]*\))*\)\)")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


@dataclass(eq=False)
class _Definition:
    text: str
    names: dict[str, str]  # that it declares, and what they became
    needs: list["_Definition"]


class Linker:
    """`given` maps names that the units use and do not define. `taken` are names that must not be made."""

    def __init__(self, prefix: str, given: Mapping[str, str], taken: Iterable[str] = ()) -> None:
        self._prefix, self._given, self._taken = prefix, given, set(taken)
        self._definitions: dict[str, _Definition] = {}  # by their text, but for their own names
        self._owners: dict[str, _Definition] = {}
        self._counts: Counter[str] = Counter()
        self._scopes: dict[str, dict[str, str]] = {}
        self._entries: list[_Definition] = []

    def entry(self, unit: str, name: str) -> str:
        """What the function `name` of this text is called in the whole."""
        if unit not in self._scopes:
            scope = self._scopes[unit] = dict(self._given)
            for tokens in _items(unit):
                self._add(tokens, scope)
        linked = self._scopes[unit][name]
        self._entries.append(self._owners[linked])
        return linked

    def text(self) -> str:
        needed, waiting = set(), list(self._entries)
        while waiting:
            if (definition := waiting.pop()) not in needed:
                needed.add(definition)
                waiting += definition.needs
        kept = [definition.text for definition in self._definitions.values() if definition in needed]
        gaps = ("\n\n" if "\n" in text + following else "\n" for text, following in zip(kept, [*kept[1:], ""]))  # noqa: B905
        return "".join(text + gap for text, gap in zip(kept, gaps, strict=True)).strip()

    def _add(self, tokens: list[str], scope: dict[str, str]) -> None:
        declared = _declared(tokens)
        if completed := [name for name in declared if tokens[0] != "#" and name in scope]:  # a struct's body
            declared = []
        elif not declared:
            return
        key = _renamed(tokens, scope | {name: name for name in declared})
        if (definition := self._definitions.get(key)) is None:
            names = {name: self._fresh(name) for name in declared}
            text = _internal(_renamed(tokens, scope | names))
            needs = [self._owners[word] for word in dict.fromkeys(re.findall(r"\w+", key)) if word in self._owners]
            definition = self._definitions[key] = _Definition(text, names, needs)
            self._owners |= dict.fromkeys(names.values(), definition)
            for name in completed:
                self._owners[scope[name]].needs.append(definition)
        scope |= definition.names

    def _fresh(self, name: str) -> str:
        name = re.sub("^(kgen|KGEN)_", "", name)
        stem = f"{self._prefix.upper() if name.isupper() else self._prefix}_{name}"
        linked = stem
        while linked in self._taken:
            self._counts[stem] += 1
            linked = f"{stem}_{self._counts[stem] + 1}"
        self._taken.add(linked)
        return linked


def _is_code(token: str) -> bool:
    return not (token.isspace() or token.startswith(("/*", "//", "\\\n")))


def _items(unit: str) -> Iterator[list[str]]:
    """Each declaration, directive or conditional block at file scope, with the comments that touch it."""
    item: list[str] = []
    first = last = ""
    depth = conditions = 0
    is_function = False
    for token in _TOKEN.findall(unit):
        if token == "\n" and not first and item[-1:] == ["\n"]:
            item = []
        elif (
            token == "\n"
            and not (depth or conditions)
            and (first == "#" or last == ";" or (last == "}" and is_function))
        ):
            yield item
            item, first, last, is_function = [], "", "", False
        elif item or not token.isspace():
            item.append(token)
        if _is_code(token):
            if last == "#":
                conditions += token.startswith("if") - (token == "endif")
            is_function |= token == "{" and not depth and last == ")"
            depth += (token in _OPENING) - (token in _CLOSING)
            first, last = first or token, token


def _declared(tokens: list[str]) -> list[str]:
    code = [token for token in _TOKEN.findall(_ATTRIBUTE.sub("", "".join(tokens))) if _is_code(token)]
    if code[0] == "#":
        return list(dict.fromkeys(code[at + 2] for at in range(len(code) - 2) if code[at : at + 2] == ["#", "define"]))
    if code[0] == "enum":
        listed = code[code.index("{") :]
        return [name for before, name in zip(listed, listed[1:], strict=False) if before in "{," and name != "}"]  # noqa: RUF007
    if code[0] == "struct" and code[2] == "{" and code[-2] == "}":
        return [code[1]]
    depth = 0
    for at, token in enumerate(code):
        if not depth and token in ("(", "[", "=", ";"):
            return [code[at - 1]]
        depth += (token == "{") - (token == "}")
    raise AssertionError(f"not a declaration: {' '.join(code[:20])}")


def _renamed(tokens: list[str], scope: Mapping[str, str]) -> str:
    """The members of structs keep their names. A local that hides a name of the file follows that name."""
    places = [at for at, token in enumerate(tokens) if _is_code(token)]
    code, result = ["", *(tokens[at] for at in places), ""], list(tokens)
    is_struct, depth = "struct" in code[1:3], 0
    for at, before, token, after in zip(places, code, code[1:], code[2:], strict=False):
        depth += (token == "{") - (token == "}")
        is_member = before in (".", "->") or (is_struct and depth > 0 and after in (",", ";", "[", ")"))
        if not is_member and before != "#":
            result[at] = scope.get(token, token)
    return "".join(result)


def _internal(text: str) -> str:
    return re.sub(r"^(?=(void|int) \w+\()", "static ", text, flags=re.MULTILINE)
