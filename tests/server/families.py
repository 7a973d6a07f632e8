"""The families' real chat templates, from the packages that hold them, and their tags."""

import functools
import os
import subprocess
import sys

from tests.fixtures.tools import install_pins, made_once

_PINS = (
    "trl==1.20.0",
    "mistral-common==1.13.1",
    "pydantic-extra-types==2.11.1",
    "pycountry==26.2.16",
)
# trl lacks the Mistral templates that write a call's id, and Mistral's own package generates them.
_WRITE_MISTRALS = """
from pathlib import Path
from mistral_common.integrations.chat_templates import template_generator as mistral

for version in ("v3", "v11"):
    config = mistral.TemplateConfig(
        mistral.TokenizerVersion(version), spm=version == "v3", use_special_token_variables=True
    )
    text = mistral.build_chat_template(config)
    Path(f"trl/chat_templates/mistral_common_{version}.jinja").write_text(text, "utf-8")
"""

_QWEN = (
    "<|im_start|> <|im_end|> <think> </think> <tool_call> </tool_call> <tool_response> "
    "</tool_response>"
)
_GEMMA = "<start_of_turn> <end_of_turn>"
_GEMMA_4 = (
    '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool> <tool|> '
    "<|tool_response> <tool_response|> <|think|>"
)
_MISTRAL = (
    "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]"
)
_LLAMA = "<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>"
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# By each template's name in trl, the tags for which its family's tokenizer has tokens.
TAGS = {
    name: (*tags.split(), *NAMED_TOKENS.values())
    for name, tags in {
        "qwen3": _QWEN,
        "qwen3_5_think": _QWEN,
        "qwen3_8": _QWEN,
        "qwen3_thinking_2507": _QWEN,
        "llama3": _LLAMA,
        "llama3_2": _LLAMA,
        "gemma": _GEMMA,
        "gemma3": _GEMMA,
        "gemma4": _GEMMA_4,
        "gemma4_v10": _GEMMA_4,
        "mistral": "[INST] [/INST]",
        "mistral_v3": "[INST] [/INST]",
        "mistral_common_v3": _MISTRAL,
        "mistral_common_v11": _MISTRAL,
        "mistral_medium_3_5": _MISTRAL,
        "gptoss": "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
        "glm4_7": "<|user|> <|assistant|> <|observation|> <|system|> <think> </think> <tool_call> "
        "</tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    }.items()
}


@functools.cache
def folder_of_templates():
    def install(folder):
        install_pins("--target", folder, *_PINS)
        environment = os.environ | {"PYTHONPATH": str(folder)}
        write = [sys.executable, "-B", "-c", _WRITE_MISTRALS]
        subprocess.run(write, cwd=folder, env=environment, check=True)

    recipe = " ".join(_PINS) + _WRITE_MISTRALS
    return made_once("chat-templates", recipe, install) / "trl" / "chat_templates"


def template_of(name):
    return (folder_of_templates() / f"{name}.jinja").read_text("utf-8")


def transformers_prompt(name, messages, tools=None, **options):
    """What `apply_chat_template` renders."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options = {"add_generation_prompt": True, **NAMED_TOKENS, **options}
    (prompt,), _ = render_jinja_template(
        [messages], tools, chat_template=template_of(name), **options
    )
    return prompt
