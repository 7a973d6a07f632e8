"""Every option of the tuned families is implemented, or else sends the model to torch."""

import copy
import dataclasses
import json
from contextlib import closing

import pytest
import torch
import transformers

from sagetext.contract.errors import SagetextError
from sagetext.engine.engine import Engine
from sagetext.engine.prepare import prepare_model
from sagetext.engine.requests import EngineOptions
from sagetext.engine.tuned.runner import TunedRunner
from sagetext.models.families import FAMILIES
from sagetext.models.folder import check_folder
from sagetext.models.tokenizing.tokenizer import read_tokenizer
from sagetext.sizing.dimensions import Dimensions
from tests.engine.calls import ask, assert_greedy, ids_of, together
from tests.engine.test_torch_runner import SLOTS, check_random_schedule
from tests.fixtures.models import edit_json, make_small, small_model

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
HALF = {"partial_rotary_factor": 0.5}
BY_KIND = {"full_attention": LINEAR, "sliding_attention": PLAIN}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5}
SLIDING_FIRST = ["sliding_attention", "full_attention"]
OTHERWISE = {
    "num_key_value_heads": 1,
    "rms_norm_eps": 0.1,
    "tie_word_embeddings": True,
    "rope_parameters": LINEAR,
}
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("gpt2", {"scale_attn_weights": False, "n_inner": 80, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("gpt2", {"tie_word_embeddings": False, "hidden_size": 72, "num_attention_heads": 3}),
    *(
        ("gpt2", {"activation_function": name})
        for name in FAMILIES["gpt2"].options["activation_function"][1:]
    ),
    ("gpt_neo", {"attention_types": [[["local"], 2]], "window_size": 3, "intermediate_size": 80}),
    ("gpt_neo", {"activation_function": "relu", "layer_norm_epsilon": 0.1}),
    ("gpt_neo", {"tie_word_embeddings": False}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1, "head_dim": 32}),
    ("llama", {"num_key_value_heads": 1, "hidden_act": "gelu", "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LLAMA3, "pretraining_tp": 2}),
    ("llama", {"rope_parameters": LINEAR}),
    ("llama", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}}),
    ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    ("gpt_neox", {"rope_parameters": YARN | HALF | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    (
        "ministral3",
        {
            **OTHERWISE,
            "sliding_window": 5,
            "head_dim": 40,
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 7, "llama_4_scaling_beta": 0.3},
        },
    ),
    ("gemma3_text", {"rope_parameters": BY_KIND | {"full_attention": YARN}}),
    ("gpt_neo", {"hidden_size": 48}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "layer_norm_eps": 0.1}),
    ("gpt_neox", {"rope_parameters": LINEAR | HALF, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": None, "head_dim": 40, **OTHERWISE}),
    (
        "phi3",
        {
            "sliding_window": 5,
            "original_max_position_embeddings": 256,
            **OTHERWISE,
            "rope_parameters": PLAIN | HALF,
        },
    ),
    ("qwen2", {**WINDOWED, "max_window_layers": 1, **OTHERWISE}),
    ("qwen2", {**WINDOWED, "layer_types": SLIDING_FIRST}),
    ("qwen3", {**WINDOWED, "max_window_layers": 1, "attention_bias": True, **OTHERWISE}),
    ("qwen3", {**WINDOWED, "layer_types": SLIDING_FIRST, "head_dim": 40}),
    ("smollm3", {**WINDOWED, "no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
    (
        "smollm3",
        {**WINDOWED, "layer_types": SLIDING_FIRST, "no_rope_layer_interval": 1, **OTHERWISE},
    ),
    (
        "gemma3_text",
        {"query_pre_attn_scalar": 9, "sliding_window": 3, "attention_bias": True, "head_dim": 40},
    ),
    ("gemma3_text", {**OTHERWISE, "layer_types": SLIDING_FIRST, "rope_parameters": BY_KIND}),
]
SIZES = {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"}
# For training, for other heads, or read by the scheduler.
INERT = ("drop", "summary_", "initializer_range", "use_cache", "_token_id", "is_decoder")


def prepared(tmp_path, family, model, **edits):
    folder = make_small(tmp_path / "model", family, model=model)
    # transformers reads only this file for some families.
    read_tokenizer(folder).save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", **edits)
    return prepare_model(check_folder(folder), tmp_path / "out", precision="exact", runner="tuned")


def check_logits(prepared_model, model, **more):
    options = EngineOptions(max_batch_size=SLOTS, threads=1)
    with closing(TunedRunner(prepared_model.folder, "exact", options)) as runner:
        check_random_schedule(model, runner, tolerance=5e-5, **more)


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=str)
def test_any_schedule_gives_transformers_logits(tmp_path, family, options):
    model = small_model(family, **options)
    check_logits(prepared(tmp_path, family, model), model)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_has_no_option_that_is_not_considered(family):
    config = transformers.CONFIG_MAPPING[family]
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    tried = {name for kind, options in VARIANTS if kind == family for name in options}
    sizes = {config.attribute_map.get(name, name) for name in (*SIZES, "max_position_embeddings")}
    own = {field.name for field in dataclasses.fields(config)} - general
    assert len(own) > 10
    left = own - tried - sizes - set(FAMILIES[family].options)
    assert {name for name in left if not any(part in name for part in INERT)} <= {
        # `small_model` always sets it.
        "intermediate_size"
    }


def test_the_older_spelling_of_rotary_options(tmp_path):
    model = small_model("llama", rope_parameters=LINEAR)
    older = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    check_logits(prepared(tmp_path, "llama", model, rope_parameters=None, **older), model)


@pytest.mark.parametrize(
    ("family", "current", "older"),
    [
        ("gpt_neox", PLAIN | HALF, {"rotary_emb_base": 50, "rotary_pct": 0.5}),
        ("phi3", PLAIN | HALF, {"rope_theta": 50.0, **HALF}),
        (
            "gemma3_text",
            BY_KIND,
            {
                "rope_theta": 100.0,
                "rope_scaling": {"rope_type": "linear", "factor": 3.0},
                "rope_local_base_freq": 50.0,
                "layer_types": None,
                "sliding_window_pattern": 2,
            },
        ),
    ],
)
def test_the_older_spellings_of_other_families(tmp_path, family, current, older):
    model = small_model(family, rope_parameters=copy.deepcopy(current))
    check_logits(prepared(tmp_path, family, model, rope_parameters=None, **older), model)


@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith("gpt")])
def test_what_a_config_leaves_out_is_what_transformers_assumes(family):
    config, defaults = transformers.CONFIG_MAPPING[family], FAMILIES[family].defaults
    theirs = {field.name: field.default for field in dataclasses.fields(config)}
    theirs.pop("rope_parameters")
    if family not in ("gemma3_text", "ministral3"):
        theirs["rope_theta"] = config().rope_parameters["rope_theta"]
    shared = theirs.keys() & defaults.keys()
    assert len(shared) > 7
    assert {key: defaults[key] for key in shared} == {key: theirs[key] for key in shared}
    for key in ("num_key_value_heads", "head_dim"):
        assert defaults.get(key) == theirs.get(key)


@pytest.mark.parametrize("family", FAMILIES)
def test_sizing_assumes_the_same(family):
    bare = Dimensions({"model_type": family})
    stated = Dimensions(transformers.CONFIG_MAPPING[family]().to_dict())
    for size in ("layers", "width", "kv_heads", "head_size", "context_length", "parameters"):
        assert getattr(bare, size) == getattr(stated, size), size


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_in_16_bits_and_lose_nothing(tmp_path, dtype):
    model = small_model("llama")
    full = prepared(tmp_path / "full", "llama", model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    half = prepared(tmp_path / "half", "llama", model)
    assert check_folder(tmp_path / "half/model").sixteen_bit
    assert not check_folder(tmp_path / "full/model").sixteen_bit
    for name in ("float.data", "embeddings.npy", "head.npy"):
        assert (half.folder / name).stat().st_size < 0.52 * (full.folder / name).stat().st_size
    check_logits(half, model.float())


def test_speaker_embeddings_are_added(tmp_path):
    model = small_model()
    check_logits(prepared(tmp_path, "gpt2", model), model, typed=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_position_works_beside_a_longer_piece(tmp_path, family):
    model = small_model(family)
    folder = prepared(tmp_path, family, model).folder
    with closing(Engine.load(folder, EngineOptions(threads=1))) as engine:
        full = ask(engine, range(250), 6, ignore_eos=True)
        assert len(ids_of(engine.generate(full)[0])) == 6
        # Its cached prompt leaves one token, which is padded to the neighbour's 30.
        requests = [full, ask(engine, range(300, 330), 20, ignore_eos=True)]
        for request, new in zip(requests, together(engine, requests), strict=True):
            assert_greedy(model, request.prompt_ids, new)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("gpt2", {"activation_function": "mish"}, "activation_function = 'mish'"),
        ("gemma3_text", {"final_logit_softcapping": 3.0}, "final_logit_softcapping = 3.0"),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "rope_type = 'dynamic'"),
    ],
)
def test_an_option_that_is_not_implemented_goes_to_torch(tmp_path, family, options, named):
    model = small_model(family, **options)
    with pytest.raises(SagetextError, match=named):
        prepared(tmp_path, family, model)
    chosen = prepare_model(check_folder(tmp_path / "model"), tmp_path / "out", precision="exact")
    assert json.loads((chosen.folder / "sagetext-model.json").read_bytes())["runner"] == "torch"
    with closing(Engine.load(chosen.folder)) as engine:
        request = ask(engine, range(20), 10, ignore_eos=True)
        assert_greedy(model, request.prompt_ids, ids_of(engine.generate(request)[0]))
