"""Embedders, rerankers and classifiers give what sentence-transformers and transformers give."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from sagetext.contract.errors import ApiError, SagetextError
from sagetext.engine.encoder import calibration, cores, tuned
from sagetext.engine.encoder.rounding import round_weights
from sagetext.engine.kernels import processors
from sagetext.engine.tuned.architecture import Linear
from sagetext.models.checksums import seal
from sagetext.models.sources.address import FolderSource
from sagetext.server.baking import bake
from sagetext.server.options import ServerOptions
from tests.fixtures import retrieval
from tests.fixtures.encoders import (
    MAX_TOKENS,
    TEXTS,
    TUNED,
    loaded,
    make_embedder,
    make_encoder,
    vectors,
    with_dense,
)
from tests.fixtures.hub import SENTIMENT, hub_folder
from tests.fixtures.models import edit_json, edit_weights, save_as_bin, write_json
from tests.fixtures.retrieval import reference_embedder, reference_reranker
from tests.fixtures.tools import ROOT

pytestmark = pytest.mark.usefixtures("one_torch_thread")
CLASSIFICATION = "text-classification"
PROMPTS = {"query": "Question: ", "passage": "the text "}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=0)


def scores(folder, query, documents, **options):
    with loaded(folder, "rerank", **options) as model:
        return model.activate(model.logits(model.tokenize(query, documents, truncate="right")))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("e") / "model", later=with_dense, prompts=PROMPTS)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize("family", [*TUNED, "electra"])
def test_each_familys_vectors(tmp_path, family):
    folder = make_embedder(tmp_path / "model", family)
    assert_close(vectors(folder), reference_embedder(folder).encode(TEXTS))


@pytest.mark.parametrize("family", [*TUNED, "electra"])
def test_each_familys_scores(tmp_path, family):
    folder = make_encoder(tmp_path, family, labels=1)
    for query in ("Which ferry?", TEXTS[4][:500]):
        documents = [text for text in TEXTS if text]
        expected = reference_reranker(folder).predict([(query, text) for text in documents])
        assert_close(scores(folder, query, documents), expected)


@pytest.mark.parametrize(
    ("family", "labels", "problem"),
    [
        ("bert", 3, "multi_label_classification"),
        ("roberta", 3, None),
        ("xlm-roberta", 1, None),
        ("distilbert", 2, "regression"),
    ],
)
def test_each_familys_labels(tmp_path, family, labels, problem):
    from transformers import pipeline

    folder = make_encoder(tmp_path, family, labels=labels, problem_type=problem)
    expected = pipeline(CLASSIFICATION, str(folder))(TEXTS[:4])
    with loaded(folder, CLASSIFICATION) as model:
        predictions = model.classify(model.tokenize(TEXTS[:4]))
        assert predictions == [pytest.approx(each, abs=2e-5) for each in expected]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_later_step(tmp_path, include_prompt):
    import torch

    def later(modules, width):
        return [
            modules.Dense(width, width, activation_function=torch.nn.GELU(), use_residual=True),
            modules.Dropout(),
            modules.LayerNorm(width),
            modules.Dense(width, 20, bias=False, activation_function=None, use_residual=True),
        ]

    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    pooling = {"pooling_mode": modes, "include_prompt": include_prompt}
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 16}
    folder = make_embedder(tmp_path / "model", pooling=pooling, later=later, **settings)
    reference = reference_embedder(folder)
    assert_close(vectors(folder), reference.encode(TEXTS))
    expected = reference.encode(TEXTS, prompt_name="passage")
    assert_close(vectors(folder, prompt_name="document"), expected)


def test_shortened_vectors_keep_unit_length(folder):
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=8)
    expected = reference_embedder(folder).encode(TEXTS, normalize_embeddings=True)
    assert_close(vectors(folder), expected)


def test_an_old_save(tmp_path):
    folder = make_embedder(tmp_path / "model", "roberta", later=with_dense)
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 72} | flags)
    options = {"max_seq_length": 9, "do_lower_case": True}
    write_json(folder / "sentence_bert_config.json", options)
    (folder / "0_Transformer").mkdir()
    for file in folder.glob("*.*"):
        if file.name not in ("modules.json", "config_sentence_transformers.json"):
            file.rename(folder / "0_Transformer" / file.name)
    save_as_bin(folder / "0_Transformer")
    steps = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(("Transformer", "Pooling"))
    ]
    write_json(folder / "modules.json", steps)
    bake(FolderSource(folder), tmp_path / "baked", ServerOptions(task="embedding"))
    assert_close(vectors(tmp_path / "baked"), reference_embedder(folder).encode(TEXTS))


@pytest.mark.parametrize(
    ("family", "options"),
    [("bert", {"hidden_act": "relu"}), ("llama", {}), ("t5", {"d_ff": 100, "d_kv": 8})],
)
def test_other_bodies(tmp_path, family, options):
    folder = make_embedder(tmp_path / "model", family, body=options)
    assert_close(vectors(folder), reference_embedder(folder).encode(TEXTS))


def test_a_plain_checkpoint_is_averaged(tmp_path):
    folder = make_encoder(tmp_path)
    assert_close(vectors(folder), reference_embedder(folder).encode(TEXTS))


def test_a_cross_encoders_saved_activation_and_prompt(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 21}
    plain = str(make_encoder(tmp_path / "plain", labels=1))
    model = CrossEncoder(plain, activation_fn=torch.nn.Tanh(), **settings)
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    expected = reference_reranker(folder).predict([("Which?", text) for text in TEXTS[3:]])
    assert_close(scores(folder, "Which?", TEXTS[3:]), expected)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_neither_neighbours_nor_threads_nor_the_size_of_a_run_change_a_bit(
    original, tmp_path, monkeypatch, precision
):
    bake(FolderSource(original), tmp_path, ServerOptions(task="embedding", precision=precision))
    together = vectors(tmp_path, TEXTS * 9, threads=3)
    monkeypatch.setattr(tuned, "_MOST_ROWS", 16)
    with loaded(tmp_path, threads=1) as model:
        alone = [model.embed(model.tokenize([text], truncate="right"))[0] for text in TEXTS]
        assert model.precision == precision
    np.testing.assert_array_equal(together, alone * 9)


@pytest.mark.parametrize("name", [each.name for each in processors.usable()])
def test_each_processors_code(original, monkeypatch, name):
    monkeypatch.setenv(processors.VARIABLE, name)
    expected = reference_embedder(original).encode(TEXTS)
    assert_close(vectors(original), expected)
    assert 1e-4 < abs(vectors(original, precision="fast") - expected).max() < 0.03


def test_no_sum_in_16_bits_can_overflow():
    weight = np.random.default_rng(0).normal(1, 0.3, (64, 96)).astype(np.float32)
    weight[:, ::2] *= -1
    seen = np.array([np.zeros(64), np.ones(64)], np.float32)
    levels = round_weights(Linear(weight, np.zeros(96, np.float32)), seen).weights.astype(int)
    sums = levels.reshape(3, -1, 4, 32, 2, 2).sum(axis=(2, 5))
    assert 32000 < abs(sums).max() * 255 <= 32767


def test_a_model_that_rounding_would_harm_stays_exact(original, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "LEAST_COSINE", 0.9999999)
    options, lines = ServerOptions(task="embedding", precision="fast"), []
    bake(FolderSource(original), tmp_path, options, lines.append)
    assert "runs as exact" in lines[-1]
    np.testing.assert_array_equal(vectors(tmp_path, precision="fast"), vectors(original))


def test_small_is_refused(original):
    with pytest.raises(SagetextError, match='Set precision = "fast"'):
        vectors(original, precision="small")


def test_what_is_too_long_is_refused_or_cut(original):
    with loaded(original, "embedding") as model:
        assert len(model.tokenize(["a " * (MAX_TOKENS - 2)])[0]) == model.max_tokens == MAX_TOKENS
        for text, size in (("a " * (MAX_TOKENS - 1), "71 tokens"), ("a " * 9000, "18000 char")):
            with pytest.raises(ApiError, match=rf"`input\[1\]` has {size}") as refused:
                model.tokenize(["a", text])
            assert refused.value.code == "context_length_exceeded"
        (prompt,) = model.tokenize([""], prompt_name="query")
        kept = "b " * (MAX_TOKENS - len(prompt))
        cut = model.tokenize(["a " * 9000 + kept], prompt_name="query", truncate="left")
        assert cut == model.tokenize([kept], prompt_name="query")
        with pytest.raises(ApiError, match="query"):
            model.tokenize(["a"], prompt_name="querry")
    with loaded(original, "embedding", max_prompt_tokens=10) as model:
        assert model.max_tokens == 10


def test_a_pair_that_is_too_long(tmp_path):
    with loaded(make_encoder(tmp_path, labels=1), "rerank") as model:
        with pytest.raises(ApiError, match=r"`documents\[0\]` has 71 tokens with the query"):
            model.tokenize("a", ["b " * 67])
        with pytest.raises(ApiError, match="`query` has 71 tokens"):
            model.tokenize("a " * 68, ["b"])
        cut = model.tokenize("a", ["b " * 9000], max_document_tokens=3)
        assert cut == model.tokenize("a", ["b b b"])


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_a_missing_head_is_not_made_up(tmp_path, family):
    folder = make_encoder(tmp_path, family, labels=1)
    edit_weights(folder, lambda saved: {k: v for k, v in saved.items() if "classifier" not in k})
    with pytest.raises(SagetextError, match="have no classifier"):
        scores(folder, "a", ["b"])


@pytest.mark.parametrize(
    "change", [{"intermediate_size": 200}, {"max_position_embeddings": 99}, {"vocab_size": 100}]
)
def test_a_config_cannot_lead_outside_the_arrays(folder, change):
    edit_json(folder / "config.json", **change)
    with pytest.raises(SagetextError, match=r"of shape|embedding rows"):
        vectors(folder)


def test_a_prepared_folder_is_checked(original, tmp_path):
    bake(FolderSource(original), tmp_path, ServerOptions(task="embedding"))
    edit_json(tmp_path / "sagetext-encoder.json", version=2)
    with pytest.raises(SagetextError, match="has changed since"):
        vectors(tmp_path)
    seal(tmp_path)
    with pytest.raises(SagetextError, match="a later version"):
        vectors(tmp_path)


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_an_encoder_rests_only_while_something_generates(tmp_path, monkeypatch, family):
    rests = []
    monkeypatch.setattr(cores, "_TURN_SECONDS", 0)
    monkeypatch.setattr(cores, "_PAUSE_SECONDS", -1)
    with loaded(make_encoder(tmp_path, family), "embedding") as model:
        monkeypatch.setattr(cores, "sleep", rests.append)
        model.embed(model.tokenize(["a"]))
        assert not rests
        with cores.generating():
            model.embed(model.tokenize(["a"]))
    assert len(rests) >= 6


def test_real_models():
    folder = retrieval.fetched(retrieval.EMBEDDER, "embedding")
    texts = [*retrieval.TEXTS, retrieval.LONG]
    assert_close(vectors(folder, texts), reference_embedder(folder).encode(texts))
    folder = retrieval.fetched(retrieval.RERANKER, "rerank")
    expected = reference_reranker(folder).predict([(retrieval.QUERY, text) for text in texts])
    assert_close(scores(folder, retrieval.QUERY, texts), expected)


@pytest.mark.slow
def test_a_real_model_in_8_bits():
    folder = retrieval.fetched(retrieval.EMBEDDER, "embedding")
    texts = [*retrieval.TEXTS, retrieval.LONG, *TEXTS]
    cosines = (vectors(folder, texts, precision="fast") * vectors(folder, texts)).sum(axis=1)
    assert 0.99 < cosines.min() < 0.9999


def test_a_released_classifier_opens_with_neither_torch_nor_transformers(tmp_path):
    """Releases prepared the checkpoint's own files, a mark and checksums."""
    from transformers import pipeline

    for file in hub_folder(SENTIMENT).iterdir():
        (tmp_path / file.name).symlink_to(file.resolve())
    (tmp_path / "sagetext-classifier").touch()
    seal(tmp_path)
    program = (
        "import sys, json, pathlib; sys.modules.update(torch=None, transformers=None)\n"
        "from sagetext.server.loading import ServerOptions, load_model\n"
        "model = load_model(pathlib.Path(sys.argv[1]), ServerOptions(precision='fast'))\n"
        "print(json.dumps([model.precision, model.classify(model.tokenize(sys.argv[2:]))]))"
    )
    texts = ["I really enjoyed this", "It was long."]
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path, *texts], cwd=ROOT)
    expected = pipeline(CLASSIFICATION, str(tmp_path))(texts)
    assert json.loads(output) == ["exact", [pytest.approx(each, abs=2e-5) for each in expected]]
