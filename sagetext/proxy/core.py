"""One request, from its route to its reply. Both functions and `sagetext local` run this."""

import itertools
import json
import time
import traceback
from collections.abc import Generator, Iterator, Mapping

from sagetext.contract import sse
from sagetext.contract.bodies import check_size, parse_body
from sagetext.contract.errors import ApiError, Protocol
from sagetext.contract.logs import log
from sagetext.contract.routes import GETTEXT, Route, find_route, route_table
from sagetext.contract.text import decode_text
from sagetext.proxy import pages, tensors
from sagetext.proxy.adapters.base import Adapter, Call, SagetextAdapter
from sagetext.proxy.config import ProxyConfig
from sagetext.proxy.cors import cors_headers, preflight
from sagetext.proxy.endpoint import ClientFactory, Clients, Endpoint
from sagetext.proxy.failures import broken_stream
from sagetext.proxy.gateway_rules import ANY_PATH
from sagetext.proxy.messages import REQUEST_ID_HEADER, Reply, Request

_HEALTH_REPLIES = {
    "health": {"status": "ok"},
    "kserve_live": {"live": True},
    "kserve_ready": {"ready": True},
}
# What nginx logs for a caller who hung up.
_HUNG_UP = 499


class Proxy:
    """`streaming` says whether this function can send a reply in parts."""

    def __init__(
        self, environ: Mapping[str, str], make_client: ClientFactory, *, streaming: bool
    ) -> None:
        self.config = ProxyConfig.read(environ)
        self.routes = route_table(self.config.resource)
        self.adapter = _adapter(self.config.backend, environ)
        self.clients = Clients(make_client, self.config)
        self.streaming = streaming

    def handle(self, request: Request) -> Reply:
        """Never raises: every failure becomes a reply, or an event at the end of a stream."""
        return _Exchange(self, request).reply()


def _adapter(backend: str, environ: Mapping[str, str]) -> Adapter:
    if backend == "sagetext":
        return SagetextAdapter()
    # Left until here, so that our own backend's cold start does not load the others.
    from sagetext.proxy.adapters.registry import adapter_for

    return adapter_for(backend, environ)


class _Exchange:
    def __init__(self, proxy: Proxy, request: Request) -> None:
        self._proxy = proxy
        self._request = request
        self._started = time.monotonic()
        self._endpoint = Endpoint(proxy.clients, proxy.config, request, streaming=proxy.streaming)
        # Known even where the method is wrong, so that the 405 has the route's own shape.
        matches = (route for route in proxy.routes if route.parameters(request.path) is not None)
        self._route = next(matches, None)
        self._protocol = self._route.protocol if self._route else _protocol_near(request.path)

    def reply(self) -> Reply:
        try:
            reply = self._answer()
        except Exception as error:
            reply = Reply.of_error(self._explain(error), self._request.request_id, self._protocol)
            if reply.status == 405 and self._route:
                reply.headers["allow"] = self._route.method
            if reply.status == 504:
                # OpenAI's clients would otherwise run the same generation twice more.
                reply.headers["x-should-retry"] = "false"
        reply.headers |= {
            REQUEST_ID_HEADER: self._request.request_id,
            "x-content-type-options": "nosniff",
            **self._endpoint.reply_headers,
            **cors_headers(self._proxy.config.cors_origins, self._request.headers),
        }
        if isinstance(reply.body, bytes):
            self._log(reply.status)
        return reply

    def _answer(self) -> Reply:
        request, config = self._request, self._proxy.config
        if request.method == "OPTIONS" and config.cors_origins:
            return preflight(request.headers)
        route = find_route(request.method, request.path, self._proxy.routes)
        outdated = request.resource not in (None, ANY_PATH) and not route.keyless
        if outdated and request.anonymous and config.auth != "none":
            raise _outdated_stage()
        if route.name == "playground":
            return pages.playground(config)
        if route.name == "openapi":
            return pages.openapi(config, request.base_path)
        if route.name in _HEALTH_REPLIES:
            self._endpoint.require_ready()
            return Reply.of_json(_HEALTH_REPLIES[route.name])
        check_size(len(request.body))
        if route.name == "kserve_infer":
            return self._infer(route)

        body = request.body if route.method == "POST" else b"{}"
        answer = self._proxy.adapter.answer(self._call(route, body), self._endpoint)
        return Reply(200, _not_empty(answer)) if isinstance(answer, bytes) else self._stream(answer)

    def _infer(self, route: Route) -> Reply:
        json_length = self._request.headers.get(tensors.HEADER)
        head, binary = tensors.split_body(self._request.body, json_length)
        payload = parse_body(head)
        outputs = tensors.inline_tensors(payload, binary)
        call = self._call(
            route, json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode()
        )
        answer = self._proxy.adapter.answer(call, self._endpoint)
        whole = answer if isinstance(answer, bytes) else b"".join(answer)
        return tensors.tensor_reply(_not_empty(whole), outputs)

    def _call(self, route: Route, body: bytes) -> Call:
        payload = parse_body(body)
        parameters = route.parameters(self._request.path) or {}
        # The path travels in an attribute of 1,024 characters, and each may take 12 once escaped.
        if len("".join(parameters.values())) > 64:
            raise ApiError(404, "No model has a name and a version of that length.")
        route = GETTEXT if route.name == GETTEXT.name else route
        path = route.path.format(**parameters)
        plain = decode_text(body).encode()
        return Call(route, path, plain, payload, self._request.request_id, parameters)

    def _stream(self, events: Iterator[bytes]) -> Reply:
        # The status waits for the first event, so that an early failure keeps its own.
        first = _not_empty(next(events, b""))
        body = self._relay(itertools.chain([first], events))
        return Reply(200, body, sse.CONTENT_TYPE, {"cache-control": "no-cache"})

    def _relay(self, events: Iterator[bytes]) -> Generator[bytes, None, None]:
        status = _HUNG_UP
        try:
            yield from events
            status = 200
        except Exception as error:
            failure = self._explain(error)
            status = failure.status
            yield sse.encode_event(failure.body(self._request.request_id, self._protocol))
        finally:
            self._endpoint.close()
            self._log(status)

    def _explain(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        # The exception's own text is left out, since it may quote a prompt.
        log(
            "proxy_failed",
            level="ERROR",
            request_id=self._request.request_id,
            exception=type(error).__name__,
            traceback=traceback.format_tb(error.__traceback__),
        )
        return ApiError(500, "The API failed. Its log has the cause, under this request id.")

    def _log(self, status: int) -> None:
        log(
            "request",
            level="ERROR" if status >= 500 else "INFO",
            request_id=self._request.request_id,
            route=self._route.name if self._route else None,
            status=status,
            ms=round((time.monotonic() - self._started) * 1000, 1),
            **({"aws_error": self._endpoint.error_code} if self._endpoint.error_code else {}),
        )


def _outdated_stage() -> ApiError:
    """A stage serves the methods that an update deleted, with their old auth, until the next."""
    return ApiError(
        403,
        "The stage still has a route from before `auth` was changed. Its owner can replace it "
        "with `aws apigateway create-deployment --rest-api-id ID --stage-name STAGE`.",
    )


def _protocol_near(path: str) -> Protocol:
    """So that a client which asks for a route that we lack can still read the 404."""
    versions = {"v1": Protocol.OPENAI, "v2": Protocol.KSERVE}
    return versions.get(path.strip("/").partition("/")[0], Protocol.SAGETEXT)


def _not_empty(body: bytes) -> bytes:
    """Lambda Web Adapter never ends a streamed reply that has no body."""
    if not body:
        raise broken_stream()
    return body
