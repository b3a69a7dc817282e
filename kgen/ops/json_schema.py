"""JSON Schemas of the specs, for editors. They come from the classes that check a spec's keys.

A schema knows keys and the form of values. How values must fit together is checked only when kgen reads the spec.
"""

from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from kgen.ops.launch import LAUNCH_SETTINGS
from kgen.ops.schema import ANY_FORMAT, OpSpec, _grid, _listed
from kgen.spec.document import VERSION
from kgen.spec.dtypes import DTYPES
from kgen.spec.format import _FormatFile
from kgen.spec.search import list_specs

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


class _WithShortForms(GenerateJsonSchema):
    """A value that is converted before it is checked may also be written as it is before that."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        full, convert = super().function_before_schema(schema), schema["function"]["function"]
        if convert is _listed:
            return {"anyOf": [full, self.generate_inner(_items(schema))]}
        return {"anyOf": [full, {"const": "per_tensor"} if convert is _grid else {"type": "string"}]}


def _items(schema: Any) -> Any:
    return schema.get("items_schema") or _items(schema["schema"])


def spec_schema(kind: str | None = None) -> dict[str, Any]:
    """Of an "op" or a "format". With no kind, it takes either, and tells them apart by the key `op`."""
    definitions: dict[str, Any] = {}
    kinds = {name: _schema(name, model, definitions) for name, model in (("op", OpSpec), ("format", _FormatFile))}
    # Aliases and a user's own formats are legal too, so these are only offered.
    tensor = definitions["TensorSpec"]["properties"]
    tensor["dtype"]["examples"], tensor["format"]["examples"] = list(DTYPES), [*list_specs("format"), ANY_FORMAT]
    _name_launch_settings(kinds["op"]["properties"]["launch"])
    either = {"title": "kgen spec", "if": {"required": ["op"]}, "then": kinds["op"], "else": kinds["format"]}
    return {"$schema": _DIALECT, **(kinds[kind] if kind else either), "$defs": definitions}


def _name_launch_settings(launch: dict[str, Any]) -> None:
    sizes = launch["additionalProperties"]["additionalProperties"]
    launch["additionalProperties"] = False
    launch["properties"] = {
        target: {"type": "object", "properties": dict.fromkeys(settings, sizes), "additionalProperties": False}
        for target, settings in LAUNCH_SETTINGS.items()
    }


def _schema(name: str, model: type[pydantic.BaseModel], definitions: dict[str, Any]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_WithShortForms)
    definitions |= schema.pop("$defs", {})
    schema["properties"]["version"] = {"const": VERSION}
    return schema | {"title": f"kgen {name} spec"}
