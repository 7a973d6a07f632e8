"""KServe v2 REST, which Triton's clients speak. The proxy turns binary tensors into JSON."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sagetext import __version__
from sagetext.contract.errors import ApiError, did_you_mean
from sagetext.contract.request.form import Form
from sagetext.contract.request.forms import GETTEXT
from sagetext.server.generating.planner import Planner
from sagetext.server.generating.text_model import check_sequences
from sagetext.server.protocols import fields
from sagetext.server.protocols.embeddings import VectorOptions, Vectors, embedding_work
from sagetext.server.protocols.gettext import request_for
from sagetext.server.protocols.predict import Predictions, classifying_work
from sagetext.server.state import Call, ServerState
from sagetext.server.tasks.retrieval import Embedder
from sagetext.server.work import Answer, Generation, Work

VERSION = "1"
INPUT, OUTPUT = "text", "output"
# These ask for binary outputs. A client reads JSON ones just as well.
_EITHER = (True, False)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for member in value:
            yield from _leaves(member)
    else:
        yield value


def _flat(value: Any) -> Any:
    return list(_leaves(value)) if isinstance(value, list) else value


class TensorParameters(fields.Body):
    form = Form(
        unsupported={"binary_data": _EITHER, "content_type": ("str",), "classification": ()}
    )


class InputTensor(fields.Body):
    name: Literal["text"]
    shape: list[fields.Positive] = Field(min_length=1, max_length=2, examples=[[1]])
    datatype: Literal["BYTES"]
    data: Annotated[fields.Texts, BeforeValidator(_flat)] = Field(examples=[["I enjoyed this"]])
    parameters: TensorParameters | None = None


class RequestedOutput(fields.Body):
    name: str
    parameters: TensorParameters | None = None


class InferParameters(fields.Body):
    # A tensor of texts has no place to say that a constrained one was cut short.
    form = replace(
        GETTEXT.without("input", "test", "stream", "details", "schema"),
        unsupported={"binary_data_output": _EITHER, "schema": ()},
    )


class InferRequest(fields.Body):
    id: str | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] = Field([], max_length=8)
    parameters: InferParameters = Field({}, validate_default=True)

    def reply(self, state: ServerState, shape: list[int], *data: list[Any]) -> dict[str, Any]:
        wanted = {output.name for output in self.outputs}
        outputs = [
            {"name": name, "datatype": datatype, "shape": shape, "data": values}
            for (name, datatype), values in zip(_outputs(state), data, strict=True)
            if name in wanted or not wanted
        ]
        identity = {} if self.id is None else {"id": self.id}
        return {"model_name": state.name, "model_version": VERSION, **identity, "outputs": outputs}


def _outputs(state: ServerState) -> list[tuple[str, str]]:
    if state.predictor is None:
        return [(OUTPUT, "BYTES")]
    tensors = state.predictor.output_tensors.values()
    return [(tensor.name or state.name, tensor.datatype) for tensor in tensors]


class _Infer(Generation):
    def __init__(self, state: ServerState, body: InferRequest) -> None:
        (tensor,) = body.inputs
        each = body.parameters.options.get("num_return_sequences", 1)
        check_sequences(len(tensor.data), each, "inputs")
        planner = Planner(state.model, body.parameters.options, GETTEXT.defaults)
        requests = [request_for(planner, text, INPUT) for text in tensor.data]
        super().__init__(state.model, requests)
        self._state, self._body = state, body
        self._shape = tensor.shape if each == 1 else [len(tensor.data), each]

    def reply(self) -> dict[str, Any]:
        return self._body.reply(self._state, self._shape, [one.text for one in self.outputs])


def infer(state: ServerState, call: Call) -> Work:
    _check_model(state, call)
    body = InferRequest.read(call.body)
    (tensor,) = body.inputs
    if math.prod(tensor.shape) != len(tensor.data):
        message = (
            f"`shape` is {tensor.shape}, but `data` holds {len(tensor.data)}. Make them agree."
        )
        raise ApiError(400, message)
    names = [name for name, _ in _outputs(state)]
    for output in body.outputs:
        if output.name not in names:
            hint = did_you_mean(output.name, names)
            raise ApiError(400, f"There is no output {output.name[:100]!r}. {hint}")
    predictor = state.predictor
    if predictor is None:
        return _Infer(state, body)
    asked = body.parameters.options
    if given := sorted(map(asked.spellings.__getitem__, asked)):
        raise ApiError(400, f"`parameters.{given[0]}` is only for generation. Leave it out.")
    if isinstance(predictor, Embedder):

        def word(vectors: Vectors) -> dict[str, Any]:
            return body.reply(state, [*tensor.shape, vectors.shape[1]], vectors.ravel().tolist())

        return embedding_work(state, tensor.data, INPUT, VectorOptions.read({}), word)

    def word_labels(results: Predictions) -> dict[str, Any]:
        columns = ([result[member] for result in results] for member in predictor.output_tensors)
        return body.reply(state, tensor.shape, *columns)

    return classifying_work(state, tensor.data, INPUT, word_labels)


def describe_server(state: ServerState, call: Call) -> Work:
    return Answer({"name": "sagetext", "version": __version__, "extensions": []})


def live(state: ServerState, call: Call) -> Work:
    return Answer({"live": True})


def ready(state: ServerState, call: Call) -> Work:
    return Answer({"ready": True})


def model_ready(state: ServerState, call: Call) -> Work:
    _check_model(state, call)
    return Answer({"name": state.name, "ready": True})


def describe_model(state: ServerState, call: Call) -> Work:
    _check_model(state, call)
    inputs, outputs = (
        [{"name": name, "datatype": datatype, "shape": [-1]} for name, datatype in tensors]
        for tensors in ([(INPUT, "BYTES")], _outputs(state))
    )
    if isinstance(state.predictor, Embedder):
        outputs[0]["shape"] = [-1, state.predictor.dimensions]
    about = {"name": state.name, "versions": [VERSION], "platform": "sagetext"}
    return Answer({**about, "inputs": inputs, "outputs": outputs})


def _check_model(state: ServerState, call: Call) -> None:
    name, version = call.parameters["model"], call.parameters.get("version", VERSION)
    if name != state.name:
        raise ApiError(404, f"There is no model {name[:100]!r}. This one is {state.name!r}.")
    if version != VERSION:
        raise ApiError(404, f"There is no version {version[:100]!r}. The only one is {VERSION}.")
