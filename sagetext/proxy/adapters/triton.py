"""Triton, whose SageMaker port offers one thing: KServe's infer route, for one model."""

import json
from collections.abc import Iterator

from sagetext.contract import sse
from sagetext.contract.backends import CALL_TENSOR, REPLY_TENSOR
from sagetext.contract.errors import ApiError
from sagetext.proxy.adapters.base import Call, call_attributes
from sagetext.proxy.adapters.replies import encode, queue_full, reading_reply, unserved_route
from sagetext.proxy.endpoint import Endpoint
from sagetext.proxy.failures import ContainerError


class TritonExportAdapter:
    """A model from `sagetext export triton`, which takes a call to any route in one tensor."""

    def answer(self, call: Call, endpoint: Endpoint) -> bytes | Iterator[bytes]:
        sent = json.dumps(
            {"attributes": call_attributes(call, endpoint), "body": call.body.decode()}
        )
        request = {
            "inputs": [{"name": CALL_TENSOR, "shape": [1, 1], "datatype": "BYTES", "data": [sent]}],
            "outputs": [{"name": REPLY_TENSOR}],
        }
        try:
            result = _infer(endpoint, encode(request))
        except ContainerError as error:
            if CALL_TENSOR not in error.text and REPLY_TENSOR not in error.text:
                raise
            raise ApiError(
                502,
                "This Triton model was not made by `sagetext export triton`. Set `triton_model` to "
                "its name, and deploy again.",
            ) from None
        with reading_reply("triton"):
            reply = json.loads(json.loads(result)["outputs"][0]["data"][0])
            if reply["status"] >= 400:
                raise ContainerError(reply["status"], reply["body"])
            body: bytes = reply["body"].encode()
            endpoint.note_attributes(reply["attributes"])
        return body if sse.is_json(body) else sse.split_events([body])


class TritonRepositoryAdapter:
    """The user's own model. Only they know what its tensors mean, so only KServe is served."""

    def __init__(self, metadata: str) -> None:
        self._metadata = json.loads(metadata)
        self._name = self._metadata["name"]

    def answer(self, call: Call, endpoint: Endpoint) -> bytes:
        if call.route.name == "kserve_server":
            return encode({"name": "triton", "version": "", "extensions": ["binary_tensor_data"]})
        if "model" not in call.parameters:
            infer = f"/v2/models/{self._name}/infer"
            raise unserved_route(call, "A Triton repository of your own", infer)
        self._check_model(call)
        if call.route.name == "kserve_infer":
            return _infer(endpoint, call.body)
        if call.route.name == "kserve_model_ready":
            endpoint.require_ready()
            return encode({"name": call.parameters["model"], "ready": True})
        if "inputs" not in self._metadata:
            raise ApiError(
                400,
                "Triton gives no metadata through SageMaker, and sagetext could not take this "
                "model's inputs and outputs from a config.pbtxt. The infer route still works.",
            )
        return encode(self._metadata)

    def _check_model(self, call: Call) -> None:
        if call.parameters["model"] != self._name:
            raise ApiError(404, f"The only model that SageMaker serves here is {self._name!r}.")
        if "version" in call.parameters:
            raise ApiError(
                400,
                "SageMaker cannot choose a version of a Triton model: its version_policy does. "
                "Leave /versions out of the path.",
            )


def _infer(endpoint: Endpoint, body: bytes) -> bytes:
    try:
        return endpoint.invoke(body)
    except ContainerError as error:
        if "Exceeds maximum queue size" in error.text:
            raise queue_full() from None
        raise
