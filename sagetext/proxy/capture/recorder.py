"""Choosing the requests to capture, and writing them without ever failing one."""

import contextlib
import copy
import json
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from botocore.config import Config
from botocore.exceptions import ClientError

from sagetext.contract.attributes import PURPOSE_HEADER, REPLY_HEADERS, WEIGHTS
from sagetext.contract.bodies import encode_body
from sagetext.contract.logs import CAPTURE_FAILED_EVENT, log
from sagetext.contract.protocols import OPENAI
from sagetext.contract.request.values import BadValueError, Flag
from sagetext.contract.variables import ProxyVariable
from sagetext.proxy.adapters.base import Call
from sagetext.proxy.capture.bucket import BucketStore
from sagetext.proxy.capture.records import (
    FEEDBACK,
    VERSION,
    RecordName,
    Store,
    digest,
    request_prefix,
)
from sagetext.proxy.capture.streams import StreamFailedError, completes, joined_reply
from sagetext.proxy.deadline import by
from sagetext.proxy.endpoint import ClientFactory
from sagetext.proxy.keys import Keys
from sagetext.proxy.messages import Request
from sagetext.proxy.request_ids import issued_at

T = TypeVar("T")

# The longest that a reply waits for a write.
WRITE_SECONDS = 2.0
# A write can be repeated safely, and a connection may have dropped while Lambda was frozen.
_S3_CONFIG = Config(
    connect_timeout=1, read_timeout=1, retries={"mode": "legacy", "total_max_attempts": 3}
)


class Recorder:
    """`store` takes the place of the bucket that the variables name."""

    def __init__(
        self, environ: Mapping[str, str], make_client: ClientFactory, store: Store | None = None
    ) -> None:
        self._share = float(environ.get(ProxyVariable.CAPTURE, 0)) / 100
        self._key_names = Keys(environ).names
        if store is None and (bucket := environ.get(ProxyVariable.CAPTURE_BUCKET)):
            store = BucketStore(make_client("s3", config=_S3_CONFIG), bucket)
        self._store = store

    def sample(self, request: Request, call: Call, deadline: float) -> "Capture | None":
        """`deadline` is when the reply must leave, on the monotonic clock."""
        if self._store is None or random.random() >= self._share:
            return None
        canned = _is_true(call.payload.get("test"))
        if canned or not _may_store(call.payload) or PURPOSE_HEADER in request.headers:
            return None
        # A revoked key works until the deploy ends. Under no name, nobody could delete its text.
        if self._key_names and request.caller not in self._key_names:
            return None
        key = self._key_names.get(request.caller, request.caller) or None
        return Capture(self._store, call, key, deadline)

    def keep_feedback(self, request_id: str, feedback: Mapping[str, Any], deadline: float) -> bool:
        """False where the request was not captured, or has been deleted. Raises CaptureError."""
        if (store := self._store) is None:
            return False

        def write() -> bool:
            found = map(RecordName.parse, store.names(prefix=f"{request_prefix(request_id)}."))
            if (name := next(filter(None, found), None)) is None:
                return False
            record = _record(request_id, datetime.now(UTC), feedback)
            store.put(str(name._replace(kind=FEEDBACK)), record)
            return True

        return _in_time(write, request_id, deadline)


class CaptureError(Exception):
    """A write that failed, and has been logged."""


@dataclass(frozen=True)
class Capture:
    """A request that was sampled. It is written once its whole reply is known."""

    store: Store
    call: Call
    key: str | None
    deadline: float

    def watch(
        self, answer: bytes | Iterator[bytes], model: str, headers: Mapping[str, str]
    ) -> bytes | Iterator[bytes]:
        """Gives the same answer. `headers` are those of the model's server."""
        source = {"model": model, "weights": headers.get(REPLY_HEADERS[WEIGHTS])}
        if not isinstance(answer, bytes):
            return self._watch_stream(answer, source)
        self._write(source, lambda: json.loads(answer))
        return answer

    def _watch_stream(self, parts: Iterator[bytes], source: dict[str, Any]) -> Iterator[bytes]:
        """The write comes before the last event, on which a caller may at once give feedback."""
        seen = []
        for part in parts:
            seen.append(part)
            if completes(self.call.route, part):
                self._write(source, partial(joined_reply, self.call.route, b"".join(seen)))
                yield part
                break
            yield part
        yield from parts

    def _write(self, source: dict[str, Any], reply: Callable[[], Any]) -> None:
        call = self.call

        def write() -> None:
            user = call.route.protocol.user_in(call.payload)
            user = None if user is None else str(user)
            facts = {"route": call.route.name, **source, "key": self.key, "user": user}
            try:
                texts = {"request": call.payload, "reply": reply()}
            except StreamFailedError:
                return
            name = RecordName(
                request_prefix(call.request_id), source["model"], digest(self.key), digest(user)
            )
            record = _record(call.request_id, issued_at(call.request_id), facts | texts)
            self.store.put(str(name), record)

        with contextlib.suppress(CaptureError):
            _in_time(write, call.request_id, self.deadline)


def _may_store(payload: dict[str, Any]) -> bool:
    return all(one["store"] is None or _is_true(one["store"]) for one in _with_store(payload))


def without_store(call: Call) -> Call:
    """Only OpenAI's protocol has the field, so the server would refuse it on another route."""
    if call.route.protocol is OPENAI or not _with_store(call.payload):
        return call
    payload = copy.deepcopy(call.payload)
    for holder in _with_store(payload):
        del holder["store"]
    return replace(call, payload=payload, body=encode_body(payload))


def _with_store(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """KServe's and Hugging Face's clients can add a field only to `parameters`."""
    holders = (payload, payload.get("parameters"))
    return [one for one in holders if isinstance(one, dict) and "store" in one]


def _is_true(value: Any) -> bool:
    try:
        return Flag().read(value)
    except BadValueError:
        return False


def _record(request_id: str, at: datetime, content: Mapping[str, Any]) -> bytes:
    head = {"version": VERSION, "request_id": request_id, "time": at.isoformat("T", "milliseconds")}
    return json.dumps({**head, **content}, ensure_ascii=False).encode(errors="backslashreplace")


def _in_time(write: Callable[[], T], request_id: str, deadline: float) -> T:
    """Lambda freezes once it has replied, so a write cannot be left to finish afterwards."""
    try:
        return by(min(deadline, time.monotonic() + WRITE_SECONDS), write)
    except Exception as error:
        _log_failure(request_id, error)
        raise CaptureError from None


def _log_failure(request_id: str, error: Exception) -> None:
    # The exception's own text is left out, since it may quote a prompt.
    cause: object = type(error).__name__
    if isinstance(error, ClientError):
        cause = error.response.get("Error", {}).get("Code")
    elif isinstance(error, OSError):
        cause = error.strerror or cause
    log(CAPTURE_FAILED_EVENT, level="WARNING", request_id=request_id, cause=cause)
