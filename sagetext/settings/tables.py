"""Which settings are tables, and what their entries hold, read from the model's types."""

from collections.abc import Sequence
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from sagetext.settings.model import Settings


def table_type(annotation: Any) -> Any:
    """The model class or `dict[...]` inside `Annotated` and unions. None for any other type."""
    origin = get_origin(annotation)
    if origin is dict or is_model(annotation):
        return annotation
    if origin in (tuple, list):
        return None
    inner = get_args(annotation)[:1] if origin is Annotated else get_args(annotation)
    return next(filter(None, map(table_type, inner)), None)


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def entry_type(table: Any, key: str) -> Any:
    """The annotation of one entry, with its validators."""
    return table.model_fields[key].rebuild_annotation() if is_model(table) else get_args(table)[1]


def field_names_at(location: Sequence[object]) -> list[str]:
    """The keys of the table at a path such as `("keys", "bob")`."""
    table: Any = Settings
    for key in location:
        table = table_type(entry_type(table, str(key)))
    return list(table.model_fields)
