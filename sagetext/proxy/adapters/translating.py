"""What the adapters of servers that do not run our engine have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from sagetext.proxy.adapters.base import Call
from sagetext.proxy.adapters.fields import Fields, invalid
from sagetext.proxy.adapters.generation import (
    ROUTE_NAMES,
    Generation,
    Piece,
    canned_pieces,
    read_generation,
    write_reply,
)
from sagetext.proxy.adapters.replies import model_list, unserved_route
from sagetext.proxy.config import ProxyConfig
from sagetext.proxy.endpoint import Endpoint


class TranslatingAdapter(ABC):
    backend: ClassVar[str]
    # The routes that it serves beside /gettext and /generate, for the message of a refusal.
    other_routes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: ProxyConfig) -> None:
        self._config = config

    @abstractmethod
    def generate(self, generation: Generation, endpoint: Endpoint) -> Iterable[Piece]:
        """The text of each of the generation's distinct sequences."""

    def answer(self, call: Call, endpoint: Endpoint) -> bytes | Iterator[bytes]:
        if call.route.name == "models":
            return model_list(self._config.deployment_name)
        if call.route.name not in ROUTE_NAMES:
            served = " or ".join((f"/{self._config.resource}", "/generate", *self.other_routes))
            raise unserved_route(call, f"The {self.backend} backend", served)
        generation = read_generation(call, self.backend)
        pieces = (
            canned_pieces(generation) if generation.test else self.generate(generation, endpoint)
        )
        return write_reply(call, generation, pieces)


def predict_input(call: Call) -> Any:
    fields = Fields(call.payload, ("input",))
    if "input" not in fields.given:
        raise invalid("input", "given")
    return fields.given["input"]
