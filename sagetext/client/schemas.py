"""A schema on its way to the server, and the value that comes back."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from sagetext.client.transport import RequestError

if TYPE_CHECKING:
    from pydantic import BaseModel

Schema: TypeAlias = "Mapping[str, Any] | type[BaseModel]"


def json_schema_of(schema: Schema) -> dict[str, Any]:
    return dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema()


def require_whole(finish_reason: str | None) -> None:
    if finish_reason == "length":
        raise RequestError(
            "The reply ran out of tokens before its JSON was whole. Raise `length`, or bound the "
            "schema's strings and lists with maxLength and maxItems.",
            type="length",
        )


def parsed(text: str, finish_reason: str, schema: Schema) -> Any:
    require_whole(finish_reason)
    if isinstance(schema, Mapping):
        return json.loads(text)
    try:
        return schema.model_validate_json(text)
    # A model's own validators can refuse what its JSON Schema allows.
    except ValueError as error:
        raise RequestError(
            f"The reply fits the schema of {schema.__name__}, which still refused it: {error}",
            type="validation",
        ) from error
