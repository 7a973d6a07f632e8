"""SageMaker's container contract, and every route at its own path, as an ASGI application."""

import asyncio
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from sagetext.contract import attributes
from sagetext.contract.allowance import Allowance
from sagetext.contract.bodies import check_size
from sagetext.contract.deadlines import MAX_TIMEOUT, PLAIN_INVOCATION_LIMIT
from sagetext.contract.errors import MODEL_LOADING, MODEL_STOPPED, ApiError
from sagetext.contract.protocols import REQUEST_ID_HEADER
from sagetext.contract.transform import CONTENT_TYPE
from sagetext.server.exchange import Exchange
from sagetext.server.routing import route_at
from sagetext.server.service import Service, stopping
from sagetext.server.web.delivery import Delivery, hung_up
from sagetext.server.web.metrics import Metrics
from sagetext.server.web.transform import EXECUTION_PARAMETERS, Transformer

# Requests whose bodies are being read or checked. The engine bounds the ones past that stage.
MAX_ARRIVING = 256
# Checking a body of this size takes less time than handing it to a thread.
_SMALL_BODY = 4096
_INVOCATIONS = "/invocations"
_REQUEST_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)


class App:
    """Answers 503 until `service` is set. `transform` is for a Batch Transform job's container."""

    def __init__(self, *, transform: bool = False) -> None:
        self._transformer = Transformer() if transform else None
        self.service: Service | None = None
        self.draining = False
        self.metrics = Metrics()
        self.open: set[Delivery] = set()
        self._arriving = 0
        self._checkers = ThreadPoolExecutor(1, thread_name_prefix="check")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/ping":
            await self._ping()(scope, receive, send)
        elif scope["path"] == "/metrics":
            text, content_type = self.metrics.exposition()
            await Response(text, media_type=content_type)(scope, receive, send)
        elif self._transformer and scope["path"] == "/execution-parameters":
            await JSONResponse(EXECUTION_PARAMETERS)(scope, receive, send)
        elif self._transformer and scope["path"] == _INVOCATIONS:
            response = await self._transform(self._transformer, Request(scope, receive))
            await response(scope, receive, send)
        else:
            await self._answer(Request(scope, receive), send)

    def abandon(self) -> None:
        """Give every open request an error, which is better than a broken connection."""
        for delivery in self.open:
            delivery.interrupt(stopping())

    def _ready_service(self) -> Service:
        if self.draining:
            raise stopping()
        if self.service is None:
            raise ApiError(503, MODEL_LOADING, retry_after=1)
        if not self.service.healthy:
            raise ApiError(503, MODEL_STOPPED)
        return self.service

    def _ping(self) -> Response:
        try:
            self._ready_service()
        except ApiError as error:
            return PlainTextResponse(error.message, error.status)
        return PlainTextResponse()

    async def _transform(self, transformer: Transformer, request: Request) -> Response:
        """SageMaker bounds the payload, and calls again after an error status."""
        try:
            replies = await transformer.answer(self._ready_service(), await request.body())
        except ApiError as error:
            return PlainTextResponse(error.message, error.status)
        return Response(replies, media_type=CONTENT_TYPE)

    async def _answer(self, request: Request, send: Send) -> None:
        given = attributes.decode_attributes(request.headers.get(attributes.HEADER))
        request_id = given.get(attributes.REQUEST_ID, "")
        exchange = Exchange(
            request_id if _REQUEST_ID.fullmatch(request_id) else "",
            cache_scope=given.get(attributes.CACHE_SCOPE, ""),
            model=given.get(attributes.MODEL),
        )
        delivery = Delivery(exchange)
        self.open.add(delivery)
        try:
            try:
                await self._start(request, given, delivery)
            except Exception as error:
                exchange.fail(error)
            heartbeat = given.get(attributes.HEARTBEAT) == "1"
            response = await delivery.response(request, heartbeat=heartbeat)
            response.headers.update(self._headers(request, exchange))
            with contextlib.suppress(ClientDisconnect):
                await response(request.scope, request.receive, send)
        finally:
            if not exchange.finished:
                exchange.fail(hung_up())
            self.metrics.record(exchange)
            self.open.remove(delivery)

    async def _start(self, request: Request, given: dict[str, str], delivery: Delivery) -> None:
        exchange = delivery.exchange
        path = request.scope["path"]
        if path == _INVOCATIONS:
            path = given.get(attributes.ROUTE)
        # Known first, so that even an early error has the protocol's shape.
        exchange.route = None if path is None else route_at(path)
        if request.method != (method := _method_for(request, exchange)):
            raise ApiError(405, f"This route takes {method}, not {request.method[:20]}.")
        exchange.deadline = exchange.began + _seconds_allowed(given)
        exchange.allowance = Allowance.read(given)
        models = self._ready_service().models
        if self._arriving >= MAX_ARRIVING:
            raise ApiError(429, "Too many requests are arriving. Try again shortly.", retry_after=1)
        self._arriving += 1
        try:
            body = await _read_body(request, min(exchange.seconds_left, PLAIN_INVOCATION_LIMIT))
            if len(body) <= _SMALL_BODY and not models.may_read_weights(exchange.model):
                exchange.start(models, path, body, delivery.wake)
            else:
                await asyncio.wrap_future(
                    self._checkers.submit(exchange.start, models, path, body, delivery.wake)
                )
        finally:
            self._arriving -= 1

    def _headers(self, request: Request, exchange: Exchange) -> dict[str, str]:
        headers = {REQUEST_ID_HEADER: exchange.request_id, "x-content-type-options": "nosniff"}
        if exchange.attributes:
            headers[attributes.HEADER] = attributes.encode_attributes(exchange.attributes)
        if exchange.status == 405:
            headers["allow"] = _method_for(request, exchange)
        return headers


def _method_for(request: Request, exchange: Exchange) -> str:
    """SageMaker turns every call into a POST, whatever its route."""
    direct = request.scope["path"] != _INVOCATIONS
    return exchange.route.method if direct and exchange.route else "POST"


def _seconds_allowed(given: dict[str, str]) -> float:
    left = given.get(attributes.TIME_LEFT_MS)
    if left is None:
        return MAX_TIMEOUT
    if not re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", left):
        raise ApiError(400, f"The attribute {attributes.TIME_LEFT_MS} should be a number.")
    return float(left) / 1000


async def _read_body(request: Request, seconds: float) -> bytes:
    """Refuses an oversized body as soon as that is known, without keeping it."""
    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        # A body that is already here is read even where the deadline has passed.
        async with asyncio.timeout(max(seconds, 1)):
            async for part in request.stream():
                body += part
                check_size(len(body))
    except ClientDisconnect:
        raise hung_up() from None
    except TimeoutError:
        raise ApiError(408, "The body stopped arriving. Send the request again.") from None
    return bytes(body)
