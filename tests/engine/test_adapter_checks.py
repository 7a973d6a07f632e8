"""What cannot share a base's batch is refused, before it ships where that can be known."""

import shutil
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from sagetext.contract.errors import SagetextError
from sagetext.engine.adapters import prepare_adapter
from sagetext.engine.engine import Engine
from sagetext.engine.errors import EngineError
from sagetext.engine.prepare import prepare_model
from sagetext.engine.prepared_adapter import DATA, MANIFEST
from sagetext.engine.requests import EngineOptions
from sagetext.engine.tuned.runner import TunedRunner
from sagetext.models.config import read_config
from sagetext.models.fetch import fetch_model
from sagetext.models.folder import check_folder
from sagetext.models.sources.address import FolderSource
from sagetext.sizing.adapters import why_not_batchable
from tests.engine.calls import ask, assert_greedy, ids_of
from tests.fixtures.models import edit_json, make_adapter, make_small, small_model

pytestmark = pytest.mark.usefixtures("one_torch_thread")

OPTIONS = EngineOptions(threads=1, spin=False)
MERGED = "set models.NAME.model to it, and do not set models.NAME.endpoint"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return make_small(folder, model=small_model("llama", attention_bias=True))


@pytest.fixture(scope="module")
def host(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("host")
    return prepare_model(check_folder(base), out, precision="exact").folder


@pytest.fixture(scope="module")
def sound(base, tmp_path_factory):
    make_adapter(folder := tmp_path_factory.mktemp("sound"), base, target_modules="all-linear")
    return folder


@pytest.fixture
def prepared(sound, base, tmp_path):
    return prepare_adapter(sound, read_config(base), tmp_path / "ready", precision="exact").folder


def refusal(adapter, config):
    """Preparing gives the same message as the check, and leaves nothing."""
    out = adapter.with_name("refused")
    with pytest.raises(SagetextError) as raised:
        prepare_adapter(adapter, config, out, precision="exact")
    assert not out.exists()
    assert why_not_batchable(adapter, config) == str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"bias": "lora_only"}, "trains biases"),
        ({"lora_bias": True}, "trains biases"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"modules_to_save": ["lm_head"]}, "its own embeddings or head"),
        ({"target_modules": ["embed_tokens"]}, "changes the embeddings"),
        ({"target_modules": ["lm_head"]}, "head"),
        ({"trainable_token_indices": [3]}, "changes the embeddings"),
        ({"r": 513}, "rank of 513"),
    ],
    ids=str,
)
def test_one_that_must_be_merged_is_told_so_and_can_be(base, tmp_path, options, reason):
    reference = make_adapter(adapter := tmp_path / "adapter", base, **options)
    message = refusal(adapter, read_config(base))
    assert reason in message
    assert MERGED in message
    files = fetch_model(FolderSource(adapter, base=FolderSource(base)))
    merged = prepare_model(files, tmp_path / "merged", precision="exact", runner="torch")
    with closing(Engine.load(merged.folder, OPTIONS)) as engine:
        (reply,) = engine.generate(ask(engine, [3, 4, 5], 4, ignore_eos=True))
    assert_greedy(reference, [3, 4, 5], ids_of(reply))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_size": 128}, "inputs and outputs"),
        ({"num_key_value_heads": 4}, "k_proj has (64, 32) inputs and outputs"),
        ({"num_hidden_layers": 1}, "the base has no layers.1."),
        ({"model_type": "gpt2"}, "the base has no layers.0."),
        ({"model_type": "gemma2", "hidden_size": 128}, "the base's width of 128"),
    ],
    ids=str,
)
def test_one_of_another_base(base, sound, change, reason):
    message = refusal(sound, read_config(base) | change)
    assert "was not trained on this endpoint's model" in message
    assert reason in message


def test_preparing_knows_the_layers_of_any_family(base, sound, tmp_path):
    config = read_config(base) | {"model_type": "gemma2", "intermediate_size": 80}
    with pytest.raises(SagetextError, match=r"down_proj has \(96, 64\) inputs"):
        prepare_adapter(sound, config, tmp_path / "out", precision="exact")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors, name: tensors[name][0, 0].fill_(float("nan")), "NaN or infinity"),
        (lambda tensors, name: tensors[name][-1, -1].fill_(-float("inf")), "NaN or infinity"),
        (lambda tensors, name: tensors.pop(name), "does not hold the tensors"),
        (lambda tensors, name: tensors.update({name: tensors[name][:3]}), "does not hold"),
        (lambda tensors, name: tensors.update({name: tensors[name].long()}), "does not hold"),
    ],
)
def test_bad_weights(base, sound, tmp_path, change, reason):
    adapter = shutil.copytree(sound, tmp_path / "adapter")
    tensors = {k: v.clone() for k, v in load_file(sound / "adapter_model.safetensors").items()}
    change(tensors, next(name for name in tensors if "lora_A" in name))
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert reason in refusal(adapter, read_config(base))


def test_the_check_needs_neither_torch_nor_the_engine(base, sound):
    script = (
        "import json, sys, pathlib; from sagetext.sizing.adapters import why_not_batchable;"
        "print(why_not_batchable(pathlib.Path(sys.argv[1]), json.load(open(sys.argv[2]))),"
        "{'torch', 'transformers', 'sagetext.engine'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, sound, base / "config.json"]
    assert subprocess.check_output(command, text=True).strip() == "None set()"


def test_a_host_that_is_an_adapter(base, sound, prepared, tmp_path):
    files = fetch_model(FolderSource(sound, base=FolderSource(base)))
    merged = prepare_model(files, tmp_path / "merged", precision="exact")
    with (
        closing(Engine.load(merged.folder, OPTIONS)) as engine,
        pytest.raises(SagetextError, match="itself an adapter"),
    ):
        engine.add_adapter("again", prepared)


def test_a_host_whose_smoothing_was_not_recorded(prepared, tmp_path):
    with tarfile.open(Path(__file__).with_name("format_3") / "llama.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    with (
        closing(Engine.load(tmp_path / "fast", OPTIONS)) as engine,
        pytest.raises(SagetextError, match="Prepare the model again"),
    ):
        engine.add_adapter("any", prepared)


def test_one_prepared_for_another_host(base, host, sound, tmp_path):
    config = read_config(base)
    deeper = config | {"num_hidden_layers": 3}
    cases = {"prepared for a llama of 3 layers": (deeper, "exact"), "rounded": (config, "fast")}
    with closing(Engine.load(host, OPTIONS)) as engine:
        for reason, (other, precision) in cases.items():
            ready = prepare_adapter(sound, other, tmp_path / precision, precision=precision)
            with pytest.raises(SagetextError, match=reason):
                engine.add_adapter("any", ready.folder)


def test_no_size_reaches_the_kernels_unchecked(base, host, sound, tmp_path):
    ready = prepare_adapter(sound, read_config(base), tmp_path / "out", precision="exact").load()
    name, update = ready.popitem()
    misfits = [
        {name: update._replace(outputs=update.outputs + 1)},
        {name: update._replace(down=update.down[:, 1:])},
        {"layers.2.mlp.up_proj": update},
    ]
    with closing(TunedRunner(host, "exact", OPTIONS)) as runner:
        for updates in misfits:
            with pytest.raises(SagetextError, match="sizes are not those"):
                runner.take_adapter(updates)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (DATA, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        (MANIFEST, lambda data: data.replace(b"2.0]", b"3.0]", 1)),
    ],
)
def test_damage_fails_only_that_adapters_requests(host, prepared, tmp_path, name, damage):
    damaged = shutil.copytree(prepared, tmp_path / "damaged")
    (damaged / name).write_bytes(damage((damaged / name).read_bytes()))
    with closing(Engine.load(host, OPTIONS)) as engine:
        engine.add_adapter("damaged", damaged)
        engine.add_adapter("sound", prepared)
        with pytest.raises(EngineError, match="has changed since it was written"):
            engine.generate(ask(engine, [1], 1, adapter="damaged"))
        assert engine.generate(ask(engine, [1], 1, adapter="sound"))


def test_a_short_file_or_a_later_format_is_refused_at_the_start(host, prepared):
    with closing(Engine.load(host, OPTIONS)) as engine:
        (prepared / DATA).write_bytes((prepared / DATA).read_bytes()[:-4])
        with pytest.raises(SagetextError, match="has changed since"):
            engine.add_adapter("any", prepared)
        edit_json(prepared / MANIFEST, format=2)
        with pytest.raises(SagetextError, match="prepared in format 2"):
            engine.add_adapter("any", prepared)


@pytest.mark.parametrize("runner", ["tuned", "torch"])
def test_the_cache_leaves_the_reserved_memory(base, tmp_path, runner):
    ready = prepare_model(check_folder(base), tmp_path / "out", precision="exact", runner=runner)
    with pytest.raises(SagetextError, match="an instance type with more memory"):
        Engine.load(ready.folder, EngineOptions(threads=1, reserved_bytes=1 << 50))
