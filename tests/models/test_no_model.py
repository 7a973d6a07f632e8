"""A handler with no model beside it, through the container's own commands."""

import os
import subprocess
import sys

import httpx

HANDLER = """
class Shout:
    def load(self, context):
        self.context = context

    def predict(self, input):
        return self.context.generate("a") if input == "generate" else input.upper()
"""


def server(*arguments, **variables):
    command = [sys.executable, "-m", "sagetext.server", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_it_is_baked_checked_and_served(tmp_path, start_server):
    (tmp_path / "shout.py").write_text(HANDLER)
    out = tmp_path / "out"
    baked = server("prepare", "none", out, SAGETEXT_HANDLER=f"{tmp_path}/shout.py:Shout")
    assert baked.returncode == 0, baked.stderr
    assert server("check", SAGETEXT_MODEL=str(out)).stdout == "The handler loads.\n"
    with httpx.Client(base_url=start_server({"SAGETEXT_MODEL": out}).url) as client:
        assert client.post("/predict", json={"input": "hi"}).json() == {"output": "HI"}
        assert client.post("/invocations", json={"input": "hi"}).json() == {"output": "HI"}
        for path, body in [
            ("/gettext", {"input": "hi", "length": 1}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}),
            ("/predict", {"input": "generate"}),
        ]:
            reply = client.post(path, json=body)
            assert (reply.status_code, "has a handler and no model" in reply.text) == (400, True)
        assert client.get("/metrics").status_code == client.get("/ping").status_code == 200


def test_with_no_handler_either_it_does_not_start(tmp_path):
    assert server("prepare", "none", tmp_path / "out").returncode == 0
    assert "needs a handler" in server("check", SAGETEXT_MODEL=str(tmp_path / "out")).stderr
