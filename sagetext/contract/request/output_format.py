"""The ways in which each protocol asks for constrained output, read into one form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sagetext.contract.request.values import BadValueError, ListOf, Text, read_member

# These are vLLM's names in `structured_outputs`.
Kind = Literal["json", "regex", "choice", "grammar"]
_CHOICES = ListOf(Text(), longest=4096, shortest=1)


class OutputFormat(NamedTuple):
    kind: Kind
    # A JSON Schema, a regular expression, a list of strings, or a grammar's text.
    value: Any


ANY_OBJECT = OutputFormat("json", {"type": "object"})


@dataclass(frozen=True)
class Bare:
    """A field that holds one kind of constraint, with nothing around it."""

    kind: Kind

    def read(self, value: Any) -> OutputFormat:
        if self.kind == "choice":
            return OutputFormat(self.kind, list(_CHOICES.read(value)))
        return OutputFormat(
            self.kind, _schema(value) if self.kind == "json" else Text().read(value)
        )

    def json_schema(self) -> dict[str, Any]:
        if self.kind == "choice":
            return _CHOICES.json_schema()
        return {"type": "object" if self.kind == "json" else "string"}


class _Wrapped:
    def json_schema(self) -> dict[str, Any]:
        return {"type": "object"}


class ResponseFormat(_Wrapped):
    """OpenAI's. Its Responses API puts the members of `json_schema` beside `type`."""

    def read(self, value: Any) -> OutputFormat | None:
        kind = _object(value).get("type")
        if kind in ("text", "json_object") and value.get("schema") is None:
            _only_members(value, "type", "schema")
            return ANY_OBJECT if kind == "json_object" else None
        if kind not in ("json_object", "json_schema"):
            raise BadValueError("should be 'text', 'json_object' or 'json_schema'", ".type")
        path = ""
        if "json_schema" in value:
            _only_members(value, "type", "json_schema")
            value, path = _object(value["json_schema"], ".json_schema"), ".json_schema"
        _only_members(value, "type", "name", "description", "schema", "strict", path=path)
        output_format: OutputFormat = read_member(
            Bare("json"), value.get("schema"), f"{path}.schema"
        )
        return output_format


class StructuredOutputs(_Wrapped):
    """vLLM's."""

    def read(self, value: Any) -> OutputFormat:
        _only_members(_object(value), "json", "regex", "choice", "grammar", "json_object")
        given = [kind for kind, member in value.items() if member not in (None, False)]
        if len(given) != 1:
            raise BadValueError("should hold one of json, regex, choice, grammar and json_object")
        (kind,) = given
        if kind == "json_object":
            return ANY_OBJECT
        output_format: OutputFormat = read_member(Bare(kind), value[kind], f".{kind}")
        return output_format


class TgiGrammar(_Wrapped):
    """TGI's. Its type `json_schema` wraps the schema once more, beside a name."""

    def read(self, value: Any) -> OutputFormat:
        _only_members(_object(value), "type", "value")
        kind, member, path = value.get("type"), value.get("value"), ".value"
        if kind not in ("json", "json_object", "json_schema", "regex"):
            raise BadValueError("should be 'json', 'json_schema' or 'regex'", ".type")
        if kind == "json_schema":
            member, path = _object(member, path).get("schema"), ".value.schema"
        reader = Bare("regex" if kind == "regex" else "json")
        output_format: OutputFormat = read_member(reader, member, path)
        return output_format


def _schema(value: Any) -> dict[str, Any]:
    """vLLM and TGI also take a schema as a string of JSON."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise BadValueError('should be a JSON Schema, such as {"type": "object"}')
    return schema


def _object(value: Any, path: str = "") -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise BadValueError("should be an object", path)
    return value


def _only_members(value: Mapping[str, Any], *known: str, path: str = "") -> None:
    for name, member in value.items():
        if name not in known and member not in (None, False):
            raise BadValueError("is not supported here. Leave it out", f"{path}.{name[:100]}")
