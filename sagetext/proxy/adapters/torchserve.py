"""TorchServe hands our handler each request's body and headers, so bodies pass through."""

from collections.abc import Iterator

from sagetext.proxy.adapters.base import Call, SagetextAdapter
from sagetext.proxy.adapters.replies import queue_full
from sagetext.proxy.endpoint import Endpoint
from sagetext.proxy.failures import ContainerError


class TorchServeAdapter(SagetextAdapter):
    def answer(self, call: Call, endpoint: Endpoint) -> bytes | Iterator[bytes]:
        try:
            return super().answer(call, endpoint)
        except ContainerError as error:
            # This is how TorchServe says that its queue is full.
            if error.status == 503 and "no worker to serve" in error.text:
                raise queue_full() from None
            raise
