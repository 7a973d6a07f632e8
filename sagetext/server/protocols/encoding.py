"""What the routes for embedding and for reranking share."""

from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sagetext.contract.errors import ApiError
from sagetext.contract.limits import MAX_TEXTS
from sagetext.contract.routes import first_path
from sagetext.contract.tasks import Task
from sagetext.server.generating.text_model import rewording_overflow
from sagetext.server.protocols import fields
from sagetext.server.state import ServerState

Texts = Annotated[fields.Texts, Field(min_length=1, max_length=MAX_TEXTS)]


def _lowered(value: Any) -> Any:
    """Text Embeddings Inference capitalises a direction, and its clients do not."""
    return value.lower() if isinstance(value, str) else value


class EncodingRequest(fields.Body):
    model: str | None = Field(None, description="Needed only where several models could answer.")
    truncate: bool = Field(False, description="Cut a text that is too long, in place of a 400.")
    truncation_direction: Annotated[Literal["right", "left"], BeforeValidator(_lowered)] = Field(
        "right", description="The end that is cut off."
    )

    @property
    def truncation(self) -> Literal["right", "left"] | None:
        return self.truncation_direction if self.truncate else None


def advising(how_to_truncate: str = '`"truncate": true`') -> AbstractContextManager[None]:
    """Adds the fix to the refusal of a text that is too long."""
    return rewording_overflow(after=f" Split the text, or send {how_to_truncate} to have it cut.")


def wrong_task(state: ServerState, wanted: Task) -> ApiError:
    task = state.task
    does = f"It {task.activity}, at {first_path(task)}." if task else "It has only a handler."
    return ApiError(
        400,
        f"The model {state.name!r} does not {wanted.ability}. {does} Name a model that has "
        f'`task = "{wanted.name}"` in sagetext.toml, or add one there.',
        field="model",
    )
