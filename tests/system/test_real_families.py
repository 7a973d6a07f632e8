"""A real model of each tuned family gives the tokens that transformers gives in fp32."""

from contextlib import closing

import pytest

from sagetext.engine.engine import Engine
from sagetext.engine.prepared import PreparedModel
from sagetext.engine.requests import EngineOptions
from tests.engine.calls import ask, assert_greedy, ids_of, load_reference, together
from tests.engine.test_reference import PROMPTS, PROSE
from tests.fixtures.engine import prepared_folder
from tests.fixtures.hub import (
    DISTILGPT2,
    GPT_NEO,
    PYTHIA,
    SMOLLM,
    hub_folder,
)


@pytest.mark.parametrize("repository", [DISTILGPT2, GPT_NEO, PYTHIA, SMOLLM])
def test_the_other_models_alone_and_in_a_batch(repository):
    folder = prepared_folder(repository)
    assert PreparedModel.open(folder).runner == "tuned"
    model = load_reference(hub_folder(repository))
    with closing(Engine.load(folder, EngineOptions(spin=False))) as engine:
        # GPT-Neo's local layers see 256 positions.
        long = ask(engine, engine.tokenizer.encode(PROSE).ids[:290], 12, ignore_eos=True)
        short = [ask(engine, prompt, 12, ignore_eos=True) for prompt in PROMPTS[:4]]
        alone = ids_of(engine.generate(long)[0])
        assert engine.stats().accepted_tokens > 0
        answers = together(engine, [long, *short])
    assert answers[0] == alone
    for request, new in zip([long, *short], answers, strict=True):
        assert_greedy(model, request.prompt_ids, new)
