"""`/gettext` and `/generate` on servers that know neither: the request read, the reply written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sagetext.contract import sse
from sagetext.contract.backends import COLDEST, TEST_OUTPUT
from sagetext.contract.limits import MAX_SEQUENCES, MAX_STOP_STRING_LENGTH, MAX_STOP_STRINGS
from sagetext.contract.routes import GETTEXT
from sagetext.proxy.adapters.base import Call
from sagetext.proxy.adapters.fields import Fields, checked_text, invalid
from sagetext.proxy.adapters.replies import encode, unserved_field

ROUTE_NAMES = ("gettext", "generate")

_GETTEXT_FIELDS = (
    *("input", "length", "num_return_sequences", "temperature", "k", "p", "repetition_penalty"),
    *("stop_token", "seed", "test", "ignore_eos", "stream", "truncate"),
)
_GENERATE_PARAMETERS = (
    *("max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("stop", "seed", "return_full_text", "details", "decoder_input_details", "watermark"),
)
_MAX_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Piece:
    """Text of one sequence. Its last piece has the reason."""

    index: int
    text: str
    finish_reason: str | None


@dataclass(frozen=True)
class Generation:
    prompt: str
    new_tokens: int
    sequences: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    stops: tuple[str, ...]
    seed: int | None
    ignore_eos: bool = False
    stream: bool = False
    test: bool = False
    echo: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_k == 1 or self.top_p == 0

    @property
    def distinct_sequences(self) -> int:
        """Greedy sequences are all alike, and transformers and vLLM refuse to make several."""
        return 1 if self.greedy else self.sequences

    def stopped(self, index: int, text: str, finish_reason: str = "unknown") -> Piece:
        """A whole sequence, from a server that was not told of the stop strings."""
        found = [(text.index(stop), stop) for stop in self.stops if stop in text]
        if not found:
            return Piece(index, text, finish_reason)
        # The first to be complete is the one that would have ended the generation.
        start, _ = min(found, key=lambda match: (match[0] + len(match[1]), match[0]))
        return Piece(index, text[:start], "stop")


def read_generation(call: Call, backend: str) -> Generation:
    if call.route.name == GETTEXT.name:
        return _read_gettext(call.payload, backend)
    return _read_generate(call.payload, backend)


def _read_gettext(payload: Mapping[str, Any], backend: str) -> Generation:
    fields = Fields(payload, _GETTEXT_FIELDS)
    if fields.flag("truncate"):
        raise unserved_field("truncate", backend, "the proxy cannot count a prompt's tokens")
    return Generation(
        prompt=fields.text("input"),
        new_tokens=fields.count("length", 50, low=1, high=_MAX_COUNT),
        sequences=fields.count("num_return_sequences", 1, low=1, high=MAX_SEQUENCES),
        temperature=fields.number("temperature", 1.0, low=0),
        top_k=fields.count("k", 50, low=0, high=_MAX_COUNT),
        top_p=fields.number("p", 1.0, low=0, high=1),
        repetition_penalty=fields.positive("repetition_penalty", 1.0),
        stops=_stops(fields, "stop_token"),
        seed=_seed(fields),
        ignore_eos=fields.flag("ignore_eos"),
        stream=fields.flag("stream"),
        test=fields.flag("test"),
    )


def _read_generate(payload: Mapping[str, Any], backend: str) -> Generation:
    body = Fields(payload, ("inputs", "parameters", "stream"))
    parameters = body.given.get("parameters", {})
    if not isinstance(parameters, dict):
        raise invalid("parameters", "an object")
    fields = Fields(parameters, _GENERATE_PARAMETERS)
    for holder, name in ((body, "stream"), (fields, "details"), (fields, "decoder_input_details")):
        if holder.flag(name):
            raise unserved_field(name, backend, "on /generate, it gives only the whole text")
    if fields.flag("watermark"):
        raise unserved_field("watermark", backend, "it marks no text")
    temperature = fields.number("temperature", 1.0, low=0)
    top_k = fields.count("top_k", 0, low=0, high=_MAX_COUNT)
    top_p = fields.number("top_p", 1.0, low=0, high=1)
    shaped = bool(fields.given.keys() & {"temperature", "top_k", "top_p"})
    samples = fields.flag("do_sample") if "do_sample" in fields.given else shaped
    return Generation(
        prompt=body.text("inputs"),
        new_tokens=fields.count("max_new_tokens", 100, low=1, high=_MAX_COUNT),
        sequences=1,
        temperature=temperature if samples else 0,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=fields.positive("repetition_penalty", 1.0),
        stops=_stops(fields, "stop"),
        seed=_seed(fields),
        echo=fields.flag("return_full_text"),
    )


def _seed(fields: Fields) -> int | None:
    if "seed" not in fields.given:
        return None
    # vLLM takes -1 for no seed at all, and numpy takes only 32 bits.
    return fields.count("seed", 0, low=-(2**63), high=2**64 - 1) % 2**32


def _stops(fields: Fields, name: str) -> tuple[str, ...]:
    values = fields.given.get(name, [])
    if isinstance(values, str):
        values = [values] if values else []
    if not isinstance(values, list) or len(values) > MAX_STOP_STRINGS:
        raise invalid(name, f"a string, or a list of up to {MAX_STOP_STRINGS} strings")
    if not all(0 < len(checked_text(name, stop)) <= MAX_STOP_STRING_LENGTH for stop in values):
        raise invalid(name, f"1 to {MAX_STOP_STRING_LENGTH} characters long")
    return tuple(values)


def canned_pieces(generation: Generation) -> Sequence[Piece]:
    return [Piece(index, TEST_OUTPUT, "length") for index in range(generation.distinct_sequences)]


def write_reply(
    call: Call, generation: Generation, pieces: Iterable[Piece]
) -> bytes | Iterator[bytes]:
    """`pieces` holds the distinct sequences only."""
    if generation.greedy:
        pieces = (replace(p, index=index) for p in pieces for index in range(generation.sequences))
    if generation.stream:
        return _events(pieces)
    texts = [""] * generation.sequences
    for piece in pieces:
        texts[piece.index] += piece.text
    if call.route.name == GETTEXT.name:
        return encode({"input": generation.prompt, "output": texts, "test": generation.test})
    return encode({"generated_text": (generation.prompt if generation.echo else "") + texts[0]})


def _events(pieces: Iterable[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        ending = {"finish_reason": piece.finish_reason} if piece.finish_reason else {}
        yield sse.encode_event({"index": piece.index, "text": piece.text, **ending})
    yield sse.encode_event(sse.DONE)
