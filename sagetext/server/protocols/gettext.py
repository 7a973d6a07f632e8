"""`/gettext`: the contract of the AWS Marketplace GPT-2 package."""

from collections.abc import Iterable
from typing import Any

from sagetext.contract.backends import TEST_OUTPUT
from sagetext.contract.request.form import Options
from sagetext.contract.request.forms import GETTEXT
from sagetext.engine.requests import Delta, GenerationRequest
from sagetext.server.generating.planner import Planner
from sagetext.server.generating.text_model import TextModel
from sagetext.server.protocols import fields
from sagetext.server.state import Call, ServerState
from sagetext.server.work import Answer, Generation, Work


class GetTextRequest(fields.Body):
    form = GETTEXT


def request_for(planner: Planner, prompt: str, field: str) -> GenerationRequest:
    keep_last = planner.prompt_room if planner.asked.get("truncate") else None
    return planner.continuing(planner.model.prompt_ids(prompt, field, keep_last=keep_last), field)


class _GetText(Generation):
    def __init__(self, model: TextModel, options: Options) -> None:
        planner = Planner(model, options, GETTEXT.defaults)
        super().__init__(
            model,
            [request_for(planner, options["prompt"], "input")],
            stream=options.get("stream", False),
            output_format=planner.output_format,
        )
        self._input = options["prompt"]
        self._details = options.get("details")
        self._gives_reasons = self._details or planner.output_format

    def reply(self) -> dict[str, Any]:
        reply = {"input": self._input, "output": [one.text for one in self.outputs], "test": False}
        if self._gives_reasons:
            reply["finish_reasons"] = [one.finish_reason for one in self.outputs]
        if self._details:
            reply["usage"] = self.usage
        return reply

    def events(self, delta: Delta) -> Iterable[Any]:
        if delta.text or delta.finish_reason:
            yield _piece(delta, len(self.outputs[delta.index].tokens))


def _piece(delta: Delta, tokens: int) -> dict[str, Any]:
    ending = {"finish_reason": delta.finish_reason} if delta.finish_reason else {}
    return {"index": delta.index, "text": delta.text, "generated_tokens": tokens, **ending}


def plan(state: ServerState, call: Call) -> Work:
    options = GETTEXT.read(call.body)
    if not options.get("test"):
        return _GetText(state.model, options)
    indexes = range(options.get("num_return_sequences", 1))
    pieces = [_piece(Delta(index, TEST_OUTPUT, (), "end_of_text"), 0) for index in indexes]
    reply = {"input": options["prompt"], "output": [TEST_OUTPUT for _ in indexes], "test": True}
    if options.get("details"):
        reply["finish_reasons"] = ["end_of_text" for _ in indexes]
    return Answer(reply, pieces if options.get("stream") else None)
