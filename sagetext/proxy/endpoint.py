"""Calls to SageMaker: each made once, within the request's deadline, and failing as an ApiError."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

from botocore.config import Config
from botocore.eventstream import ParserError
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError, ReadTimeoutError

from sagetext.contract.allowance import Allowance
from sagetext.contract.attributes import (
    MAIN_MODEL,
    MODEL,
    REPLY_HEADERS,
    decode_attributes,
    encode_attributes,
)
from sagetext.contract.deadlines import PLAIN_INVOCATION_LIMIT
from sagetext.contract.errors import ApiError
from sagetext.proxy import failures
from sagetext.proxy.config import ProxyConfig
from sagetext.proxy.deadline import DeadlineError, until
from sagetext.proxy.messages import JSON

T = TypeVar("T")
# Called as boto3.client is: with a service's name and `config=`.
ClientFactory = Callable[..., Any]

# An endpoint goes on serving from its old instances while it changes.
_SERVING = ("InService", "Updating", "SystemUpdating", "RollingBack", "UpdateRollbackFailed")
_IDLE_CONNECTION_SECONDS = 50


class Clients:
    """The boto3 clients, which outlive a request."""

    def __init__(self, factory: ClientFactory, config: ProxyConfig) -> None:
        self._factory = factory
        self._config = Config(
            # A retry would generate the text again, and `max_attempts: 1` still allows one.
            retries={"total_max_attempts": 1},
            connect_timeout=min(5.0, config.deadlines.invocation),
            read_timeout=config.deadlines.invocation,
            tcp_keepalive=True,
            # Lambda needs one. `sagetext local` serves all its callers from one process.
            max_pool_connections=256,
        )
        self._lock = threading.Lock()
        self._control: Any = None
        self._last_used: dict[Any, float] = {}
        self._runtime = factory("sagemaker-runtime", config=self._config)

    @property
    def runtime(self) -> Any:
        return self._refreshed(self._runtime)

    @property
    def control(self) -> Any:
        """Made on first use: its API model is large, and only the health routes need it."""
        with self._lock:
            if self._control is None:
                self._control = self._factory("sagemaker", config=self._config)
        return self._refreshed(self._control)

    def _refreshed(self, client: Any) -> Any:
        """An idle connection can drop while Lambda is frozen, and we never retry a call."""
        # The wall clock, since the monotonic one may stand still in a frozen function.
        now = time.time()
        if now - self._last_used.get(client, now) > _IDLE_CONNECTION_SECONDS:
            client.close()
        self._last_used[client] = now
        return client


class Endpoint:
    """The endpoint, as one request sees it. `began` is its start on the monotonic clock."""

    def __init__(
        self, clients: Clients, config: ProxyConfig, began: float, *, streaming: bool
    ) -> None:
        self._clients = clients
        self._config = config
        self.guest = config.guest
        self._started = began
        # Whether `stream` gives parts as they come, and not all at the end.
        self.can_stream = streaming and config.endpoint_streams
        # Whether a reply may take longer than SageMaker allows to `invoke`.
        self.needs_stream = self.can_stream and config.deadlines.gateway > PLAIN_INVOCATION_LIMIT
        # What the container said about itself, as headers for the caller.
        self.reply_headers: dict[str, str] = {}
        # AWS's name for the last failure, for the log.
        self.error_code: str | None = None
        # `prompt_tokens` and `generated_tokens`, for the log and the key's budget.
        self.token_counts: dict[str, int] = {}
        # The tokens that the next call may use, where the caller's key has a budget.
        self.allowance: Allowance | None = None
        self._streams = contextlib.ExitStack()

    @property
    def time_left(self) -> float:
        """Seconds that the container may take, so that it gives up just before we do."""
        return max(0.0, self._started + self._config.deadlines.generation - time.monotonic())

    def invoke(self, body: bytes, *, attributes: Mapping[str, str] | None = None) -> bytes:
        return b"".join(self._guarded(self._invoke(self._arguments(body, attributes))))

    def stream(
        self, body: bytes, *, attributes: Mapping[str, str] | None = None
    ) -> Generator[bytes, None, None]:
        """The reply in parts, which may be cut anywhere."""
        call = self._invoke_streamed if self.can_stream else self._invoke
        parts = self._guarded(call(self._arguments(body, attributes)))
        return self._streams.enter_context(contextlib.closing(parts))

    def close(self) -> None:
        """Hang up on any stream that is still open, so that the container may stop its work."""
        self._streams.close()

    def require_ready(self) -> None:
        """Raise a 503 unless it is in service. Invokes nothing, so an idle endpoint stays idle."""
        (status,) = self._guarded(self._describe())
        if status == "Creating":
            raise ApiError(503, "The endpoint is starting. Try again shortly.", retry_after=30)
        if status == "Deleting":
            raise failures.endpoint_gone(self._config)
        if status not in _SERVING:
            raise ApiError(503, f"The endpoint is {status}. `sagetext status` shows the cause.")

    def note_attributes(self, attributes: Mapping[str, str]) -> None:
        """Keep what the container said about itself, where it is fit for a header."""
        for key, header in REPLY_HEADERS.items():
            value = attributes.get(key, "")
            if value and value.isascii() and value.isprintable():
                self.reply_headers[header] = value

    def _arguments(self, body: bytes, attributes: Mapping[str, str] | None) -> dict[str, Any]:
        arguments = {
            "EndpointName": self._config.endpoint_name,
            "Body": body,
            "ContentType": JSON,
            "Accept": JSON,
        }
        if attributes:
            arguments["CustomAttributes"] = encode_attributes(attributes)
        if self._config.component_name:
            arguments["InferenceComponentName"] = self._config.component_name
        return arguments

    def _invoke(self, arguments: Mapping[str, Any]) -> Generator[bytes, None, None]:
        response = self._clients.runtime.invoke_endpoint(**arguments)
        self._accept(response, arguments)
        yield response["Body"].read()

    def _invoke_streamed(self, arguments: Mapping[str, Any]) -> Generator[bytes, None, None]:
        response = self._clients.runtime.invoke_endpoint_with_response_stream(**arguments)
        with contextlib.closing(response["Body"]) as events:
            self._accept(response, arguments)
            for event in events:
                if part := event.get("PayloadPart", {}).get("Bytes"):
                    yield part

    def _accept(self, response: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        """A server from before there were guests would have its host answer for one."""
        given = decode_attributes(response.get("CustomAttributes"))
        asked = decode_attributes(arguments.get("CustomAttributes")).get(MODEL, MAIN_MODEL)
        if asked not in (MAIN_MODEL, given.get(MODEL)):
            raise failures.guest_missing(asked)
        self.note_attributes(given)

    def _describe(self) -> Generator[str, None, None]:
        described = self._clients.control.describe_endpoint(EndpointName=self._config.endpoint_name)
        yield described["EndpointStatus"]

    def _guarded(self, call: Generator[T, None, None]) -> Generator[T, None, None]:
        try:
            yield from until(self._started + self._config.deadlines.invocation, call)
        except (ClientError, BotoCoreError) as error:
            self.error_code = failures.error_code(error)
            raise failures.explain(error, self._config) from None
        except (DeadlineError, ReadTimeoutError):
            raise failures.timed_out(self._config) from None
        # botocore lets these through while it reads an event stream.
        except (HTTPError, ParserError, OSError) as error:
            self.error_code = type(error).__name__
            raise failures.broken_stream() from None
