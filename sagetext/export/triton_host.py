"""Turns Triton's requests into calls to our service, and its replies into tensors."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from sagetext.contract.backends import CALL_TENSOR, REPLY_TENSOR
from sagetext.export.hosted import invocation, load_service
from sagetext.server.exchange import Reply
from sagetext.server.protocols.kserve import INPUT
from sagetext.server.service import Invocation


class TritonHost:
    def __init__(self, export: Path) -> None:
        self._service = load_service(export)

    def execute(self, requests: list[Any]) -> list[Any]:
        """One response for each request. A bad one fails alone."""
        calls, responses = {}, {}
        for at, request in enumerate(requests):
            try:
                calls[at] = self._read(request)
            except (ValueError, RecursionError) as error:
                responses[at] = _failure(400, str(error))
        for at, reply in zip(calls, self._service.invoke_batch(list(calls.values())), strict=True):
            proxied = _texts(requests[at], CALL_TENSOR) is not None
            responses[at] = self._whole_reply(reply) if proxied else _tensors(reply)
        return [responses[at] for at in range(len(requests))]

    def close(self) -> None:
        self._service.close()

    def _read(self, request: Any) -> Invocation:
        calls, texts = _texts(request, CALL_TENSOR), _texts(request, INPUT)
        if texts is not None and calls is None:
            tensor = {"name": INPUT, "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}
            body = {"inputs": [tensor], "parameters": json.loads(request.parameters())}
            route = f"/v2/models/{self._service.state.name}/infer"
            return invocation({}, json.dumps(body).encode())._replace(path=route)
        if texts is None and calls and len(calls) == 1:
            match json.loads(calls[0]):
                case {"attributes": dict(given), "body": str(sent)}:
                    return invocation({key: str(given[key]) for key in given}, sent.encode())
        raise ValueError(f"Send the input `{INPUT}` alone, with the shape [number of texts, 1].")

    def _whole_reply(self, reply: Reply) -> Any:
        about = self._service.attributes
        whole = {"status": reply.status, "attributes": about, "body": reply.body.decode()}
        return triton.InferenceResponse(
            [_tensor(REPLY_TENSOR, "BYTES", [1, 1], [json.dumps(whole)])]
        )


def _texts(request: Any, name: str) -> list[str] | None:
    tensor = triton.get_input_tensor_by_name(request, name)
    try:
        return None if tensor is None else [text.decode() for text in tensor.as_numpy().flat]
    except UnicodeDecodeError:
        raise ValueError(f"`{name}` must hold UTF-8 text.") from None


def _tensors(reply: Reply) -> Any:
    body = json.loads(reply.body)
    if reply.status != 200:
        return _failure(reply.status, body["error"])
    return triton.InferenceResponse([_tensor(**output) for output in body["outputs"]])


def _tensor(name: str, datatype: str, shape: list[int], data: list[Any]) -> Any:
    if datatype == "BYTES":
        array = np.array([text.encode() for text in data], dtype=object)
    else:
        array = np.array(data, dtype=np.float32)
    return triton.Tensor(name, array.reshape(shape))


def _failure(status: int, message: str) -> Any:
    codes = {400: triton.TritonError.INVALID_ARG, 429: triton.TritonError.UNAVAILABLE}
    code = codes.get(status, triton.TritonError.INTERNAL)
    return triton.InferenceResponse(error=triton.TritonError(message, code))
