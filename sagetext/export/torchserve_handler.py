"""TorchServe's entry point. An export holds this file as its handler.py."""

import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from sagetext.contract import attributes, sse
from sagetext.export.hosted import invocation, load_service


class TorchServeHandler:
    def initialize(self, context: Any) -> None:
        self._service = load_service(Path(context.system_properties["model_dir"]))

    def handle(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        """One reply for each item, with a status of its own."""
        replies = self._service.invoke_batch(
            [invocation(_attributes(context, at), _body(item)) for at, item in enumerate(batch)]
        )
        about = attributes.encode_attributes(self._service.attributes)
        for at, (status, body) in enumerate(replies):
            context.set_response_status(status, HTTPStatus(status).phrase, at)
            is_json = sse.is_json(body)
            context.set_response_content_type(
                at, "application/json" if is_json else sse.CONTENT_TYPE
            )
            context.set_response_header(at, attributes.HEADER, about)
        return [reply.body for reply in replies]


def _attributes(context: Any, at: int) -> dict[str, str]:
    headers = {name.lower(): value for name, value in context.get_all_request_header(at).items()}
    return attributes.decode_attributes(headers.get(attributes.HEADER.lower()))


def _body(item: dict[str, Any]) -> bytes:
    """Unless `decode_input_request` is off, TorchServe has parsed a body by its Content-Type."""
    value = item.get("body", item.get("data", b""))
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    return (value if isinstance(value, str) else json.dumps(value)).encode()
