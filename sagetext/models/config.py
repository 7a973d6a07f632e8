"""Reads config.json, and refuses a model that cannot do the task."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError
from sagetext.contract.tasks import CLASSIFICATION, EMBEDDING, GENERATION, RERANK, Task
from sagetext.models.families import ENCODERS, FAMILIES, OLDEST_FAMILIES, text_config
from sagetext.models.layout import CONFIG, read_json
from sagetext.models.steps import saved_task

_OTHER_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering", "EncoderModel")
_TUNED_SIZES = ("n_positions", "max_position_embeddings", "window_size")
# For these, null means that the size follows from the others.
_OPTIONAL_SIZES = (
    "n_inner",
    "intermediate_size",
    "head_dim",
    "num_key_value_heads",
    "sliding_window",
)
_ENCODER_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"),
    *("n_layers", "dim", "n_heads", "hidden_dim", "max_position_embeddings"),
)
_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_VLLM_QUANTIZATIONS = ("awq", "gptq", "fp8", "mxfp4", "compressed-tensors")
_EPSILONS = ("layer_norm_epsilon", "rms_norm_eps", "layer_norm_eps")
_DIALOGUE_MINIMUMS = {
    "max_length": 1,
    **dict.fromkeys(("min_length", "max_history", "temperature", "top_k", "top_p"), 0),
}


def read_config(folder: Path, task: Task = GENERATION, root: Path | None = None) -> dict[str, Any]:
    """`root` holds sentence-transformers' list of steps, where `folder` is only the first step."""
    path = folder / CONFIG
    if not path.is_file():
        raise SagetextError(
            f"{folder} has weights but no {CONFIG}. Add it: model.config.save_pretrained(FOLDER)"
        )
    config = read_json(path)
    # transformers wrote no model_type before 2020, and of its models only GPT-1 had `afn`.
    if "model_type" not in config and "n_embd" in config and "afn" not in config:
        config["model_type"] = "gpt2"
    if not isinstance(config.get("model_type"), str):
        raise SagetextError(f"{path} has no model_type. Save the model with save_pretrained.")
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if quantization and str(method).lower() not in _VLLM_QUANTIZATIONS:
        raise SagetextError(
            f"{folder} holds quantized weights. Use a GGUF file, or a save in fp32, fp16 or bf16, "
            'and precision = "fast" for speed.'
        )
    # Other types may keep an auto_map from before transformers supported them. These were always
    # supported, so here an auto_map means that the model has custom code.
    stock = OLDEST_FAMILIES + (ENCODERS if task in (EMBEDDING, RERANK) else ())
    if config["model_type"] in stock and "AutoModel" in str(config.get("auto_map")):
        raise own_code_error(folder)
    _check_sizes(path, text_config(config))
    _check_task(root or folder, config, task)
    return config


def refuse_quantized(folder: Path, config: dict[str, Any]) -> None:
    """For the code that reads a model's weights itself, and does not leave that to vLLM."""
    if config.get("quantization_config"):
        raise SagetextError(
            f'{folder} holds quantized weights, which only backend = "vllm" runs. '
            "Otherwise use a GGUF file, or a save in fp32, fp16 or bf16."
        )


def read_dialogue_arguments(folder: Path) -> dict[str, Any]:
    """What simpletransformers saved in model_args.json, without its nulls."""
    path = folder / "model_args.json"
    arguments = {name: value for name, value in read_json(path).items() if value is not None}
    for name, least in _DIALOGUE_MINIMUMS.items():
        value = arguments.get(name, least)
        if type(value) not in (int, float) or not least <= value < math.inf:
            raise SagetextError(f"{path}: {name} must be a number from {least} up, not {value!r}.")
    return arguments


def own_code_error(folder: Path) -> SagetextError:
    return SagetextError(
        f"{folder} needs Python code of its own (auto_map in {CONFIG}), and sagetext never runs "
        "code from a checkpoint. If you trust it, load it in a class named by the handler setting."
    )


def _check_sizes(path: Path, config: Mapping[str, Any]) -> None:
    for key in ("text_config", "rope_scaling", "rope_parameters"):
        if not isinstance(config.get(key) or {}, dict):
            raise SagetextError(f"{path}: {key} must be a JSON object, not {config[key]!r}.")
    sizes = ["vocab_size"]
    if family := FAMILIES.get(config["model_type"]):
        sizes += [family.layers, family.width, family.heads, *_TUNED_SIZES]
        sizes += [key for key in _OPTIONAL_SIZES if config.get(key) is not None]
    if config["model_type"] in ENCODERS:
        sizes += _ENCODER_SIZES
    for key in sizes:
        if key in config and (type(config[key]) is not int or config[key] < 1):
            raise SagetextError(f"{path}: {key} must be a whole number, not {config[key]!r}.")
    for key in _EPSILONS if family else ():
        if key in config and type(config[key]) not in (int, float):
            raise SagetextError(f"{path}: {key} must be a number, not {config[key]!r}.")


def token_ids(saved: Any, vocab_size: int) -> tuple[int, ...]:
    """From a value such as `eos_token_id`, which is an id, a list of them, or null."""
    ids = saved if isinstance(saved, list) else [saved]
    return tuple(token for token in ids if isinstance(token, int) and 0 <= token < vocab_size)


def label_count(config: Mapping[str, Any]) -> int:
    labels = config.get("id2label")
    return len(labels) if isinstance(labels, dict) else int(config.get("num_labels") or 2)


def _check_task(folder: Path, config: dict[str, Any], task: Task) -> None:
    named = config.get("architectures")
    architecture = str(named[0]) if isinstance(named, list) and named else ""
    able = _plain_tasks(folder, config, architecture)
    if task in able or not (able or architecture):
        return
    held = architecture or "model"
    if able == [EMBEDDING] and saved_task(folder):
        held = "sentence-transformers embedder"
    elif able == [CLASSIFICATION] and task is RERANK:
        held += f" with {label_count(config)} labels"
    unable = f"{folder} holds a {held}, which does not {task.ability}."
    if able and able != [GENERATION]:
        raise SagetextError(f'{unable} Set task = "{able[0].name}".')
    if task.head:
        raise SagetextError(
            f"{unable} Use a model saved from a {task.head} class, or remove the task setting."
        )
    if able:
        raise SagetextError(
            f"{unable} Use a model saved by sentence-transformers, or remove the task setting."
        )
    if task.generates and architecture.endswith(_OTHER_HEADS):
        raise SagetextError(f"{unable} Serve it from your own Python, with the handler setting.")


def _plain_tasks(folder: Path, config: Mapping[str, Any], architecture: str) -> list[Task]:
    """What the files say that the model is for, the likeliest first. They may say nothing."""
    saved = saved_task(folder)
    if saved is EMBEDDING:
        return [EMBEDDING]
    if architecture.endswith(str(CLASSIFICATION.head)):
        if label_count(config) > 1:
            return [CLASSIFICATION]
        crosses = saved or any(key in config for key in _CROSS_ENCODER_KEYS)
        return [RERANK, CLASSIFICATION] if crosses else [CLASSIFICATION, RERANK]
    if saved:
        return [saved]
    if architecture.endswith(_GENERATING_HEADS):
        return [GENERATION]
    is_bare = architecture.endswith(("BertModel", "RobertaModel"))
    return [EMBEDDING] if is_bare else []
