"""Real GPT-2 through the whole local path."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sagetext.client import Client
from tests.fixtures.hub import DOG, DOG_PROMPT, DOG_TOKENS, GPT2, TUTORIAL_REQUEST
from tests.server.calls import post, refusal

TUTORIAL_CURL = """\
curl --location --request POST 'URL/stage/gettext' --header 'Content-Type: application/json' \\
  --data-raw '{"input": "Machine learning is great for humanity. It helps", "length": 50, \
"repetition_penalty": 10, "num_return_sequences": 1}'
"""

PROMPTS = [
    "",
    " ",
    "A",
    "\n\n",
    "Machine learning is great for humanity. It helps",
    "The capital of Australia is",
    "Ends with a space ",
    "def fibonacci(n):\n    if n < 2:\n\treturn",
    "SELECT name FROM users WHERE",
    '{"name": "Ada", "tags": [',
    "<p class='x'>Fish &amp; chips",
    "1, 1, 2, 3, 5, 8, 13,",
    "C:\\Users\\me\\Documents\\",
    "Q: Why is the sky blue?\r\nA:",
    "Il était une fois, à Noël,",
    "Москва — столица",
    "日本の首都は",
    "I love it 🦙🦙🦙",
    "“Curly quotes,” she said, “are",
    "STOP SHOUTING AT",
    "The end.<|endoftext|>A new",
    "la la la la la la la",
]
LONG_PROMPT = " ".join(f"Chapter {number} begins on page {number * 7}." for number in range(1, 40))
LENGTH = 16


def transformers_greedy(folder, batches):
    import torch
    from transformers import GPT2LMHeadModel, GPT2Tokenizer

    model = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = GPT2Tokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    for batch in batches:
        texts = [prompt or tokenizer.eos_token for prompt in batch]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=LENGTH, do_sample=False, pad_token_id=50256)
        new_ids = ids[:, inputs["input_ids"].shape[1] :]
        yield from tokenizer.batch_decode(new_ids, skip_special_tokens=True)


def test_the_tutorials_curl_works_as_typed(gpt2_server, stage_for):
    command = TUTORIAL_CURL.replace("URL/stage", stage_for(gpt2_server, "buffered"))
    direct = os.environ | {"no_proxy": "*"}
    done = subprocess.run(command, shell=True, env=direct, capture_output=True, check=True)
    reply = json.loads(done.stdout)
    (text,) = reply.pop("output")
    assert reply == {"input": TUTORIAL_REQUEST["input"], "test": False}
    assert text.strip()
    assert TUTORIAL_REQUEST["input"] not in text


@pytest.mark.usefixtures("one_torch_thread")
@pytest.mark.slow
def test_eight_callers_at_once_each_get_what_transformers_gives(gpt2_folder, stage_url):
    prompts = [*PROMPTS, LONG_PROMPT]
    with Client(stage_url) as ours, ThreadPoolExecutor(8) as callers:
        texts = callers.map(lambda one: ours.generate(one, length=LENGTH, temperature=0), prompts)
        served = dict(zip(prompts, texts, strict=True))
    expected = transformers_greedy(gpt2_folder, [PROMPTS, [LONG_PROMPT]])
    assert served == dict(zip(prompts, expected, strict=True))


def test_greedy_text_is_what_transformers_own_tests_expect(shared_data, stage_url):
    cases = json.loads((shared_data / "transformers_greedy_expected.json").read_bytes())[GPT2]
    with Client(stage_url) as ours:
        texts = [ours.generate(one["prompt"], length=one["max_new_tokens"], k=1) for one in cases]
    assert texts == [case["expected_completion"] for case in cases]


def test_a_stream_holds_back_what_may_be_a_stop_string(stage_url):
    ends = {" West and": DOG[: DOG.index(" West")], "Streets!": DOG, "dog": DOG[: -len("dog")]}
    with Client(stage_url) as ours:
        for stop, text in ends.items():
            pieces = ours.stream(DOG_PROMPT, length=DOG_TOKENS, temperature=0, stop_token=stop)
            assert "".join(pieces) == text


def test_the_servers_refusal_reaches_the_caller_and_harms_nobody(gpt2_server, stage_for, mode):
    url = f"{stage_for(gpt2_server, mode)}/gettext"
    message = refusal(url, {"input": " a" * 1000, "length": 100}).replace(",", "")
    assert all(number in message for number in ("1000", "100 ", "1024"))
    assert "'length'" in refusal(url, {"input": "x", "lenght": 1, "stream": True})
    reply = post(url, {"input": DOG_PROMPT, "length": "2", "temperature": 0})
    assert reply.json()["output"] == [" was found"]
    assert reply.headers["x-sagetext-precision"] == "exact"
