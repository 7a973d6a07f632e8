"""SageMaker's runtime API in front of a model server, with its limits and its errors."""

import contextlib
import json
import re
from collections.abc import Callable, Generator
from typing import Any

from sagetext.contract import attributes
from sagetext.contract.deadlines import PLAIN_INVOCATION_LIMIT
from sagetext.local import eventstream
from sagetext.local.container import FAILURES, ContainerCall, answers_ping
from sagetext.proxy.messages import Reply
from sagetext.proxy.web import HttpRequest, WebServer

# AWS's errors name the account, so ours do, and tests can check that it goes no further.
ACCOUNT = "123456789012"
REGION = "us-east-1"

_INVOCATION = re.compile(r"/endpoints/(?P<name>[^/]+)/invocations(?P<stream>-response-stream)?")
_MAX_PAYLOAD_BYTES = 6_291_456
_MAX_ATTRIBUTES = 1024
_MAX_ERROR_TEXT = 2048
_STREAM_LIMIT = 8 * 60
_TIMED_OUT = "Your invocation timed out while waiting for a response from container primary."
_NO_RESPONSE = "Amazon SageMaker could not get a response from the endpoint."


class LocalRuntime(WebServer):
    """Point boto3's `sagemaker-runtime` client at `url`. It also answers DescribeEndpoint.

    `container_url` may be a function, which gives None while there is no endpoint.
    """

    def __init__(self, container_url: str | Callable[[], str | None], endpoint_name: str) -> None:
        super().__init__(self._answer, drain_seconds=2)
        self._container_url = container_url
        self.endpoint_name = endpoint_name
        # Seconds for a plain invocation, and for the first byte of a stream.
        self.plain_limit: float = PLAIN_INVOCATION_LIMIT
        # Further endpoints, by name.
        self.others: dict[str, Callable[[], str | None]] = {}
        # True where the main endpoint is a plain vLLM, which lacks the routing of AWS's image.
        self.routes_for_vllm = False

    def _container(self, name: str) -> str | None:
        if name != self.endpoint_name:
            return self.others[name]() if name in self.others else None
        return self._container_url() if callable(self._container_url) else self._container_url

    def _answer(self, request: HttpRequest) -> Reply:
        if request.headers.get("x-amz-target") == "SageMaker.DescribeEndpoint":
            return self._describe(json.loads(request.body)["EndpointName"])
        match = _INVOCATION.fullmatch(request.path)
        if request.method != "POST" or not match:
            return _error(404, "UnknownOperationException", "Only invocations are served here.")
        if not (container := self._container(match["name"])):
            message = f"Endpoint {match['name']} of account {ACCOUNT} not found."
            return _error(400, "ValidationError", message)
        if len(request.body) > _MAX_PAYLOAD_BYTES:
            return _error(413, "ValidationError", "The request's body is too long.")
        custom = request.headers.get(attributes.HEADER.lower(), "")
        if len(custom) > _MAX_ATTRIBUTES or not custom.isascii():
            return _error(400, "ValidationError", "The custom attributes break a constraint.")
        path = "/invocations"
        if self.routes_for_vllm and match["name"] == self.endpoint_name:
            path = attributes.decode_attributes(custom).get(attributes.ROUTE, "")
            path = path if re.fullmatch(r"(/\w+)+", path, re.ASCII) else "/invocations"
        try:
            return self._invoke(container, path, request, streamed=bool(match["stream"]))
        except FAILURES as error:
            text = _TIMED_OUT if isinstance(error, TimeoutError) else _NO_RESPONSE
            return self._model_error(0, text)

    def _describe(self, name: str) -> Reply:
        if not (container := self._container(name)):
            return _error(400, "ValidationException", f'Could not find endpoint "{name}".')
        status = "InService" if answers_ping(container) else "Creating"
        arn = f"arn:aws:sagemaker:{REGION}:{ACCOUNT}:endpoint/{name}"
        return Reply.of_json({"EndpointName": name, "EndpointArn": arn, "EndpointStatus": status})

    def _invoke(self, container: str, path: str, request: HttpRequest, *, streamed: bool) -> Reply:
        headers = _container_headers(request, streamed=streamed)
        call = ContainerCall(container, path, request.body, headers, self.plain_limit)
        status, header = call.response.status, call.response.getheader
        content_type = header("content-type", "application/octet-stream")
        passed = {"x-amzn-invoked-production-variant": "primary"}
        if custom := header(attributes.HEADER):
            passed[attributes.HEADER] = custom[:_MAX_ATTRIBUTES]
        if streamed and status < 300:
            passed["x-amzn-sagemaker-content-type"] = content_type
            return Reply(200, _frames(call), eventstream.CONTENT_TYPE, passed)

        with contextlib.closing(call):
            body = b"".join(call.parts(self.plain_limit))
        if status >= 300:
            return self._model_error(status, body.decode(errors="replace")[:_MAX_ERROR_TEXT])
        if len(body) > _MAX_PAYLOAD_BYTES:
            return self._model_error(413, "The container's response is too long.")
        return Reply(200, body, content_type, passed)

    def _model_error(self, status: int, text: str) -> Reply:
        group = f"/aws/sagemaker/Endpoints/{self.endpoint_name}"
        kind = "client" if 400 <= status < 500 else "server"
        return _error(
            424,
            "ModelError",
            f'Received {kind} error ({status}) from primary with message "{text}". See '
            f"https://{REGION}.console.aws.amazon.com/cloudwatch/home#logEventViewer:group={group} "
            f"in account {ACCOUNT} for more information.",
            OriginalStatusCode=status,
            OriginalMessage=text,
            LogStreamArn=f"arn:aws:logs:{REGION}:{ACCOUNT}:log-group:{group}",
        )


def _container_headers(request: HttpRequest, *, streamed: bool) -> dict[str, str]:
    """SageMaker strips every header but these."""
    sources = {
        "Content-Type": "content-type",
        "Accept": "x-amzn-sagemaker-accept" if streamed else "accept",
        attributes.HEADER: attributes.HEADER.lower(),
    }
    return {name: request.headers[key] for name, key in sources.items() if key in request.headers}


def _frames(call: ContainerCall) -> Generator[bytes, None, None]:
    try:
        yield from map(eventstream.payload_frame, call.parts(_STREAM_LIMIT))
    except TimeoutError:
        yield eventstream.stream_error_frame("ModelInvocationTimeExceeded", _TIMED_OUT)
    except FAILURES:
        yield eventstream.stream_error_frame("StreamBroken", "The model's connection was closed.")
    finally:
        call.close()


def _error(status: int, code: str, message: str, **details: Any) -> Reply:
    reply = Reply.of_json({"__type": code, "Message": message, **details}, status)
    reply.headers["x-amzn-errortype"] = code
    return reply
