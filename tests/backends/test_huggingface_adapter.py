"""The adapter against transformers 5, as in AWS's image. The system tests run its server."""

import json

import pytest

from sagetext.proxy.messages import Reply
from tests.fixtures.models import edit_json, make_small


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    import transformers

    folder = make_small(tmp_path_factory.mktemp("pipeline"))
    # A model's own defaults must not change what a request means.
    opinions = {"do_sample": True, "num_beams": 2, "repetition_penalty": 3.0, "top_k": 1}
    edit_json(folder / "generation_config.json", **opinions)
    return transformers.pipeline("text-generation", model=str(folder))


@pytest.fixture
def api(pipeline, api_for, scripted_container):
    def answer(request):
        body = json.loads(request.body)
        try:
            return Reply.of_json(pipeline(body["inputs"], **body["parameters"]))
        except Exception as error:
            return Reply(400, json.dumps({"code": 400, "message": str(error)}).encode())

    scripted_container.answer = answer
    return api_for("huggingface")


def test_greedy_text_is_the_models_likeliest(api, pipeline):
    import torch

    ids = pipeline.tokenizer("The dog")["input_ids"]
    prompt = len(ids)
    for _ in range(8):
        ids.append(int(pipeline.model(torch.tensor([ids])).logits[0, -1].argmax()))
    reply = api.post("/gettext", json={"input": "The dog", "length": 8, "k": 1})
    assert reply.json()["output"] == [pipeline.tokenizer.decode(ids[prompt:])]


def test_sampling_ignores_the_models_own_top_k(api):
    body = {"input": "The dog", "length": 8, "k": 0, "temperature": 5, "num_return_sequences": 3}
    assert len(set(api.post("/gettext", json=body).json()["output"])) == 3


def test_a_prompt_past_the_context_says_so(api):
    reply = api.post("/gettext", json={"input": " a" * 255, "length": 5, "k": 1})
    assert reply.status_code == 400
    assert "longer than the model's context" in reply.json()["error"]["message"]


def test_a_classifier_answers_on_predict_alone(api_for, scripted_container):
    api = api_for("huggingface", task="text-classification")
    result = {"label": "POSITIVE", "score": 0.9}
    scripted_container.reply(200, [result])
    assert api.post("/predict", json={"input": "good"}).json() == {"output": result}
    assert api.post("/predict", json={"input": ["good"]}).json() == {"output": [result]}
    assert [json.loads(r.body) for r in scripted_container.requests] == [{"inputs": ["good"]}] * 2
    for path, body in (("/predict", {"input": [1]}), ("/gettext", {"input": "a"})):
        assert api.post(path, json=body).status_code == 400


def test_a_fault_that_the_toolkit_calls_a_400_is_a_500(api_for, scripted_container):
    fault = {"code": 400, "type": "InternalServerException", "message": "CUDA out of memory"}
    scripted_container.reply(400, fault)
    reply = api_for("huggingface").post("/gettext", json={"input": "a"})
    assert (reply.status_code, reply.json()["error"]["message"]) == (500, "CUDA out of memory")
