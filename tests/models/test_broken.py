"""Each broken folder is refused in one line that gives the cause and the fix."""

import json
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import pytest

from sagetext.contract.errors import SagetextError
from sagetext.engine.prepare import prepare_model
from sagetext.models.folder import check_folder
from sagetext.models.formats.checkpoint import read_checkpoint
from sagetext.models.formats.weights import Weights
from tests.fixtures.models import (
    DIALOGUE_IDS,
    edit_json,
    edit_weights,
    make_convai,
    make_small_convai,
    save_as_bin,
    write_json,
)

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:248dfc39\nsize 548105171\n"
LEGACY = {"_use_new_zipfile_serialization": False}


def refusal(path, task="text-generation"):
    with pytest.raises(SagetextError) as error:
        check_folder(path, task)
    assert "\n" not in str(error.value)
    return str(error.value)


def write(name, text):
    return lambda folder: (folder / name).write_text(text, encoding="utf-8")


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def halve(name):
    def change(folder):
        data = (folder / name).read_bytes()
        (folder / name).write_bytes(data[: len(data) // 2])

    return change


def cut_merges(folder):
    lines = (folder / "merges.txt").read_bytes().splitlines(keepends=True)
    (folder / "merges.txt").write_bytes(b"".join(lines[:-1]))


def index(shard):
    listing = json.dumps({"weight_map": {"wte.weight": shard}})
    return [remove("model.safetensors"), write("model.safetensors.index.json", listing)]


BROKEN = [
    ([remove("vocab.json", "merges.txt")], "has no tokenizer. Add the one"),
    ([remove("merges.txt")], "has vocab.json but no merges.txt"),
    ([remove("vocab.json"), write("tokenizer.model", "")], "has no tokenizer.json"),
    ([write("tokenizer.json", '{"model": ')], "Save it again with tokenizer.save_pretrained"),
    ([write("tokenizer.json", LFS_POINTER)], "tokenizer.json is a Git LFS pointer"),
    ([write("added_tokens.json", '{"<x>": 1005}')], "listed as token 1005, but would be 1000"),
    ([remove("config.json")], "has weights but no config.json"),
    ([halve("config.json")], "config.json is not valid JSON"),
    ([write("config.json", "[]")], "must hold a JSON object"),
    ([write("config.json", "{}")], "has no model_type"),
    ([write("model_args.json", "{")], "model_args.json is not valid JSON"),
    ([configure(n_layer=3)], "says n_layer = 3, but the weights have 2"),
    ([configure(n_head="4")], "n_head must be a whole number"),
    ([configure(vocab_size=900)], "says vocab_size = 900, but the weights have 1000"),
    ([configure(tie_word_embeddings=False)], "have no lm_head.weight"),
    ([configure(quantization_config={"bits": 4})], "holds quantized weights"),
    ([configure(auto_map={"AutoModelForCausalLM": "mine.Model"})], "never runs code"),
    ([configure(architectures=["GPT2ForSequenceClassification"])], '"text-classification"'),
    ([configure(architectures=["BertForMaskedLM"])], "which does not generate text"),
    ([configure(n_positions=None)], "config.json: n_positions must be a whole number, not None"),
    ([configure(layer_norm_epsilon="1e-5")], "config.json: layer_norm_epsilon must be a number"),
    ([configure(text_config="gpt2")], "config.json: text_config must be a JSON object"),
    ([write("vocab.json", "{}")], "vocab.json is empty"),
    ([write("merges.txt", "")], "vocab.json holds tokens that no merge makes, such as 'Ġt'"),
    ([cut_merges], "merges.txt is empty or cut short"),
    ([remove("model.safetensors")], "has no model.safetensors or pytorch_model.bin"),
    ([write("model.safetensors", LFS_POINTER)], "run: git lfs pull"),
    ([write("model.safetensors", "")], "is truncated or damaged"),
    ([write("model.safetensors", "<!doctype html><title>Sign in</title>")], "or damaged"),
    ([halve("model.safetensors")], "model.safetensors is truncated: it has"),
    ([save_as_bin, write("pytorch_model.bin", LFS_POINTER)], "is a Git LFS pointer"),
    ([save_as_bin, halve("pytorch_model.bin")], "pytorch_model.bin is truncated or damaged"),
    ([lambda f: save_as_bin(f, **LEGACY), halve("pytorch_model.bin")], "is truncated: it has"),
    ([lambda f: save_as_bin(f, lambda t: {"state_dict": t})], "is not a table of weights"),
    (index("model-00002-of-00002.safetensors"), "lacks model-00002-of-00002.safetensors"),
    (index("../other.safetensors"), "is not a weights file beside it"),
    ([write("adapter_config.json", "{}")], "already merged into them, delete adapter_config.json"),
    ([write("adapter_config.json", "{}"), remove("model.safetensors")], "not a whole model"),
]


@pytest.mark.parametrize(("changes", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_each_fault_gets_its_message(small_folder, changes, message):
    for change in changes:
        change(small_folder)
    assert message in refusal(small_folder)


@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize(
    ("best", "suggested", "reason"),
    [(None, "checkpoint-10", "the last"), ("/opt/ml/checkpoint-2", "checkpoint-2", "the best")],
)
def test_a_trainers_checkpoints_are_listed_by_step(
    small_folder, tmp_path, adapters, best, suggested, reason
):
    if adapters:
        (small_folder / "model.safetensors").rename(small_folder / "adapter_model.safetensors")
        write_json(small_folder / "adapter_config.json", {})
    write_json(small_folder / "trainer_state.json", {"best_model_checkpoint": best})
    for name in ("checkpoint-2", "checkpoint-10"):
        shutil.copytree(small_folder, tmp_path / "run" / name)
    message = refusal(tmp_path / "run")
    assert "checkpoint-2, checkpoint-10. Set model to one" in message
    assert f"such as {tmp_path / 'run' / suggested}, which is {reason}" in message


def test_a_missing_folder_and_a_file_in_its_place(small_folder):
    assert "does not exist" in refusal(small_folder / "gone")
    assert "is a file. Name the folder" in refusal(small_folder / "model.safetensors")


def test_a_generator_is_not_a_classifier(small_folder):
    assert "does not classify text" in refusal(small_folder, "text-classification")


def test_a_dialogue_models_defaults_are_checked(tmp_path):
    write_json(make_small_convai(tmp_path) / "model_args.json", {"top_k": None, "top_p": "high"})
    assert "top_p must be a number from 0 up, not 'high'" in refusal(tmp_path)


def test_five_added_tokens_need_five_more_rows(tmp_path, tiny_folder):
    message = refusal(make_convai(tmp_path, vocab_size=50257))
    assert "50,262 tokens" in message
    assert "50,257 embedding rows" in message
    files = check_folder(tiny_folder("convai"))
    assert files.dialogue
    assert len(Weights(files)["wte.weight"]) == max(DIALOGUE_IDS.values()) + 1
    assert not any("multiple_choice_head" in name for name in Weights(files))


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["1-gpu/config.ini", "1-gpu/model.wpe.bin"], "a FasterTransformer checkpoint"),
        (["config.ini", "model.wte.bin"], "a FasterTransformer checkpoint"),
        (["config.json", "tf_model.h5"], "a TensorFlow or Flax checkpoint"),
        (["hparams.json", "model-1000.data-00000-of-00001"], "a TensorFlow or Flax checkpoint"),
    ],
)
def test_other_formats_get_advice_on_converting(tmp_path, names, kind):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert kind in refusal(tmp_path)
    assert "Hugging Face format" in refusal(tmp_path)


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_code_in_a_bin_is_never_run(small_folder, tmp_path, options):
    marker = tmp_path / "ran"
    save_as_bin(small_folder, lambda tensors: tensors | {"extra": RunsCode(marker)}, **options)
    assert "holds more than weights" in refusal(small_folder)
    assert not marker.exists()


@pytest.mark.parametrize("options", [None, {}, LEGACY])
def test_a_damaged_header_never_gives_a_traceback(small_folder, options):
    if options is not None:
        save_as_bin(small_folder, **options)
    (path,) = check_folder(small_folder).weights
    original, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(100):
        data = bytearray(original)
        data[chance.randrange(2000)] = chance.randrange(256)
        path.write_bytes(data)
        try:
            read_checkpoint([path])
        except SagetextError:
            refused += 1
    assert refused > 50


def test_a_missing_tensor_is_named(small_folder, tmp_path):
    edit_weights(small_folder, lambda t: {n: v for n, v in t.items() if "ln_f.bias" not in n})
    files = check_folder(small_folder)
    assert Weights(files).get("ln_f.bias") is None
    with pytest.raises(SagetextError, match=r"^The weights have no ln_f\.bias"):
        prepare_model(files, tmp_path / "prepared", precision="exact")


def test_a_3_gb_file_is_checked_without_reading_it(small_folder):
    rows, width = 1000, 750_000
    size = rows * width * 4
    entry = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, size]}
    header = json.dumps({"embed_in.weight": entry}).encode()
    with (small_folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    write_json(small_folder / "config.json", {"model_type": "gptj"})
    tracemalloc.start()
    try:
        assert check_folder(small_folder).parameters == rows * width
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
        (small_folder / "model.safetensors").unlink()
