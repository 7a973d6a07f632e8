"""Varied JSON Schemas: one for each enforced keyword, and the kinds that applications send."""

import datetime
import enum
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
SHORT: Schema = {"type": "string", "maxLength": 24}
INTEGER: Schema = {"type": "integer"}
BOOLEAN: Schema = {"type": "boolean"}


def record(**properties: Any) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items} | more


class _Priority(enum.Enum):
    LOW = "low"
    HIGH = "high"


class _Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class _Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class _Owner(BaseModel):
    pet: Annotated[_Cat | _Dog, Field(discriminator="kind")]


class _Ticket(BaseModel):
    model_config = ConfigDict(extra="forbid")
    title: str = Field(max_length=30, description="One line.")
    priority: _Priority = _Priority.LOW
    due: datetime.date | None = None


class _Order(BaseModel):
    id: uuid.UUID
    price: float = Field(gt=0, lt=1000)
    size: tuple[int, int]


class _Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    value: int
    children: list["_Tree"] = Field(max_length=2)


_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")

SCHEMAS: dict[str, Schema] = {
    "anything": {},
    "any object": {"type": "object"},
    "null": {"type": "null"},
    "boolean": BOOLEAN,
    "integer": INTEGER,
    "number": {"type": "number"},
    "string": STRING,
    "several types": {"type": ["integer", "null", "boolean"]},
    "integer range": INTEGER | {"minimum": -12, "maximum": 340},
    "open integer range": INTEGER | {"exclusiveMinimum": 0, "exclusiveMaximum": 3},
    "64-bit integer": INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
    "probability": {"type": "number", "minimum": 0, "maximum": 1},
    "open number range": {"type": "number", "exclusiveMinimum": -1.5, "exclusiveMaximum": 1},
    "multiple": INTEGER | {"multipleOf": 7, "minimum": 1, "maximum": 500},
    "quarters": {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 5},
    "string length": STRING | {"minLength": 3, "maxLength": 6},
    "pattern": STRING | {"pattern": r"^[A-Z]{2}-\d{3}$"},
    "unanchored pattern": SHORT | {"pattern": "a"},
    "pattern of escapes": STRING | {"pattern": r'^["\\\n]{1,3}$'},
    "labels": {"enum": ["positive", "negative", "neutral"]},
    "mixed enum": {"enum": [1, 12, 1.5, "1", None, True, [1], {"a": 1}]},
    "unicode enum": {"enum": ["oui ça va", "日本語", "🦙", 'say "hi"', "a\tb"]},
    "constant": {"const": {"version": 2, "tags": ["a", "b"]}},
    **{name: STRING | {"format": name} for name in _FORMATS},
    "list": array(INTEGER),
    "bounded list": array(SHORT, minItems=2, maxItems=3),
    "matrix": array(array(BOOLEAN, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "tuple": {"type": "array", "prefixItems": [SHORT, INTEGER], "items": False, "minItems": 2},
    "draft 7 tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [BOOLEAN, INTEGER],
        "additionalItems": False,
    },
    "person": record(name=STRING, age=INTEGER | {"minimum": 0, "maximum": 120}),
    "optional keys": record(a=BOOLEAN, b=INTEGER, c=SHORT) | {"required": ["b"]},
    "further keys": {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]},
    "odd keys": record(**{"": BOOLEAN, 'a"b': BOOLEAN, "né/e": BOOLEAN, "not": BOOLEAN}),
    "map": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    "filled map": {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1},
    "key patterns": {
        "type": "object",
        "patternProperties": {"^n[a-z]$": INTEGER, "^b[a-z]$": BOOLEAN},
        "additionalProperties": False,
    },
    "nested": record(user=record(name=SHORT, address=record(city=SHORT)), active=BOOLEAN),
    "entities": array(record(text=SHORT, kind={"enum": ["person", "place"]}), maxItems=2),
    "any of": {"anyOf": [record(error=SHORT), record(result=INTEGER)]},
    "one of": {"oneOf": [SHORT, INTEGER, array(BOOLEAN)]},
    "all of": {"allOf": [INTEGER | {"minimum": 10}, {"maximum": 99}, {"multipleOf": 5}]},
    "references": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=INTEGER, y=INTEGER)}},
    "linked list": record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "tool call": record(
        name={"const": "get_weather"}, arguments=record(city=SHORT, unit={"enum": ["C", "F"]})
    ),
    "pydantic union": _Owner.model_json_schema(),
    "pydantic defaults": _Ticket.model_json_schema(),
    "pydantic types": _Order.model_json_schema(),
    "pydantic recursion": _Tree.model_json_schema(),
}
