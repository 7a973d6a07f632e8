"""Every field that shapes a generation: those of `Sampling`, and those that end the text."""

from dataclasses import replace
from typing import get_type_hints

from sagetext.contract.limits import MAX_SEQUENCES
from sagetext.contract.request.field import OPENAI, SAGETEXT, TGI, RequestField
from sagetext.contract.request.values import Flag, Integer, StopStrings
from sagetext.contract.sampling import Sampling

SAMPLING_FIELDS = {
    name: replace(hint.__metadata__[0], name=name, neutral=getattr(Sampling(), name))
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
}
_LENGTH_FIELDS = {
    "max_new_tokens": RequestField(
        Integer(1),
        "The most tokens to generate.",
        spellings={SAGETEXT: "length", OPENAI: "max_tokens"},
        flags=("--length",),
    ),
    "max_length": RequestField(Integer(1), "The most tokens, with the prompt's.", protocols=()),
    "min_new_tokens": RequestField(
        Integer(0),
        "End-of-text cannot be chosen before this many tokens.",
        neutral=0,
        protocols=(OPENAI,),
        spellings={OPENAI: "min_tokens"},
        passed_to=("huggingface",),
    ),
    "min_length": RequestField(
        Integer(0),
        "The fewest tokens, with the prompt's.",
        neutral=0,
        protocols=(),
        passed_to=("huggingface",),
    ),
}
_OTHER_FIELDS = {
    "do_sample": RequestField(
        Flag(), "False is greedy. Left out, a sampling field turns it on.", protocols=(TGI,)
    ),
    "num_return_sequences": RequestField(
        Integer(1, MAX_SEQUENCES),
        "Continuations of each prompt.",
        neutral=1,
        protocols=(SAGETEXT, OPENAI),
        spellings={OPENAI: "n"},
    ),
    "stop_strings": RequestField(
        StopStrings(),
        "Ends the text, and is left out of it.",
        neutral=(),
        spellings={SAGETEXT: "stop_token", OPENAI: "stop", TGI: "stop"},
        flags=("--stop",),
    ),
    "ignore_eos": RequestField(
        Flag(), "Go on past end-of-text.", neutral=False, protocols=(SAGETEXT, OPENAI)
    ),
    "skip_special_tokens": RequestField(
        Flag(), "Leave special tokens out of the text.", neutral=True, passed_to=("vllm",)
    ),
}

# By their names in transformers.
FIELDS = SAMPLING_FIELDS | {
    name: replace(field, name=name) for name, field in (_LENGTH_FIELDS | _OTHER_FIELDS).items()
}
