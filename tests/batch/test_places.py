"""The real server and engine, over a tiny model."""

import json

import httpx
import pytest

ROWS = [
    {"id": 1, "input": "The dog"},
    {"id": 2, "input": "The dog", "seed": 2, "length": 3},
    {"id": 3, "messages": [{"role": "user", "content": "hi"}]},
    {"id": 4, "text": "hi", "history": ["a", "b"]},
    {"id": 5, "input": "The dog", "length": 99999},
    {"id": 6, "input": "The dog", "num_return_sequences": 2},
]
OPTIONS = ["--seed", "1", "--length", "6"]


@pytest.fixture
def local(small_prepared):
    return ["--local", "--model", str(small_prepared), "-c", "threads=1"]


def test_a_row_is_what_its_route_gives_alone_in_either_place(
    batch, local, small_servers, stage_for
):
    url = stage_for(small_servers.endpoint.url, "buffered")
    remote = batch("--url", url, *OPTIONS, "--details", rows=ROWS, out="remote.jsonl")
    here = batch(*local, *OPTIONS, "--details")
    assert (remote.status, here.status) == (3, 3)
    assert remote.out.read_bytes() == here.out.read_bytes()

    def alone(path, **body):
        return httpx.post(url + path, json={"seed": 1} | body).json()

    chat = alone("/v1/chat/completions", messages=ROWS[2]["messages"], max_tokens=6)
    assert [row.get("output") or row["error"] for row in here.rows] == [
        alone("/gettext", input="The dog", length=6)["output"][0],
        alone("/gettext", input="The dog", length=3, seed=2)["output"][0],
        chat["choices"][0]["message"]["content"],
        alone("/chat", text="hi", history=["a", "b"], length=6)["response"],
        alone("/gettext", input="The dog", length=99999)["error"]["message"],
        alone("/gettext", input="The dog", length=6, num_return_sequences=2)["output"],
    ]
    assert here.rows[0]["finish_reason"] == "length"


def test_a_schema_gives_json_and_a_cut_one_is_an_error(batch, local):
    schema = json.dumps({"enum": [{"label": "spam"}, {"label": "ham"}]})
    rows = ["a", {"messages": [{"role": "user", "content": "b"}]}, {"input": "c", "length": 2}]
    first, second, cut = batch(*local, "--schema", schema, "--length", "30", rows=rows).rows
    assert {first["output"]["label"], second["output"]["label"]} <= {"spam", "ham"}
    assert "Raise --length" in cut["error"] and cut["output"].startswith("{")


def test_openais_batch_format_is_answered_in_kind(batch, local):
    from openai.types.chat import ChatCompletion

    body = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
    good = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    refused = good | {"custom_id": "b", "body": body | {"top_p": 2}}
    ran = batch(*local, rows=[good, refused, good | {"custom_id": "c", "url": "/v1/embeddings"}])
    first, second, third = ran.rows
    assert [row["custom_id"] for row in ran.rows] == ["a", "b", "c"] and ran.status == 3
    assert (first["error"], first["response"]["status_code"]) == (None, 200)
    assert ChatCompletion.model_validate(first["response"]["body"]).usage.completion_tokens == 4
    assert second["response"]["status_code"] == 400 and "top_p" in second["error"]["message"]
    assert third["response"] is None and "must POST to" in third["error"]["message"]
    assert "End --out in .jsonl" in batch(*local, out="a.csv").err


def test_a_jobs_container_answers_every_line_within_a_200(small_servers):
    """More lines than the engine's queue holds, as a job of the user's own may send."""
    body = {"input": "The dog", "length": 4, "seed": 1}
    wrapped = [{"row": row, "path": "/gettext", "body": body} for row in range(20)]
    lines = [*map(json.dumps, [*wrapped, body, body | {"stream": True}]), "{broken"]
    reply = httpx.post(f"{small_servers.job.url}/invocations", content="\n".join(lines) + "\n")
    answers = [json.loads(line) for line in reply.raise_for_status().text.split("\n")]
    assert [one["row"] for one in answers] == [*range(20), None, None, None]
    assert [one["status"] for one in answers] == [200] * 21 + [400, 400]
    alone = httpx.post(f"{small_servers.endpoint.url}/invocations", json=body).json()
    assert all(one["body"] == alone for one in answers[:21])


def test_only_a_jobs_container_has_execution_parameters(small_servers):
    assert httpx.get(f"{small_servers.endpoint.url}/execution-parameters").status_code == 404
    stated = httpx.get(f"{small_servers.job.url}/execution-parameters").json()
    assert stated["MaxConcurrentTransforms"] * stated["MaxPayloadInMB"] <= 100
    assert stated["BatchStrategy"] == "SINGLE_RECORD"


def test_a_model_that_dies_stops_the_run_and_fails_no_row(scripted_engine):
    from sagetext.batch.in_process import answer_in_process
    from sagetext.batch.task import Request, Task
    from sagetext.contract.errors import SagetextError
    from sagetext.server.options import ServerOptions
    from sagetext.server.service import Service

    service = Service(scripted_engine([1]), ServerOptions())
    service.close()
    task = Task(0, "line 1", {}, Request("/gettext", b'{"input": "a"}'))
    with pytest.raises(SagetextError, match="The model has stopped"):
        next(answer_in_process(service, iter([task]), 1))
