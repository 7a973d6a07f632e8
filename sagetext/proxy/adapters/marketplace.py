"""The Marketplace's GPT-2 package, whose format `/gettext` follows, and any other package."""

import json
from collections.abc import Iterator
from typing import Any

from sagetext.proxy.adapters.base import Call
from sagetext.proxy.adapters.generation import Generation, Piece
from sagetext.proxy.adapters.replies import encode, reading_reply
from sagetext.proxy.adapters.translating import TranslatingAdapter, predict_input
from sagetext.proxy.endpoint import Endpoint

_END_OF_TEXT = "<|endoftext|>"


class MarketplaceAdapter(TranslatingAdapter):
    backend = "marketplace"
    other_routes = ("/predict",)

    def answer(self, call: Call, endpoint: Endpoint) -> bytes | Iterator[bytes]:
        if call.route.name != "predict":
            return super().answer(call, endpoint)
        # Another package has a format of its own, which the caller writes.
        reply = endpoint.invoke(encode(predict_input(call)))
        try:
            return encode({"output": json.loads(reply)})
        except ValueError:
            return encode({"output": reply.decode(errors="replace")})

    def generate(self, generation: Generation, endpoint: Endpoint) -> list[Piece]:
        reply = endpoint.invoke(encode(_request(generation)))
        with reading_reply(self.backend):
            texts = json.loads(reply)["output"]
            if not isinstance(texts, list):
                raise TypeError
            return [_piece(generation, i, texts[i]) for i in range(generation.distinct_sequences)]


def _request(generation: Generation) -> dict[str, Any]:
    """Only values that the package documents. What it does with a stop token is not one."""
    greedy = generation.greedy
    request = {
        "input": generation.prompt or _END_OF_TEXT,
        "length": generation.new_tokens,
        "num_return_sequences": generation.distinct_sequences,
        "temperature": 1.0 if greedy else generation.sampling.temperature,
        # The whole vocabulary turns top-k off.
        "k": 1 if greedy else min(generation.sampling.top_k or 50_257, 50_257),
        "p": 1.0 if greedy else generation.sampling.top_p,
        "repetition_penalty": generation.sampling.repetition_penalty,
    }
    return request if generation.seed is None else request | {"seed": generation.seed}


def _piece(generation: Generation, index: int, text: str) -> Piece:
    """The package always runs on past end-of-text."""
    before, ended, _ = text.partition(_END_OF_TEXT)
    if ended and not generation.ignore_eos:
        return generation.stopped(index, before, "end_of_text")
    return generation.stopped(index, text, "length")
