"""Reduces a JSON Schema to what llguidance enforces faithfully, and refuses the rest by name.

llguidance ignores keywords that it does not know, and is looser than a validator in a few places.
Either would let a reply finish without fitting the schema.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeGuard

from sagetext.engine.requests import InvalidRequestError

MAX_DEPTH = 32

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_VALUES = {
    *("type", "const", "enum", "required", "pattern", "format", "$ref", "$id", "$anchor"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ENFORCED = _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _VALUES
# No validator refuses a value for these. The last three are OpenAPI's.
_ANNOTATIONS = {
    *("$schema", "$comment", "id", "title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "contentSchema"),
    *("discriminator", "example", "nullable"),
}
# Keywords that llguidance lacks, each with the values for which it asks nothing.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": ({"type": "string"},),
}
_TYPES = ["null", "boolean", "number", "string", "array", "object"]
# llguidance holds numbers as doubles, which have every integer only up to here.
_LARGEST_INTEGER = 2**53 - 1
_MOST_DECIMALS = 9
_TOO_LARGE = f"Numbers may be at most {_LARGEST_INTEGER} in size. Use a string."
# The inclusive keyword, the exclusive one, and the direction into the range.
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))


def enforceable_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without annotations. Every value that it allows also fits `schema`."""
    if not isinstance(schema, Mapping):
        raise InvalidRequestError('The schema must be a JSON object, such as {"type": "object"}.')
    checked: dict[str, Any] = _schema(schema, "#", 1)
    return checked


def _schema(schema: Any, path: str, depth: int) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"The schema at {path[:200]!r} must be an object or a boolean.")
    _check_depth(depth)
    kept = {
        key: _keyword(key, value, path, depth)
        for key, value in schema.items()
        if not _asks_nothing(key, value)
    }
    _check_numbers(kept, path)
    _check_least_properties(kept, path)
    if isinstance(kept.get("oneOf"), list):
        # llguidance proves that branches exclude each other, but looks behind a `$ref` only if it
        # must merge it with something. pydantic writes a discriminated union as such branches.
        kept["oneOf"] = [
            {"type": _TYPES} | branch if isinstance(branch, dict) and "$ref" in branch else branch
            for branch in kept["oneOf"]
        ]
    return kept


def _asks_nothing(key: str, value: Any) -> bool:
    extension = key.startswith("x-") and key != "x-guidance"
    return extension or key in _ANNOTATIONS or value in _HARMLESS.get(key, ())


def _keyword(key: str, value: Any, path: str, depth: int) -> Any:
    inside = f"{path}/{key}"
    if key not in _ENFORCED:
        meant = next((known for known in _ENFORCED if _letters(known) == _letters(key)), None)
        advice = f"Did you mean {meant!r}?" if meant else "Remove it, and check the reply yourself."
        raise _refusal(key, path, advice)
    if key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
        if not isinstance(value, list):
            raise _refusal(key, path, "It must be a list of schemas.")
        return [_schema(each, f"{inside}/{n}", depth + 1) for n, each in enumerate(value)]
    if key in _SCHEMA_MAPS:
        if not isinstance(value, Mapping):
            raise _refusal(key, path, "It must be an object whose values are schemas.")
        return {name: _schema(each, f"{inside}/{name}", depth + 1) for name, each in value.items()}
    if key in _ONE_SCHEMA:
        return _schema(value, inside, depth + 1)
    if key == "$ref" and not str(value).startswith("#"):
        raise _refusal(key, path, "It must point inside this schema, as '#/$defs/Name' does.")
    _check_value(value, key, path, depth)
    return value


def _check_value(value: Any, key: str, path: str, depth: int) -> None:
    _check_depth(depth)
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            _check_value(each, key, path, depth + isinstance(each, Mapping | list))
    elif key in ("const", "enum") and _is_number(value) and abs(value) > _LARGEST_INTEGER:
        raise _refusal(key, path, _TOO_LARGE)


def _check_numbers(schema: dict[str, Any], path: str) -> None:
    """A validator reads a number as a double, where llguidance compares its decimal digits."""
    step = schema.get("multipleOf")
    if isinstance(step, float) and math.isfinite(step) and Fraction(step) != Fraction(str(step)):
        raise _refusal(
            "multipleOf",
            path,
            f"Validators reject some multiples of {step}, which binary floating point cannot hold. "
            "Use an integer of the smaller unit, or a step such as 0.5 or 0.25.",
        )
    for key, exclusive, inward in _BOUNDS:
        # In draft 4 the exclusive keyword is a flag on the other one.
        if schema.get(exclusive) is True and key in schema:
            schema[exclusive] = schema.pop(key)
        for name in (key, exclusive):
            if _is_number(bound := schema.get(name)) and abs(bound) > _LARGEST_INTEGER:
                if bound * inward > 0:
                    raise _refusal(name, path, _TOO_LARGE)
                schema[name] = -inward * _LARGEST_INTEGER
        if schema.get("type") != "integer" and _is_number(schema.get(exclusive)):
            _keep_clear_of_bound(schema, key, exclusive, inward)


def _keep_clear_of_bound(schema: dict[str, Any], key: str, exclusive: str, inward: int) -> None:
    bound = schema[exclusive]
    # A double tells numbers apart by their first 15 digits.
    decimals = min(_MOST_DECIMALS, max(0, 15 - len(f"{abs(bound):.0f}")))
    step = float(f"1e-{decimals}")
    if bound * inward < 0:
        # Otherwise 0.99999999999999999999 would pass as less than 1. An inclusive bound of
        # 0.999999999 would not do, because llguidance then refuses 0.9.
        schema.setdefault("multipleOf", step)
        return
    # On the side that is nearer zero, llguidance can allow the exclusive bound itself.
    del schema[exclusive]
    inside = round(bound + inward * step, decimals)
    if not _is_number(other := schema.get(key)) or (inside - other) * inward > 0:
        schema[key] = inside


def _check_least_properties(schema: dict[str, Any], path: str) -> None:
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > named + 1:
        raise _refusal(
            "minProperties",
            path,
            "A model could write one key twice. List the keys in 'required', or use an array.",
        )


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidRequestError(
            f"The schema is nested deeper than the limit of {MAX_DEPTH} levels. Move its inner "
            "parts to '$defs', and point to them with '$ref'."
        )


def _letters(key: str) -> str:
    return "".join(filter(str.isalpha, key.lower()))


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _refusal(key: str, path: str, advice: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The schema's {key[:100]!r}, at {path[:200]!r}, cannot be enforced. {advice}"
    )
