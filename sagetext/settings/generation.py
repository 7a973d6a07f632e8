"""The `[generation]` table, whose keys follow from the request fields."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, create_model

from sagetext.contract.request.defaults import DEFAULTS
from sagetext.contract.request.field import RequestField
from sagetext.contract.request.values import BadValueError
from sagetext.settings.values import parse_toml_value, template_json

# A stop string such as "[END]" is no list.
_TOML_LIST = re.compile(r"""\s*\[\s*["'\d\[\]]""")


class _GenerationTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @property
    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    def as_variable(self) -> str:
        return template_json(self.stated, separators=(",", ":"))


def _key(field: RequestField) -> Any:
    def read(value: Any) -> Any:
        # `-c` gives only strings, so a list arrives as TOML.
        if isinstance(value, str) and _TOML_LIST.match(value):
            value = parse_toml_value(value)
        try:
            return None if value is None else field.type.read(value)
        except BadValueError as error:
            raise ValueError(f"{value!r} will not do. It {error}.") from None

    described = Field(None, description=field.description)
    schema = WithJsonSchema(field.type.json_schema())
    return Annotated[Any, BeforeValidator(read), schema], described


if TYPE_CHECKING:
    GenerationSettings = _GenerationTable
else:
    GenerationSettings = create_model(
        "GenerationSettings",
        __base__=_GenerationTable,
        __doc__="Defaults for requests.",
        **{name: _key(field) for name, field in DEFAULTS.fields.items()},
    )
