"""What a deployment serves, as the protocols see it."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from sagetext.contract.errors import ApiError
from sagetext.contract.limits import MAX_REPLY_BYTES
from sagetext.contract.routes import first_path
from sagetext.contract.tasks import GENERATION, Task
from sagetext.server.dialogue.layouts import Layout, layout_for
from sagetext.server.generating.text_model import TextModel
from sagetext.server.predict_thread import Prediction, PredictThread, RunBatch

if TYPE_CHECKING:
    from sagetext.server.handlers import UserHandler
    from sagetext.server.tasks.base import Predictor


@dataclass
class ServerState:
    name: str
    generator: TextModel | None = None
    predictor: "Predictor | None" = None
    handler: "UserHandler | None" = None
    persona: tuple[str, ...] = ()
    # Runs the predictor and the handler.
    predict_thread: PredictThread = field(default_factory=PredictThread)
    since: int = field(default_factory=lambda: int(time.time()))
    max_reply_bytes: int = MAX_REPLY_BYTES
    # What each reply says of the model, in SageMaker's custom attributes.
    attributes: dict[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Task | None:
        """None for a handler with no model."""
        return GENERATION if self.generator else self.predictor.task if self.predictor else None

    @property
    def model(self) -> TextModel:
        if self.generator is None:
            job = self.task.activity if self.task else "has a handler and no model"
            path = first_path(self.task) if self.task else "/predict"
            example = '{"input": "some text"} ' if path == "/predict" else ""
            raise ApiError(400, f"This deployment {job}. POST {example}to {path}.")
        return self.generator

    @functools.cached_property
    def layout(self) -> Layout:
        return layout_for(self.model)

    def predicting(
        self, run: RunBatch, inputs: Sequence[Sized], word: Callable[..., Any], reply_bytes: int = 0
    ) -> Prediction:
        """Work for the predictor, on at least one input. `word` gets the list of their results."""
        assert self.predictor
        submit, most = self.predict_thread.submit_inputs, self.predictor.slice_tokens
        tokens = sum(map(len, inputs))
        return Prediction(lambda _: submit(run, inputs, most), word, tokens, reply_bytes)


class Call(NamedTuple):
    """A request, as it reaches its protocol."""

    body: dict[str, Any]
    request_id: str
    # The values of the route's placeholders.
    parameters: Mapping[str, str]
    # True where no route was named, and the body gave it away.
    recognised: bool = False
    cache_scope: str = ""
    # The guests that its caller may learn of. A request from the proxy sees none.
    guests: Sequence[ServerState] = ()
