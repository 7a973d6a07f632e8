"""`sagetext prepare` and `sagetext serve`."""

import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sagetext.cli import build_app
from sagetext.contract.errors import SagetextError
from tests.server.calls import answer, client, refusal

pytestmark = pytest.mark.slow


@pytest.fixture
def prepare(tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)
    app = build_app(("prepare",))
    return lambda *words: CliRunner().invoke(
        app, ["prepare", *map(str, words)], catch_exceptions=False
    )


def test_prepare_prints_a_cached_folder_and_works_only_once(prepare, small_folder, empty_cache):
    first = prepare("--model", small_folder)
    folder = first.stdout.strip()
    assert folder.startswith(str(empty_cache)) and first.stderr
    again = prepare("--model", small_folder, "--json")
    assert again.stderr == ""
    assert json.loads(again.stdout).items() >= {"folder": folder, "precision": "exact"}.items()


def test_prepare_writes_a_folder_with_the_handler(prepare, small_folder, tmp_path):
    (tmp_path / "mine.py").write_text("class Mine:\n    def predict(self, input): return input")
    prepare("--model", small_folder, "--out", "out", "-c", "handler=mine.py:Mine")
    assert (tmp_path / "out" / "handler" / "mine.py").is_file()
    with pytest.raises(SagetextError, match="prepared as exact, not fast"):
        prepare("--model", "out", "--precision", "fast")


def test_a_handler_is_found_and_filtered_here_as_it_is_for_the_build(
    prepare, small_folder, tmp_path
):
    (tmp_path / "sagetext.toml").write_text(
        "handler = 'code\\mine.py:Mine'\nhandler_files = ['code\\data']\n"
    )
    left_out = ("cdk.out/tree.json", "node_modules/a.js", "__pycache__/a.pyc", ".env")
    for name in ("mine.py", "data/words.txt", *(f"data/{name}" for name in left_out)):
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).touch()
    prepare("--model", small_folder, "--out", "out")
    baked = {path.name for path in (tmp_path / "out" / "handler").rglob("*") if path.is_file()}
    assert baked == {".entry", "mine.py", "words.txt"}


def test_serve_prints_its_url_follows_the_settings_and_stops_on_ctrl_c(prepared_small, tmp_path):
    (tmp_path / "sagetext.toml").write_text('name = "mine"\nmax_new_tokens = 3\n')
    command = [sys.executable, "-m", "sagetext", "serve", "--port", "0", "--model", prepared_small]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            assert client.get(f"{url}/v1/models").json()["data"][0]["id"] == "mine"
            assert answer(f"{url}/v1/completions", {"prompt": "a", "temperature": 0})["choices"]
            assert "limit of 3" in refusal(f"{url}/gettext", {"input": "a", "length": 4})
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stdout.read(), server.wait()) == ("", 0)
