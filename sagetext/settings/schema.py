"""The JSON Schema of `sagetext.toml`, for editors. Run this module to print it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from sagetext.settings.model import Settings

SCHEMA_FILE = "sagetext.schema.json"

_ENVIRONMENTS = {
    "description": "Environments by name. `-c env=NAME` applies one over the top-level settings.",
    "type": "object",
    "additionalProperties": {"allOf": [{"$ref": "#"}], "not": {"required": ["env"]}},
}
# Pydantic writes defaults in its own JSON form, which for durations is ISO 8601.
_DEFAULTS = {
    "timeout": f"{Settings().timeout.seconds}s",
    "expires_after": "never",
    "idle_after": "never",
}
# Pydantic leaves its own names on bounds that follow a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _TomlSchema(GenerateJsonSchema):
    """Describes what the file may hold, which differs from JSON in having no null."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])


def schema_text() -> str:
    schema = _tidied(Settings.model_json_schema(schema_generator=_TomlSchema))
    properties = schema["properties"]
    for key, default in _DEFAULTS.items():
        properties[key]["default"] = default
    for table in (schema, *schema["$defs"].values()):
        for entry in table.get("properties", {}).values():
            entry["description"] = " ".join(entry["description"].split())
    for key, field in Settings.model_fields.items():
        _allow_text(properties[key], optional=field.default is None)
    properties["env"] = _ENVIRONMENTS
    # Draft 7 is the newest that every TOML editor reads.
    header = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(header | schema | {"title": "sagetext.toml"}, indent=2) + "\n"


def _allow_text(entry: dict[str, Any], *, optional: bool) -> None:
    """A list may be written as one string, and `""` clears an optional setting."""
    kind = entry.get("type")
    if kind == "array":
        entry["type"] = ["array", "string"]
    elif kind == "object" and "minLength" in entry:
        entry["minProperties"] = entry.pop("minLength")
    elif optional and kind in ("integer", "number", "boolean"):
        entry |= {"type": [kind, "string"], "maxLength": 0}
    elif optional:
        entry.pop("minLength", None)


def _tidied(value: Any) -> Any:
    """Without null defaults, and with JSON Schema's names for bounds."""
    if not isinstance(value, dict):
        return value
    return {_BOUNDS.get(key, key): _tidied(each) for key, each in value.items() if each is not None}


if __name__ == "__main__":
    print(schema_text(), end="")
