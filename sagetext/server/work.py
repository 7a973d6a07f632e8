"""What a protocol makes of a request: something to run, and how to word its result."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sagetext.contract.allowance import Allowance
from sagetext.contract.request.output_format import OutputFormat
from sagetext.contract.sse import DONE
from sagetext.engine.job import Job
from sagetext.engine.requests import Delta, FinishReason, GenerationRequest, Token
from sagetext.server.generating.checking import CheckedEvents, Event, check_format, compile_format
from sagetext.server.generating.reply_size import TokenBytes, within_reply_limit

if TYPE_CHECKING:
    from sagetext.engine.grammar.matching import Grammar
    from sagetext.server.generating.text_model import TextModel

# Called from any thread. An exception or None is the last event.
OnEvent = Callable[[Event], None]
Cancel = Callable[[], object]


class Work(ABC):
    streams = False
    prompt_tokens = 0
    generated_tokens = 0
    cache_scope = ""
    # An estimate, made before the work starts.
    reply_bytes = 0

    @abstractmethod
    def start(self, on_event: OnEvent, deadline: float | None) -> Cancel | None:
        """Never blocks. `deadline` is on the clock of `time.monotonic`."""

    @abstractmethod
    def reply(self) -> Any:
        """The JSON value of an unstreamed reply, once the work has finished."""

    def keep_within(self, allowance: Allowance) -> None:
        """Called before `start`. Raises where the work could use more tokens than that."""
        allowance.require(self.prompt_tokens)

    def advance(self, delta: Delta) -> Iterable[Any]:
        """Take in a piece of text, and give the events that a stream sends for it."""
        return ()

    def closing(self) -> Iterable[Any]:
        """The events that end a stream."""
        return (DONE,)

    def endings_at_deadline(self) -> Sequence[Delta]:
        """The pieces that end it where it stands, unless only the whole of it is an answer."""
        return ()


class Answer(Work):
    """A reply that needs no model."""

    def __init__(self, value: Any, events: Sequence[Any] | None = None) -> None:
        self._value = value
        self._events = events or ()
        self.streams = events is not None

    def start(self, on_event: OnEvent, deadline: float | None) -> None:
        on_event(None)

    def reply(self) -> Any:
        return self._value

    def closing(self) -> Iterable[Any]:
        return (*self._events, DONE)


@dataclass
class Output:
    """One sequence, so far."""

    request: GenerationRequest
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt_tokens: tuple[Token, ...] = ()
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    pieces: int = 0
    held_space: str = ""
    cached_tokens: int = 0


class Generation(Work):
    """Work for the engine. A protocol words the reply and the pieces."""

    token_bytes = TokenBytes()

    def __init__(
        self,
        model: "TextModel",
        requests: Sequence[GenerationRequest],
        *,
        stream: bool = False,
        strip: bool = False,
        output_format: OutputFormat | None = None,
    ) -> None:
        requests, self.reply_bytes = within_reply_limit(requests, self.token_bytes)
        self.model = model
        self.streams = stream
        self.outputs = [Output(request) for request in requests for _ in range(request.sequences)]
        self.prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self._requests = requests
        self._strip = strip
        self._output_format = output_format
        self._cancelled = False
        self._job: Job | None = None

    def keep_within(self, allowance: Allowance) -> None:
        longest = allowance.longest_reply(
            self.prompt_tokens,
            len(self.outputs),
            max(one.max_new_tokens for one in self._requests),
            open_ended=all(one.open_ended for one in self._requests),
        )
        self._requests = [
            replace(
                one,
                max_new_tokens=min(one.max_new_tokens, longest),
                min_new_tokens=min(one.min_new_tokens, longest),
            )
            for one in self._requests
        ]

    def start(self, on_event: OnEvent, deadline: float | None) -> Cancel:
        if self._output_format is not None:
            on_event = CheckedEvents(self.check_reply, on_event)

        def submit(grammar: "Grammar | None") -> None:
            requests = [
                replace(
                    one,
                    deadline=deadline,
                    grammar=grammar,
                    smooth=self.streams,
                    cache_scope=self.cache_scope,
                )
                for one in self._requests
            ]
            self._job = self.model.engine.submit(requests, on_event)
            if self._cancelled:
                self._job.cancel()

        if self._output_format is None:
            submit(None)
        else:
            compile_format(
                self.model.engine, self._output_format, self.cache_scope, submit, on_event
            )
        return self._cancel

    def check_reply(self, text: str, finish_reason: FinishReason) -> None:
        """Raises `MisfitError` to keep a constrained sequence from being called finished.

        It runs on another thread, before `outputs` has the whole text. A protocol whose replies
        can hold reasoning or calls overrides it.
        """
        if self._output_format and finish_reason != "length":
            check_format(text, self._output_format)

    def _cancel(self) -> None:
        self._cancelled = True
        if self._job:
            self._job.cancel()

    def advance(self, delta: Delta) -> Iterable[Any]:
        output = self.outputs[delta.index]
        if self._strip:
            delta = _stripped(delta, output)
        output.text += delta.text
        output.tokens += delta.tokens
        output.prompt_tokens += delta.prompt_tokens
        output.finish_reason, output.stop_string = delta.finish_reason, delta.stop_string
        output.pieces += 1
        output.cached_tokens = max(output.cached_tokens, delta.cached_tokens)
        self.generated_tokens += len(delta.tokens)
        return self.events(delta) if self.streams else ()

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.generated_tokens}

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once. Its further sequences reuse the work of the first."""
        firsts = itertools.accumulate((one.sequences for one in self._requests[:-1]), initial=0)
        return sum(self.outputs[first].cached_tokens for first in firsts)

    def endings_at_deadline(self) -> Sequence[Delta]:
        if not self.generated_tokens or not all(one.open_ended for one in self._requests):
            return ()
        unfinished = (at for at, output in enumerate(self.outputs) if not output.finish_reason)
        return [Delta(at, "", (), "length") for at in unfinished]

    def events(self, delta: Delta) -> Iterable[Any]:
        """A stream's events for a piece, which `outputs` already includes."""
        return ()


def _stripped(delta: Delta, output: Output) -> Delta:
    """Hold white space back until more text follows, so the whole has none at either end."""
    text = output.held_space + delta.text if output.text else delta.text.lstrip()
    kept = text.rstrip()
    output.held_space = text[len(kept) :]
    return replace(delta, text=kept)
