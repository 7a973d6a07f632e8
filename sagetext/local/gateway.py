"""API Gateway, as the API construct sets it up: the stage, the key and the time limits."""

import base64
import contextlib
import hmac
import json
import time
import uuid
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from sagetext.contract.errors import ApiError
from sagetext.contract.routes import Route, find_route
from sagetext.proxy.bearer import UnauthorizedError, authorize
from sagetext.proxy.buffered import handle_event
from sagetext.proxy.core import Proxy
from sagetext.proxy.cors import cors_headers
from sagetext.proxy.gateway_rules import MAX_EVENT_BYTES, gateway_errors
from sagetext.proxy.messages import Reply
from sagetext.proxy.streamed import CONTEXT_HEADER, handle_http
from sagetext.proxy.web import AbortReplyError, HttpRequest, WebServer


class LocalGateway(WebServer):
    """Generation goes to `streamed` where there is one, and everything else to `buffered`."""

    def __init__(
        self, buffered: Proxy, streamed: Proxy | None, *, stage: str, api_key: str | None, port: int
    ) -> None:
        longest = (streamed or buffered).config.deadlines.gateway
        super().__init__(self._answer, port, refuse=self._unreadable, drain_seconds=longest)
        self._buffered = buffered
        self._streamed = streamed
        self._stage = stage
        self._api_key = api_key
        self._config = buffered.config
        self._errors = gateway_errors(self._config.auth)

    def _answer(self, request: HttpRequest) -> Reply:
        stage, _, rest = request.path.removeprefix("/").partition("/")
        if stage != self._stage:
            return self._refusal("MISSING_AUTHENTICATION_TOKEN", request)
        context = {
            "requestId": str(uuid.uuid4()),
            "requestTimeEpoch": round(time.time() * 1000),
            "stage": stage,
            "path": request.path,
        }
        request = replace(request, path=f"/{rest}")
        route = self._route(request)
        preflight = request.method == "OPTIONS" and self._config.cors_origins
        keyless = preflight or (route and route.keyless)
        if not keyless and (response_type := self._check_key(request)):
            return self._refusal(response_type, request)
        # Every body is binary to the gateway, so it travels as base64.
        if len(request.body) * 4 / 3 > MAX_EVENT_BYTES:
            return self._refusal("REQUEST_TOO_LARGE", request)
        if self._streamed and route and route.generates:
            return self._call_streamed(self._streamed, request, context)
        return self._call_buffered(request, context)

    def _route(self, request: HttpRequest) -> Route | None:
        try:
            return find_route(request.method, request.path, self._buffered.routes)
        except ApiError:
            return None

    def _check_key(self, request: HttpRequest) -> str | None:
        """The type of the gateway's refusal, if it refuses."""
        if self._api_key is None:
            return None
        key = request.headers.get("x-api-key", "")
        if self._config.auth == "bearer":
            try:
                event = {"headers": request.headers, "methodArn": request.path}
                key = authorize(event)["usageIdentifierKey"]
            except UnauthorizedError:
                return "UNAUTHORIZED"
        matches = hmac.compare_digest(key.encode(), self._api_key.encode())
        return None if matches else "INVALID_API_KEY"

    def _call_buffered(self, request: HttpRequest, context: dict[str, Any]) -> Reply:
        event = {
            "httpMethod": request.method,
            "path": request.path,
            "headers": request.headers or None,
            "requestContext": context,
            "body": base64.b64encode(request.body).decode() or None,
            "isBase64Encoded": bool(request.body),
        }
        deadline = time.monotonic() + self._config.deadlines.function
        result = handle_event(self._buffered, event)
        if time.monotonic() > deadline:
            return self._refusal("INTEGRATION_TIMEOUT", request)
        text, headers = result["body"], result["headers"]
        body = base64.b64decode(text) if result["isBase64Encoded"] else text.encode()
        return Reply(result["statusCode"], body, headers.pop("content-type"), headers)

    def _call_streamed(self, proxy: Proxy, request: HttpRequest, context: dict[str, Any]) -> Reply:
        headers = request.headers | {CONTEXT_HEADER: json.dumps(context)}
        deadline = time.monotonic() + proxy.config.deadlines.function
        reply = handle_http(proxy, replace(request, headers=headers))
        if time.monotonic() > deadline:
            return self._refusal("INTEGRATION_TIMEOUT", request)
        if not isinstance(reply.body, bytes):
            reply.body = _cut_at(deadline, reply.body)
        return reply

    def _refusal(self, response_type: str, request: HttpRequest) -> Reply:
        reply = Reply.of_error(self._errors[response_type], str(uuid.uuid4()))
        reply.headers |= cors_headers(self._config.cors_origins, request.headers)
        return reply

    def _unreadable(self, error: ApiError) -> Reply:
        response_type = "REQUEST_TOO_LARGE" if error.status == 413 else "DEFAULT_4XX"
        return Reply.of_error(self._errors[response_type], str(uuid.uuid4()))


def _cut_at(deadline: float, parts: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
    """Lambda stops a function at its timeout, in the middle of a reply if need be."""
    with contextlib.closing(parts):
        for part in parts:
            if time.monotonic() > deadline:
                raise AbortReplyError
            yield part
