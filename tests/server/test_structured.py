"""Constrained output on every route, from a random model that would never write it unaided."""

import json
import re
import threading

import jsonschema
import pytest
from pydantic import BaseModel, Field, field_validator
from typer.testing import CliRunner

from sagetext.cli import build_app
from sagetext.client import Client, RequestError
from tests.server.calls import A, answer, events, joined, post, refusal, text_of

SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["yes", "no"]}, "why": {"type": "string", "maxLength": 5}},
    "required": ["label", "why"],
    "additionalProperties": False,
}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 150, "seed": 1}
COMPLETION = {"prompt": "a", "max_tokens": 150, "seed": 1}
NAMED = {"name": "verdict", "strict": True, "schema": SCHEMA}


def tgi(**grammar):
    return {"inputs": "a", "parameters": {"grammar": grammar, "max_new_tokens": 150}}


class Verdict(BaseModel, extra="forbid"):
    sure: bool
    stars: int = Field(ge=1, le=5)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/gettext", {"input": "a", "schema": SCHEMA, "length": 150, "seed": 1}),
        ("/chat", {"text": "a", "schema": SCHEMA, "length": 150, "seed": 1}),
        ("/generate", tgi(type="json", value=SCHEMA)),
        ("/generate", tgi(type="json", value=json.dumps(SCHEMA))),
        ("/generate", tgi(type="json_schema", value=NAMED)),
        ("/v1/completions", COMPLETION | {"guided_json": SCHEMA}),
        ("/v1/completions", COMPLETION | {"structured_outputs": {"json": SCHEMA}}),
        (
            "/v1/chat/completions",
            CHAT | {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        ),
    ],
)
def test_each_spelling_gives_json_that_fits_streamed_or_not(small_url, path, body):
    text = text_of(answer(small_url + path, body))
    jsonschema.validate(json.loads(text), SCHEMA)
    assert joined(events(small_url + path, body)) == text


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["red", "a b"]}, "red|a b"),
        ({"structured_outputs": {"choice": ["red", "a b"]}}, "red|a b"),
        ({"guided_regex": "[0-9]{3}-[a-c]"}, "[0-9]{3}-[a-c]"),
        ({"structured_outputs": {"grammar": 'root ::= "x" | "y" "z"'}}, "x|yz"),
        ({"guided_grammar": 'start: "(" /[ab]/ ")"'}, r"\([ab]\)"),
    ],
)
def test_choices_regexes_and_grammars_hold_for_each_of_n(small_url, fields, pattern):
    for path, body in (("/v1/completions", COMPLETION), ("/v1/chat/completions", CHAT)):
        choices = answer(small_url + path, body | fields | {"n": 3})["choices"]
        assert [one["finish_reason"] for one in choices] == ["stop"] * 3
        assert all(re.fullmatch(pattern, text_of({"choices": [one]})) for one in choices)


def test_json_object_starts_an_object(small_url):
    body = CHAT | {"response_format": {"type": "json_object"}, "max_tokens": 3}
    assert text_of(answer(f"{small_url}/v1/chat/completions", body)).startswith("{")


def test_every_route_says_when_the_json_is_cut_short(small_url):
    short = {"schema": SCHEMA, "length": 2}
    assert answer(f"{small_url}/gettext", {"input": "a"} | short)["finish_reasons"] == ["length"]
    assert answer(f"{small_url}/chat", {"text": "a"} | short)["finish_reason"] == "length"
    body = tgi(type="json", value=SCHEMA)
    body["parameters"]["max_new_tokens"] = 2
    assert answer(f"{small_url}/generate", body)["details"]["finish_reason"] == "length"
    body = {
        "input": "a",
        "max_output_tokens": 2,
        "text": {"format": {"type": "json_schema"} | NAMED},
    }
    assert answer(f"{small_url}/v1/responses", body)["status"] == "incomplete"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"not": {"type": "string"}}, "stream": True}, "not"),
        ({"guided_regex": "(?=a)a"}, "look-"),
        ({"guided_json": "{"}, "`guided_json` should be a JSON Schema"),
        ({"guided_json": SCHEMA, "guided_regex": "a"}, "Send one of them"),
        ({"guided_json": SCHEMA, "stop": "}"}, "`stop` cannot go with `guided_json`"),
        ({"guided_json": SCHEMA, "ignore_eos": True}, "`ignore_eos` cannot go with"),
        ({"guided_choice": []}, "at least 1"),
        ({"response_format": {"type": "yaml"}}, "`response_format.type` should be"),
        ({"response_format": {"type": "json_schema"}}, "`response_format.schema` should be"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}}, "whitespace_pattern"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(small_url, fields, words):
    assert words in refusal(f"{small_url}/v1/completions", COMPLETION | fields)


def test_a_schema_that_is_compiling_holds_up_nobody_else(serve_engine, scripted_engine):
    engine, begun, released = scripted_engine([A]), threading.Event(), threading.Event()
    compile_now = engine.compile

    def compile_slowly(constraint):
        if "slow" in constraint.source:
            begun.set()
            released.wait(120)
        return compile_now(constraint)

    engine.compile = compile_slowly
    url, replies = serve_engine(engine) + "/gettext", []
    slow = {"input": "a", "schema": {"const": "slow"}}
    caller = threading.Thread(target=lambda: replies.append(post(url, slow)))
    caller.start()
    assert begun.wait(120)
    assert answer(url, {"input": "a"})["output"] == [" a"]
    assert answer(url, {"input": "a", "schema": {"const": 1}})["output"] == ["1"]
    assert not replies
    released.set()
    caller.join()
    assert replies[0].json()["output"] == ['"slow"']


def test_the_client_returns_the_parsed_value(small_url, stage_for):
    class Picky(Verdict):
        @field_validator("sure")
        @classmethod
        def never(cls, value):
            raise ValueError("never sure")

    with Client(stage_for(small_url)) as client:
        jsonschema.validate(client.generate("a", schema=SCHEMA, length=150), SCHEMA)
        assert isinstance(client.generate("a", schema=Verdict, length=150), Verdict)
        pieces = []
        reply = client.chat("a", schema=Verdict, length=150, on_text=pieces.append)
        assert reply.parsed == Verdict.model_validate_json("".join(pieces))
        for cut_short in (client.generate, client.chat, lambda *a, **k: [*client.stream(*a, **k)]):
            with pytest.raises(RequestError, match="Raise `length`"):
                cut_short("a", schema=Verdict, length=2)
        with pytest.raises(RequestError, match="never sure"):
            client.generate("a", schema=Picky, length=150)


@pytest.mark.parametrize("more", [[], ["--no-stream"]])
def test_generate_takes_a_schema_as_powershell_saves_it(small_url, stage_for, tmp_path, more):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16")
    arguments = ["generate", "a", "--length", "150", "--url", stage_for(small_url), *more]
    for schema in (str(tmp_path / "schema.json"), json.dumps(SCHEMA)):
        result = CliRunner().invoke(build_app(), [*arguments, "--schema", schema])
        jsonschema.validate(json.loads(result.stdout), SCHEMA)
    result = CliRunner().invoke(build_app(), [*arguments, "--schema", "{type: object}"])
    assert "not valid JSON" in str(result.exception)
