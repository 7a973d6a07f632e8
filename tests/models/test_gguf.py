"""GGUF files from the gguf package's writer. tests/system/test_gguf_tools.py has llama.cpp's."""

import json
import re
import shutil
import struct

import gguf
import numpy as np
import pytest

from sagetext.contract.errors import SagetextError
from sagetext.engine.torch.model import load_expanded_gguf
from sagetext.engine.tuned.gguf_checkpoint import unpack_blocks
from sagetext.infra.image.context import BuildContext
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import fingerprint
from sagetext.models.generation_config import SavedDefaults
from sagetext.models.gguf.header import BLOCK_TYPES
from sagetext.models.sources.address import FolderSource, HubSource, S3Source, parse_source
from sagetext.models.sources.pins import current_pin
from sagetext.models.sources.s3 import gguf_facts
from sagetext.models.tokenizing.tokenizer import chat_template, load_tokenizer, needs_transformers
from sagetext.settings.deployable import check_deployable
from sagetext.settings.file import load_settings
from tests.engine.test_families import LLAMA3
from tests.fixtures.gguf_files import (
    TEMPLATE,
    encoded,
    open_gguf,
    relative_error,
    served_logits,
    write_gguf,
)
from tests.fixtures.models import SMALL_END, make_adapter, make_small, pack, small_model
from tests.models.test_archive import s3  # noqa: F401

pytestmark = pytest.mark.usefixtures("one_torch_thread")

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}
MIXED = {"attn_q": "Q4_K", "attn_k": "Q5_K", "attn_v": "Q6_K", "ffn_gate": "Q4_0", "ffn_up": "Q5_0"}
MIXED |= {"token_embd": "Q4_K", "output": "Q6_K"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", kind="Q8_0")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """The first of three parts."""
    path = tmp_path_factory.mktemp("split") / "tiny-Q8_0.gguf"
    return write_gguf(path, kind="Q8_0", split_max_tensors=8)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_hold_the_numbers_that_the_gguf_package_decodes(kind):
    rows = encoded(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32), kind)
    expected = gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[kind])
    assert np.array_equal(unpack_blocks(kind, rows).dequantized(), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_parameters": dict(LLAMA3), "attention_bias": True}),
        ("gemma3_text", {"sliding_window_pattern": 6, "query_pre_attn_scalar": 24}),
        ("gpt2", {}),
    ],
)
def test_what_the_converter_did_is_undone(tmp_path, family, options):
    model, extra = small_model(family, **options), {}
    if family == "llama":
        plain = LLAMA3["rope_theta"] ** -(np.arange(0, 16, 2, dtype=np.float32) / 16)
        extra["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    files = open_gguf(write_gguf(tmp_path / "a.gguf", model, tensors=extra))
    _, logits = served_logits(files, tmp_path / "out")
    assert relative_error(logits, model) < 1e-5
    assert relative_error(logits, load_expanded_gguf(files)) < 1e-5


def test_quantized_weights_are_served_as_they_are_whatever_the_precision(tmp_path):
    model = small_model("llama", **WIDE)
    path = write_gguf(tmp_path / "a.gguf", model, lambda key: MIXED.get(key.split(".")[-2], "Q8_0"))
    files = open_gguf(path)
    (prepared, logits), (_, again) = (
        served_logits(files, tmp_path / precision, precision) for precision in ("exact", "small")
    )
    assert prepared.precision == "fast" and np.array_equal(logits, again)
    # All that is left is the rounding of the activations.
    assert relative_error(logits, load_expanded_gguf(files)) < 0.02
    assert weight_bytes(prepared.folder) < 1.15 * files.gguf.weight_bytes


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_16_bit_weights_are_not_quantized(tmp_path, kind):
    files = open_gguf(write_gguf(tmp_path / "a.gguf", small_model("llama", **WIDE), kind))
    prepared, logits = served_logits(files, tmp_path / "out", "fast")
    assert prepared.precision == "exact"
    assert relative_error(logits, load_expanded_gguf(files)) < 1e-5
    assert weight_bytes(prepared.folder) < 1.15 * files.gguf.weight_bytes


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".data", ".npy"))


def test_the_tokenizer_template_end_tokens_and_defaults_come_from_the_header(tmp_path):
    metadata = {
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.eos_token_id": 5,
        "general.sampling.temp": 0.6,
    }
    folder = open_gguf(write_gguf(tmp_path / "a.gguf", metadata=metadata)).folder
    assert not needs_transformers(folder) and chat_template(folder) == TEMPLATE
    text = "It's 20 °C  here.\n\n<|endoftext|>WE'LL see"
    expected = load_tokenizer(make_small(tmp_path / "original")).encode(text).ids
    assert load_tokenizer(folder).encode(text).ids == [SMALL_END, *expected]
    saved = json.loads((folder / "generation_config.json").read_bytes())
    assert saved["eos_token_id"] == [5, SMALL_END]
    assert SavedDefaults.read(folder).applied == {"temperature": 0.6}


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"<unk>": 2, "<s>": 3, "<0xC3>": 6, "<0xA9>": 6}
    pieces |= dict.fromkeys(("▁", "a", "b", "▁a", "ab"), 1) | {"[PAD9]": 5}
    fields = {"model": "llama", "tokens": list(pieces), "token_type": list(pieces.values())}
    fields |= {"scores": [0.0] * 7 + [-2.0, -1.0, 0.0], "bos_token_id": 1, "merges": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    tokenizer = load_tokenizer(open_gguf(write_gguf(tmp_path / "a.gguf", metadata=metadata)).folder)
    encoding = tokenizer.encode("ab aé")
    assert encoding.tokens == ["<s>", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "ab aé"
    assert tokenizer.get_vocab_size() == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "Q4_1"}, "tensors of the type Q4_1, and sagetext reads F32, F16, BF16, Q8_0"),
        ({"metadata": {"general.architecture": "mamba"}}, "of the architecture 'mamba'"),
        ({"metadata": {"general.type": "adapter"}}, "is an adapter in GGUF"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count = 8"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "partial_rotary_factor = 0.5"),
        ({"metadata": {"llama.block_count": "two"}}, "its llama.block_count is 'two'"),
        ({"metadata": {"tokenizer.ggml.pre": "chameleon"}}, "the pre-tokenizer 'chameleon'"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "no tokenizer.ggml.pre"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "a tokenizer of the kind 'rwkv'"),
        ({"metadata": {"tokenizer.ggml.merges": None}}, "The tokenizer in .* is damaged"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "it has no blk.1.ffn_up.weight"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4, "f")}}, "'blk.0.attn_sinks.weight'"),
        ({"tensors": {"blk.0.attn_v.bias": np.ones(32, "f")}}, "the tensor 'blk.0.attn_v.bias'"),
        ({"endianess": gguf.GGUFEndian.BIG}, "for big-endian machines"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(SagetextError, match=message) as error:
        open_gguf(write_gguf(tmp_path / "mine.gguf", **options))
    assert str(tmp_path / "mine.gguf") in str(error.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated or damaged"),
        (lambda data: data[:5000], "truncated or damaged"),
        (lambda data: data[:-100], "is truncated: it has"),
        (lambda data: data[:24] + struct.pack("<Q", 1 << 60) + data[32:], "truncated or damaged"),
        (lambda data: b"<!doctype html>", "does not start as a GGUF file does"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(original, tmp_path, damage, message):
    (tmp_path / "a.gguf").write_bytes(damage(original.read_bytes()))
    with pytest.raises(SagetextError, match=message):
        open_gguf(tmp_path / "a.gguf")


def test_a_file_is_the_same_model_wherever_it_lies(original, tmp_path):
    folder = tmp_path / "my models"
    folder.mkdir()
    (folder / "Other Name.GGUF").symlink_to(shutil.copy(original, tmp_path / "blob"))
    (folder / "mmproj-F16.gguf").touch()
    shutil.copytree(folder, tmp_path / "copy")
    pack(tmp_path / "copy", tmp_path / "model.tar.gz")
    for name in ("my models/Other Name.GGUF", "my models", "model.tar.gz"):
        files = fetch_model(parse_source(name, tmp_path))
        assert fingerprint(files) == fingerprint(open_gguf(original))
    shutil.copy(original, folder)
    with pytest.raises(SagetextError, match=r"several under it: Other Name\.GGUF, tiny-Q8_0\.gguf"):
        open_gguf(folder)
    make_small(folder / "checkpoint")
    assert open_gguf(folder).gguf is None


def test_a_split_model_opens_by_any_part_and_needs_them_all(original, split, tmp_path):
    folder = shutil.copytree(split.parent, tmp_path / "parts")
    first, second, third = sorted(folder.iterdir())
    whole = served_logits(open_gguf(original), tmp_path / "whole")[1]
    assert np.array_equal(served_logits(open_gguf(second), tmp_path / "out")[1], whole)
    third.unlink()
    with pytest.raises(SagetextError, match=r"00003-of-00003\.gguf does not exist"):
        open_gguf(first)
    with pytest.raises(SagetextError, match="is one of 3 parts"):
        open_gguf(first.rename(folder / "renamed.gguf"))


@pytest.mark.parametrize(
    ("text", "variant", "revision"),
    [
        ("me/model:Q4_K_M", "Q4_K_M", None),
        ("hf.co/me/model:q8_0@v2", "q8_0", "v2"),
        ("me/model@refs/pr/1:Q8_0", "Q8_0", "refs/pr/1"),
        ("me/model:big/a-F16.gguf", "big/a-F16.gguf", None),
        ("https://huggingface.co/me/model/blob/main/a.Q6_K.gguf", "a.Q6_K.gguf", "main"),
    ],
)
def test_hub_addresses(tmp_path, text, variant, revision):
    source = parse_source(text, tmp_path)
    assert source == HubSource("me/model", revision, variant)
    assert parse_source(str(source), tmp_path) == source


@pytest.mark.parametrize("parts", [1, 3])
def test_a_file_in_s3(original, split, parts, s3, empty_cache, tmp_path):  # noqa: F811
    first = original if parts == 1 else split
    source = parse_source(f"s3://models-plain/{parts}/{first.name}", tmp_path)
    expected = open_gguf(first)
    for path in expected.weights:
        s3.upload_file(str(path), "models-plain", f"{parts}/{path.name}")
    pin = current_pin(source, s3)
    s3.put_object(Bucket="models-plain", Key=f"{parts}/tiny-Q4_0.gguf", Body=b"another")
    assert current_pin(source, s3) == pin
    assert gguf_facts(source, s3) == expected.gguf
    assert fingerprint(fetch_model(source, s3_client=s3)) == fingerprint(expected)
    with pytest.raises(SagetextError, match=f"Set model to one of: .*{source}"):
        fetch_model(S3Source("models-plain", f"{parts}/"), s3_client=s3)
    s3.put_object(Bucket="models-plain", Key=f"{parts}/{expected.weights[-1].name}", Body=b"new")
    assert current_pin(source, s3) != pin
    context = BuildContext()
    context.add_model(source)
    (download,) = context.s3_downloads()
    if parts == 1:
        assert context.plan["source"] == "./inputs/model.gguf"
    else:
        assert source.policy_resource == "models-plain/3/tiny-Q8_0-0000*"
        assert all(re.fullmatch(download["names"], path.name) for path in expected.weights)
        assert not re.fullmatch(download["names"], "tiny-Q4_0.gguf")


def test_a_build_finds_the_model_that_synthesis_gave_it(split, tmp_path):
    context = BuildContext(files={})
    files = context.add_model(FolderSource(split))
    for name, content in context.files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if type(content) is bytes else content.read_bytes())
    built = fetch_model(parse_source(context.plan["source"], tmp_path))
    assert (fingerprint(built), built.config) == (fingerprint(files), files.config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('instance_type = "ml.g5.xlarge"', "A GGUF file is served on a CPU"),
        ('backend = "huggingface"', "Only sagetext's own engine serves a GGUF file"),
    ],
)
def test_what_cannot_run_it_is_refused(tmp_path, settings, message):
    (tmp_path / "sagetext.toml").write_text(f'model = "me/model:Q4_K_M"\n{settings}')
    with pytest.raises(SagetextError, match=message):
        check_deployable(load_settings(tmp_path / "sagetext.toml"))


def test_it_is_neither_a_classifier_nor_an_adapters_base(original, tmp_path):
    with pytest.raises(SagetextError, match="only generates"):
        fetch_model(FolderSource(original), "text-classification")
    make_adapter(tmp_path / "lora", make_small(tmp_path / "base", "llama"))
    with pytest.raises(SagetextError, match=r"is a GGUF file.*set base_model"):
        fetch_model(parse_source("lora", tmp_path, str(original)))
