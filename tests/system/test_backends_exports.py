"""Dialogue, classification and a user's own repository, on real TorchServe and Triton."""

import contextlib
import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.http as tritonclient
from tritonclient.utils import InferenceServerException

from sagetext.export.artifact import IMAGE_PYTHON
from sagetext.export.packages import Packages, Platform
from tests.fixtures.artifacts import container_of, proxy_variables
from tests.fixtures.hub import SENTIMENT, hub_folder
from tests.fixtures.managed_servers import (
    PYTHON,
    as_on_sagemaker,
    behind_proxy,
    sandboxed,
    triton_command,
)
from tests.fixtures.triton_repository import PIPELINE_METADATA

PERSONA = ["I like tea .", "i have two cats ."]
ENJOYED = {"name": "text", "shape": [1], "datatype": "BYTES", "data": ["I really enjoyed this"]}


def export(tmp_path, *arguments):
    command = [sys.executable, "-m", "sagetext", "export", *map(str, arguments)]
    subprocess.run(command, cwd=tmp_path, check=True)


def triton_client(url):
    return tritonclient.InferenceServerClient(str(url).removeprefix("http://").rstrip("/"))


def text_input(texts, shape):
    tensor = tritonclient.InferInput("text", shape, "BYTES")
    return [tensor.set_data_from_numpy(np.array(texts, dtype=object).reshape(shape))]


def converse(client, path):
    """Long enough for the oldest utterances to be dropped, greedy and then drawn."""
    history, replies = [], []
    for turn, text in enumerate(["Hi!", "what do you like ?", "Café? 🙂", "why ?", "bye"]):
        body = {"text": text, "history": history, "return_token_ids": True}
        body |= {"temperature": 0} if turn % 2 else {"seed": turn}
        body |= {"personality": ["i sing ."]} if turn == 4 else {}
        replies.append(client.post(path, json=body).raise_for_status().json())
        history = replies[-1]["history"]
    return replies


def test_a_persona_dialogue_is_identical_on_torchserve(tiny_folder, start_server, tmp_path):
    model, persona = tiny_folder("convai"), json.dumps(PERSONA)
    store = tmp_path / "store"
    options = ("--model", model, "-c", f"persona={persona}", "--python", PYTHON)
    export(tmp_path, "torchserve", *options, "--out", store / "chat.mar")
    ours = start_server({"SAGETEXT_MODEL": model, "SAGETEXT_PERSONA": persona})
    with httpx.Client(base_url=ours.url, timeout=120, trust_env=False) as client:
        expected = converse(client, "/chat")
    assert len({reply["response"] for reply in expected}) > 2, "the model must heed its prompt"

    command = ["torchserve", "--start", "--foreground", "--ncs", "--disable-token-auth"]
    command += ["--model-store", store, "--models", "chat.mar"]
    variables = {"DEPLOYMENT_NAME": "chat", "BACKEND": "torchserve", "ENDPOINT_STREAMS": "false"}
    with (
        sandboxed("torchserve", command, store) as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as direct,
        behind_proxy(url, variables) as api,
    ):
        assert converse(direct, "/predictions/demo-gpt2") == expected
        assert converse(api, "/chat") == expected
        as_one_string = api.post("/chat", json={"text": "hi", "personality": str(PERSONA)})
        assert (as_one_string.status_code, "list" in as_one_string.text) == (400, True)
        # However curl is told to send it, TorchServe hands the handler something else.
        body = json.dumps({"text": "Hi!", "seed": 0})
        for kind in ("text/plain", "application/octet-stream"):
            reply = direct.post(
                "/predictions/demo-gpt2", content=body, headers={"content-type": kind}
            )
            assert reply.json()["response"] == expected[0]["response"]


@pytest.fixture(scope="module")
def sentiment_repository(tmp_path_factory):
    """Exported with the list of its libraries. Ours stand in for installing it, torch above all."""
    folder = tmp_path_factory.mktemp("sentiment")
    options = ("-c", "name=sentiment", "-c", "task=text-classification", "--out", "model")
    export(folder, "triton", "--model", hub_folder(SENTIMENT), *options)
    (packages := folder / "model" / "sentiment" / "1" / "packages").mkdir()
    for entry in Path(importlib.util.find_spec("torch").origin).parents[1].iterdir():
        if not entry.name.startswith(("numpy", "scipy", "sklearn", "pandas")):
            (packages / entry.name).symlink_to(entry)
    return folder / "model"


def test_a_classifier_on_triton_speaks_kserve(sentiment_repository, synthesize):
    deployment = {"backend": "triton", "name": "sentiment", "task": "text-classification"}
    synthesis = synthesize(**deployment, model=SENTIMENT)
    container = container_of(synthesis)["Environment"]
    with (
        as_on_sagemaker("triton", sentiment_repository, container) as url,
        behind_proxy(url, proxy_variables(synthesis)) as api,
        triton_client(api.base_url) as client,
    ):
        label, _ = api.post("/v2/models/sentiment/infer", json={"inputs": [ENJOYED]}).json()[
            "outputs"
        ]
        assert label == {
            "name": "sentiment",
            "datatype": "BYTES",
            "shape": [1],
            "data": ["POSITIVE"],
        }
        assert (
            api.post("/predict", json={"input": "Dreadful"}).json()["output"]["label"] == "NEGATIVE"
        )

        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("sentiment") and not client.is_model_ready("other")
        assert client.get_model_metadata("sentiment")["inputs"][0]["name"] == "text"
        result = client.infer("sentiment", text_input(["Superb, café 🙂", "Dreadful"], [2]))
        assert result.as_numpy("sentiment").tolist() == [b"POSITIVE", b"NEGATIVE"]
        assert result.as_numpy("score").min() > 0.9


PROMPTS = [f"The dog {n}" for n in range(6)]


@pytest.fixture(scope="module")
def plain_repository(small_original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    export(folder, "triton", "--model", small_original, "--python", PYTHON)
    return folder / "demo-gpt2-triton"


@pytest.fixture
def expected(small_original, start_server):
    """Our own server's greedy texts for PROMPTS."""
    ours = start_server({"SAGETEXT_MODEL": small_original}).url
    return [
        httpx.post(f"{ours}/gettext", json={"input": prompt, "length": 6, "k": 1}, timeout=120)
        .json()["output"][0]
        .encode()
        for prompt in PROMPTS
    ]


def test_an_export_answers_over_grpc(plain_repository, expected):
    import tritonclient.grpc as grpcclient

    def connect(url):
        direct = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpcclient.InferenceServerClient(url.removeprefix("http://"), channel_args=direct)

    def is_ready(url):
        with connect(url) as client, contextlib.suppress(InferenceServerException):
            return client.is_model_ready("demo-gpt2", client_timeout=5)

    flags = ("--allow-grpc=true", "--grpc-port=8080", "--allow-http=false")
    command = triton_command(plain_repository, *flags)
    tensor = grpcclient.InferInput("text", [len(PROMPTS), 1], "BYTES")
    tensor.set_data_from_numpy(np.array(PROMPTS, dtype=object).reshape(-1, 1))
    with (
        sandboxed("triton", command, plain_repository, ready=is_ready) as url,
        connect(url) as client,
    ):
        result = client.infer("demo-gpt2", [tensor], parameters={"length": 6, "k": 1})
        assert result.as_numpy("output").tolist() == [[text] for text in expected]
        with pytest.raises(InferenceServerException, match="length"):
            client.infer("demo-gpt2", [tensor], parameters={"lenght": 6})


def test_an_export_answers_on_plain_triton(plain_repository, expected):
    repository, prompts = plain_repository, PROMPTS
    command = triton_command(repository, "--http-port=8080")
    with sandboxed("triton", command, repository, ready="/v2/health/ready") as url:

        def infer(texts, **parameters):
            with triton_client(url) as client:
                inputs = text_input(texts, [len(texts), 1])
                result = client.infer("demo-gpt2", inputs, parameters={"length": 6, **parameters})
                return result.as_numpy("output").tolist()

        assert infer(prompts, k=1) == [[text] for text in expected]
        with ThreadPoolExecutor(8) as pool:
            bad = [pool.submit(infer, ["a"], lenght=1), pool.submit(infer, [b"\xff"])]
            good = list(pool.map(lambda prompt: infer([prompt], k=1)[0][0], prompts))
        assert good == expected
        for future, words in zip(bad, ("length", "UTF-8"), strict=True):
            with pytest.raises(InferenceServerException, match=words):
                future.result()
        assert [len(row) for row in infer(["a", "b"], num_return_sequences=3)] == [3, 3]


def test_a_users_own_repository(triton_repository, synthesize, run_build):
    deployed = run_build(synthesize(backend="triton", model=str(triton_repository)))
    with (
        as_on_sagemaker("triton", deployed.model, deployed.container) as url,
        behind_proxy(url, deployed.proxy) as api,
        triton_client(api.base_url) as client,
        behind_proxy(url, {"DEPLOYMENT_NAME": "unaware", "BACKEND": "triton"}) as unaware,
    ):
        numbers = np.array([[1.5, -2], [0.1, 3e30]], dtype=np.float32)
        tensor = tritonclient.InferInput("numbers", [2, 2], "FP32").set_data_from_numpy(numbers)
        assert (client.infer("pipeline", [tensor]).as_numpy("doubled") == numbers * 2).all()
        assert client.get_model_metadata("pipeline") == PIPELINE_METADATA
        assert client.is_model_ready("pipeline") and not client.is_model_ready("doubler")
        assert client.get_server_metadata()["name"] == "triton"

        for path, status, words in [
            ("/v2/models/pipeline/infer", 400, "text"),
            ("/v2/models/pipeline/versions/1/infer", 400, "version_policy"),
            ("/gettext", 400, "Use /v2/models/pipeline/infer"),
        ]:
            reply = api.post(path, json={"inputs": [ENJOYED]})
            assert (reply.status_code, words in reply.text) == (status, True), reply.text
        reply = unaware.post("/gettext", json={"input": "a"})
        assert (reply.status_code, "Set `triton_model`" in reply.text) == (502, True)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_pins_have_wheels_for_the_images_python(machine, tmp_path):
    Packages(transformers=True).install(tmp_path, Platform(IMAGE_PYTHON, arm=machine == "aarch64"))
    assert list(tmp_path.glob(f"pydantic_core/*.cpython-312-{machine}-linux-gnu.so"))
