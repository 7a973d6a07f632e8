"""The real Hub client, against a Hub on loopback that serves one folder."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from sagetext.account.checks.model import check_model
from sagetext.account.releases.pinning import deployed_source, loads_from_hub, record_pin
from sagetext.contract.errors import SagetextError
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import content_hash
from sagetext.models.folder import check_folder
from sagetext.models.sources.address import FolderSource, HubSource
from sagetext.models.sources.hub import gguf_facts, parameter_count
from sagetext.models.sources.pins import current_pin
from sagetext.settings.file import load_settings
from tests.fixtures.gguf_files import open_gguf, write_gguf
from tests.fixtures.models import edit_json, make_adapter, make_small

COMMIT = "c0ffee" + "0" * 34
MODEL = HubSource("me/model")
REFUSALS = {
    "/me/gated": (403, "GatedRepo"),
    "/me/private": (401, "RepoNotFound"),
    "/revision/nope": (404, "RevisionNotFound"),
    "/me/busy": (503, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        for part, (status, code) in REFUSALS.items():
            if part in self.path:
                return self.answer(b"{}", status, {"X-Error-Code": code})
        folder = self.server.adapter if "/me/adapter" in self.path else self.server.folder
        name = unquote(self.path.partition("/resolve/")[2].partition("/")[2])
        if self.path.startswith("/api/"):
            paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
            files = [{"rfilename": path.as_posix()} for path in paths]
            info = {"id": MODEL.repository, "sha": COMMIT, "siblings": files} | self.server.info
            return self.answer(json.dumps(info).encode())
        data = (folder / name).read_bytes()
        if self.command == "GET":
            self.server.downloads.append(name)
        # As on the Hub: Git's hash for a small file, and SHA-256 for one in LFS.
        in_git = hashlib.sha1(b"blob %d\0" % len(data) + data)
        etag = (in_git if name.endswith(".json") else hashlib.sha256(data)).hexdigest()
        headers = {"X-Repo-Commit": COMMIT, "ETag": etag}
        return self.answer(data, 200, headers, cut=name == self.server.cut)

    do_HEAD = do_GET

    def answer(self, data, status=200, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(small_folder, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.downloads, server.cut = small_folder, [], None
    server.info, server.adapter = {}, tmp_path / "adapter"
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    unplug(server)


def unplug(server):
    server.shutdown()
    server.server_close()


def test_only_what_serving_needs_is_downloaded_and_only_once(hub):
    (hub.folder / "model.safetensors").unlink()
    make_small(hub.folder, max_shard_size="300KB")
    needed = sorted(path.name for path in hub.folder.iterdir())
    for name in ("pytorch_model.bin", "tf_model.h5", "optimizer.pt", "modeling.py", "README.md"):
        (hub.folder / name).write_text(name)
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(fetch_model, [MODEL, MODEL]))
    assert {content_hash(files) for files in both} == {content_hash(check_folder(hub.folder))}
    assert sorted(hub.downloads) == needed


def test_a_cached_model_works_offline(hub):
    assert current_pin(MODEL) == COMMIT
    online = fetch_model(MODEL)
    unplug(hub)
    assert fetch_model(MODEL) == online
    assert fetch_model(HubSource(MODEL.repository, COMMIT)) == online
    with pytest.raises(SagetextError, match="Cannot reach the Hugging Face Hub"):
        current_pin(MODEL)


def test_an_interrupted_download_is_never_served_and_is_finished_later(hub, monkeypatch):
    source = HubSource(MODEL.repository, COMMIT)
    hub.cut = "model.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda _: None)
        with pytest.raises(SagetextError, match="Hugging Face Hub"):
            fetch_model(source)
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(SagetextError, match="Cannot reach the Hugging Face Hub"):
            fetch_model(source)
    hub.cut = None
    assert content_hash(fetch_model(source)) == content_hash(check_folder(hub.folder))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (HubSource("me/gated"), "me/gated is gated. Accept its terms"),
        (HubSource("me/private"), "Check its spelling. If it is private, set HF_TOKEN"),
        (HubSource("me/model", "nope"), "me/model has no revision 'nope'"),
        (HubSource("me/busy"), "answered 503"),
        (HubSource("me/a--b"), "Check its spelling"),
    ],
)
def test_hub_errors_are_one_line(hub, source, message):
    with pytest.raises(SagetextError, match=message) as error:
        fetch_model(source)
    assert "\n" not in str(error.value)


def test_only_the_named_gguf_model_is_downloaded_and_it_then_works_offline(hub):
    (hub.folder / "Q8_0").mkdir()
    first = write_gguf(hub.folder / "Q8_0/tiny.gguf", kind="Q8_0", split_max_tensors=12)
    for name in ("tiny-BF16.gguf", "mmproj-Q8_0.gguf"):
        (hub.folder / name).touch()
    source, expected = HubSource(MODEL.repository, variant="q8_0"), open_gguf(first)
    assert gguf_facts(source) == expected.gguf and gguf_facts(MODEL) is None
    online = fetch_model(source)
    assert content_hash(online) == content_hash(expected)
    assert set(hub.downloads) == {f"Q8_0/{path.name}" for path in expected.weights}
    unplug(hub)
    assert fetch_model(source) == online


def test_check_reads_a_gguf_models_header(hub, tmp_path):
    write_gguf(hub.folder / "tiny-Q8_0.gguf", kind="Q8_0")
    write_gguf(hub.folder / "tiny-Q4_1.gguf", kind="Q4_1")

    def check(variant):
        settings = load_settings(None, {"model": f"me/model:{variant}"}).located(tmp_path, None)
        return [text for _, text in check_model(None, settings)]

    assert check("Q8_0")[0].startswith("me/model:Q8_0 exists.")
    with pytest.raises(SagetextError, match="tensors of the type Q4_1"):
        check("Q4_1")
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_the_wrong_gguf_model_is_refused_before_it_is_downloaded(hub, tmp_path):
    (hub.folder / "model.safetensors").unlink()
    (hub.folder / "tiny-BF16.gguf").touch()
    write_gguf(hub.folder / "tiny.Q4_1.gguf", kind="Q4_1")
    offer = "Set model to one of: me/model:BF16, me/model:Q4_1"
    for variant, message in {
        None: f"holds several GGUF models. {offer}",
        "F16": f"holds no GGUF file for F16. {offer}",
        "Q4_1": "me/model:tiny.Q4_1.gguf holds tensors of the type Q4_1",
    }.items():
        with pytest.raises(SagetextError, match=message):
            fetch_model(HubSource(MODEL.repository, variant=variant))
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_a_fault_is_reported_under_the_models_name(hub):
    (hub.folder / "vocab.json").unlink()
    with pytest.raises(SagetextError, match=r"^me/model has no tokenizer"):
        fetch_model(MODEL)


def test_the_parameter_count_needs_no_download_and_leaves_out_quantized_weights(hub):
    assert parameter_count(MODEL) is None
    counts = {"F32": 5, "BF16": 70, "I32": 900}
    hub.info = {"safetensors": {"parameters": counts, "total": 975}}
    assert parameter_count(MODEL) == 75
    assert hub.downloads == []


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.json"])
def test_a_cut_download_is_repaired_and_never_used_offline(hub, capsys, name):
    os.truncate(fetch_model(MODEL).folder / name, 100)
    assert content_hash(fetch_model(MODEL)) == content_hash(check_folder(hub.folder))
    assert capsys.readouterr().err.count("Repairing the Hub's cache") == 1
    os.truncate(fetch_model(MODEL).folder / name, 100)
    unplug(hub)
    with pytest.raises(SagetextError, match="Cannot reach the Hugging Face Hub"):
        fetch_model(MODEL)


@pytest.fixture
def hub_adapter(hub, tmp_path, empty_cache):
    """me/adapter, whose base is me/model."""
    make_adapter(hub.adapter, hub.folder)
    edit_json(hub.adapter / "adapter_config.json", base_model_name_or_path="me/model")
    return HubSource("me/adapter")


def test_an_adapter_and_its_base_are_fetched_and_then_work_offline(hub, hub_adapter):
    online = fetch_model(hub_adapter)
    assert content_hash(online.base) == content_hash(check_folder(hub.folder))
    assert online.folder == fetch_model(FolderSource(hub.adapter, base=MODEL)).folder
    unplug(hub)
    assert fetch_model(hub_adapter) == online


def test_an_adapter_from_elsewhere_never_names_a_folder_here(hub, hub_adapter):
    edit_json(hub.adapter / "adapter_config.json", base_model_name_or_path=str(hub.folder))
    with pytest.raises(SagetextError, match="Set base_model"):
        fetch_model(hub_adapter)


def test_deploy_pins_an_adapter_and_its_base_for_synthesis(hub, hub_adapter, tmp_path):
    (tmp_path / "sagetext.toml").write_text('model = "me/adapter"\nbackend = "huggingface"\n')
    settings = load_settings(tmp_path / "sagetext.toml", {})
    told = record_pin(None, settings, keep=False)
    assert f"Pinned me/adapter to {COMMIT}" in told and f"Pinned me/model to {COMMIT}" in told
    assert "model.safetensors" not in hub.downloads
    assert [text for _, text in check_model(None, settings)][1] == (
        f"The adapter's base: me/model is pinned to {COMMIT}, which is current."
    )
    unplug(hub)
    base = HubSource("me/model", COMMIT)
    assert deployed_source(settings) == HubSource("me/adapter", COMMIT, base=base)
    assert not loads_from_hub(settings)


@pytest.mark.parametrize("backend", ["huggingface", "vllm"])
def test_check_refuses_an_encoder_decoder_that_the_backend_would_load(hub, tmp_path, backend):
    edit_json(hub.folder / "config.json", model_type="t5", is_encoder_decoder=True)
    (tmp_path / "sagetext.toml").write_text(f'model = "me/model"\nbackend = "{backend}"\n')
    with pytest.raises(SagetextError, match=r"an encoder-decoder \(t5\), which this backend"):
        list(check_model(None, load_settings(tmp_path / "sagetext.toml", {})))


def test_check_refuses_an_architecture_that_vllm_cannot_load(hub, tmp_path):
    edit_json(hub.folder / "config.json", model_type="mpt", architectures=["MPTForCausalLM"])
    settings = load_settings(None, {"model": "me/model", "backend": "vllm"}).located(tmp_path, None)
    with pytest.raises(SagetextError, match="cannot generate with MPTForCausalLM"):
        list(check_model(None, settings))
