"""The models behind every protocol, as blocking calls. TorchServe and Triton host it too."""

import functools
import json
import threading
import weakref
from collections.abc import Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple

from sagetext.contract.attributes import MAIN_MODEL, MODEL, PRECISION, WEIGHTS
from sagetext.contract.errors import SERVER_STOPPING, ApiError, SagetextError
from sagetext.contract.limits import MAX_SERVERLESS_REPLY_BYTES
from sagetext.server.adapted import AdaptedEngine
from sagetext.server.exchange import Exchange, Reply
from sagetext.server.generating.text_model import TextModel
from sagetext.server.guests import Guest, find_guests
from sagetext.server.handlers import find_handler
from sagetext.server.loading import load_model, model_folder
from sagetext.server.models import ServedModels
from sagetext.server.options import ServerOptions
from sagetext.server.predict_thread import PredictThread
from sagetext.server.state import ServerState
from sagetext.server.tasks.base import Predictor
from sagetext.sizing.sharing import naming_the_guest

if TYPE_CHECKING:
    from sagetext.engine.engine import Engine


class Invocation(NamedTuple):
    # A route's path. None recognises the route from the body.
    path: str | None
    body: bytes
    request_id: str = ""
    # On the clock of `time.monotonic`.
    deadline: float | None = None
    cache_scope: str = ""
    # None lets the request choose, as one to the bare endpoint does.
    model: str | None = MAIN_MODEL


class Service:
    def __init__(self, model: "Engine | Predictor | None", options: ServerOptions) -> None:
        self.engines: list[Engine] = []
        self._predictors: list[Predictor] = []
        self._threads: list[PredictThread] = []
        # The host's.
        self.state = self._state_of(model, options)
        self.engine = self.engines[0] if self.engines else None
        self.attributes = self.state.attributes
        self.models = ServedModels(self.state)
        self._exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()
        self._starting = threading.Lock()
        self._closed = False
        if handler := find_handler(options):
            loading = self.state.predict_thread.submit(functools.partial(handler.load, self._ask))
            try:
                # A wait without a timeout can sleep through a signal, and on Windows always does.
                while not futures.wait([loading], timeout=0.25).done:
                    pass
                loading.result()
            except BaseException:
                self.close()
                raise
            self.state.handler = handler
        elif model is None:
            self.close()
            raise SagetextError('model = "none" needs a handler. Set handler, or name a model.')

    @classmethod
    def load(cls, options: ServerOptions) -> "Service":
        """The model of `options`, and its guests."""
        folder, guests = model_folder(options), find_guests(options)
        guests_options: list[ServerOptions] = []
        if guests:
            from sagetext.server.memory import dividing_memory

            options, *guests_options = dividing_memory(options, guests)
        service = cls(load_model(folder, options), options)
        try:
            for guest, own in zip(guests, guests_options, strict=True):
                with naming_the_guest(guest.name):
                    service._add_guest(guest, own)
        except BaseException:
            service.close()
            raise
        return service

    @property
    def healthy(self) -> bool:
        stuck = any(thread.stuck for thread in self._threads)
        return not stuck and all(engine.healthy for engine in self.engines)

    @property
    def queued_predictions(self) -> int:
        return sum(thread.queued for thread in self._threads)

    def invoke(
        self,
        path: str | None,
        body: bytes,
        request_id: str = "",
        deadline: float | None = None,
        model: str | None = MAIN_MODEL,
    ) -> Reply:
        """A failure is a reply too. A stream's events come in one piece."""
        return self.invoke_batch([Invocation(path, body, request_id, deadline, model=model)])[0]

    def invoke_batch(self, invocations: Sequence[Invocation]) -> list[Reply]:
        """All start before any is awaited, so the engine batches them. Each fails alone."""
        started = []
        for path, body, request_id, deadline, cache_scope, model in invocations:
            exchange, woken = Exchange(request_id, deadline, cache_scope, model), threading.Event()
            with self._starting:
                if self._closed:
                    exchange.fail(stopping())
                else:
                    self._exchanges.add(exchange)
                    exchange.start(self.models, path, body, woken.set)
            started.append((exchange, woken))
        return [_await_reply(exchange, woken) for exchange, woken in started]

    def close(self) -> None:
        """Open calls get a 503 first. The engine's own error would be logged as a fault of each."""
        with self._starting:
            self._closed = True
            for exchange in self._exchanges:
                exchange.interrupt(stopping())
        for parts in (self._threads, self.engines, self._predictors):
            for part in parts:
                part.close()

    def _state_of(self, model: "Engine | Predictor | None", options: ServerOptions) -> ServerState:
        self._threads.append(thread := PredictThread(options.engine.max_queue))
        state = ServerState(options.name, persona=options.persona, predict_thread=thread)
        if options.engine.memory_mb:
            state.max_reply_bytes = MAX_SERVERLESS_REPLY_BYTES
        if isinstance(model, Predictor):
            self._predictors.append(model)
            state.predictor = model
            state.attributes = {WEIGHTS: model.weights, PRECISION: model.precision}
        elif model is not None:
            self.engines.append(model)
            _generate_with(state, model, options)
        return state

    def _add_guest(self, guest: Guest, options: ServerOptions) -> None:
        if not guest.is_adapter:
            state = self._state_of(load_model(guest.folder, options), options)
        elif self.engine:
            # An adapter predicts nothing, so it needs no thread of its own.
            idle = self.state.predict_thread
            state = ServerState(guest.name, persona=options.persona, predict_thread=idle)
            _generate_with(state, AdaptedEngine(self.engine, guest.folder, options), options)
        else:
            raise SagetextError("It is an adapter, and its host does not generate text.")
        state.attributes[MODEL] = guest.name
        self.models.guests[guest.name] = state

    def _ask(self, path: str, body: dict[str, Any], deadline: float | None, scope: str) -> Any:
        invocation = Invocation(path, json.dumps(body).encode(), "", deadline, scope)
        ((status, reply),) = self.invoke_batch([invocation])
        if status != 200:
            message = json.loads(reply)["error"]["message"]
            raise ApiError(status, message, retry_after=1 if status == 429 else None)
        return json.loads(reply)


def _generate_with(
    state: ServerState, engine: "Engine | AdaptedEngine", options: ServerOptions
) -> None:
    state.generator = TextModel(engine, options)
    state.attributes = {WEIGHTS: engine.info.weights, PRECISION: engine.info.precision}


def stopping() -> ApiError:
    return ApiError(503, SERVER_STOPPING, retry_after=1)


def _await_reply(exchange: Exchange, woken: threading.Event) -> Reply:
    events = b""
    while not exchange.finished:
        woken.wait(min(exchange.seconds_left, 1))
        woken.clear()
        events += exchange.take()
    streamed = exchange.work.streams and not exchange.failed_early
    return Reply(200, events) if streamed else exchange.reply()
