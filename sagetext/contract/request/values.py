"""The types of value that a request field can hold. Each reads a JSON value, or refuses it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from sagetext.contract.limits import MAX_BIASES, MAX_STOP_STRING_LENGTH, MAX_STOP_STRINGS

LARGEST_COUNT = 2**31 - 1
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on", "t", "y"), True),
    **dict.fromkeys(("false", "0", "no", "off", "f", "n"), False),
}


class BadValueError(ValueError):
    """Its message can follow the field's name. `within` is the path to a member, as in `[0]`."""

    def __init__(self, problem: str, within: str = "") -> None:
        super().__init__(problem)
        self.within = within


class ValueType(Protocol):
    def read(self, value: Any) -> Any:
        """The value in its one Python form. Raises BadValueError."""

    def json_schema(self) -> dict[str, Any]: ...


def read_member(value_type: ValueType, value: Any, path: str) -> Any:
    """Reads a member of a list or an object, so that an error names its path."""
    try:
        return value_type.read(value)
    except BadValueError as error:
        raise BadValueError(str(error), path + error.within) from None


class Text:
    def read(self, value: Any) -> str:
        if not isinstance(value, str):
            raise BadValueError("should be a valid string")
        return value

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string"}


class Flag:
    def read(self, value: Any) -> bool:
        if (flag := _BOOLEANS.get(str(value).lower())) is None:
            raise BadValueError("should be true or false")
        return flag

    def json_schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


def is_set(fields: Mapping[str, Any], name: str) -> bool:
    return Flag().read(fields.get(name) or False)


class FlagOrNever:
    """transformers' `early_stopping`."""

    def read(self, value: Any) -> bool | str:
        if (word := str(value).lower()) != "never" and word not in _BOOLEANS:
            raise BadValueError('should be true, false or "never"')
        return _BOOLEANS.get(word, word)

    def json_schema(self) -> dict[str, Any]:
        return {"enum": [True, False, "never"]}


@dataclass(frozen=True)
class Number:
    """It may also come as a string, as it does from a form or a spreadsheet."""

    low: float
    high: float = math.inf
    excludes_low: bool = False

    def read(self, value: Any) -> float:
        if isinstance(value, bool):
            raise BadValueError("should be a number, not true or false")
        number = self._convert(value)
        if number < self.low or (self.excludes_low and number == self.low):
            or_equal = "" if self.excludes_low else " or equal to"
            raise BadValueError(f"should be greater than{or_equal} {self.low}")
        if number > self.high:
            raise BadValueError(f"should be less than or equal to {self.high}")
        return number

    def json_schema(self) -> dict[str, Any]:
        lowest = {"exclusiveMinimum" if self.excludes_low else "minimum": self.low}
        highest = {"maximum": self.high} if self.high < math.inf else {}
        return {"type": "number", **lowest, **highest}

    def _convert(self, value: Any) -> float:
        try:
            number = float(value)
        except (ValueError, TypeError, OverflowError):
            raise BadValueError("should be a valid number") from None
        if not math.isfinite(number):
            raise BadValueError("should be a finite number")
        return number


@dataclass(frozen=True)
class Integer(Number):
    high: float = LARGEST_COUNT

    def json_schema(self) -> dict[str, Any]:
        return super().json_schema() | {"type": "integer"}

    def _convert(self, value: Any) -> int:
        # Read as text, since a float would round a 64-bit seed.
        digits = re.fullmatch(r"\s*([+-]?[0-9]{1,400})(\.0*)?\s*", str(value))
        if digits is None:
            raise BadValueError("should be a valid integer")
        return int(digits[1])


@dataclass(frozen=True)
class ListOf:
    member: ValueType
    longest: int
    shortest: int = 0

    def read(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise BadValueError("should be a list")
        if len(value) > self.longest:
            raise BadValueError(f"should have at most {self.longest} items")
        if len(value) < self.shortest:
            raise BadValueError(f"should have at least {self.shortest} item")
        return tuple(read_member(self.member, one, f"[{at}]") for at, one in enumerate(value))

    def json_schema(self) -> dict[str, Any]:
        bounds = {"minItems": self.shortest, "maxItems": self.longest}
        return {"type": "array", "items": self.member.json_schema(), **bounds}


class _StopString(Text):
    def read(self, value: Any) -> str:
        text = super().read(value)
        if not 0 < len(text) <= MAX_STOP_STRING_LENGTH:
            raise BadValueError(
                f"should have at least 1 character, and at most {MAX_STOP_STRING_LENGTH}"
            )
        return text

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "minLength": 1, "maxLength": MAX_STOP_STRING_LENGTH}


class StopStrings:
    """A string, or a list of them."""

    _list = ListOf(_StopString(), MAX_STOP_STRINGS)

    def read(self, value: Any) -> tuple[str, ...]:
        return self._list.read(([value] if value else []) if isinstance(value, str) else value)

    def json_schema(self) -> dict[str, Any]:
        one = {"type": "string", "maxLength": MAX_STOP_STRING_LENGTH}
        return {"anyOf": [one, self._list.json_schema()]}


class TokenBiases:
    """OpenAI's `logit_bias`: an object from token ids to the numbers added to their logits."""

    _bias = Number(-100, 100)
    _token_id = "^[0-9]{1,9}$"

    def read(self, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise BadValueError("should be an object")
        if len(value) > MAX_BIASES:
            raise BadValueError(f"should have at most {MAX_BIASES} items")
        if not all(re.fullmatch(self._token_id, token) for token in value):
            raise BadValueError('should have token ids as its keys, as in {"50256": -100}')
        return {int(id_): read_member(self._bias, bias, f".{id_}") for id_, bias in value.items()}

    def json_schema(self) -> dict[str, Any]:
        return {
            "type": "object",
            "propertyNames": {"pattern": self._token_id},
            "additionalProperties": self._bias.json_schema(),
            "maxProperties": MAX_BIASES,
        }


TOKEN_ID = Integer(0)
TOKEN_IDS = ListOf(TOKEN_ID, longest=1_000_000)
