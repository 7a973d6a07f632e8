"""The sampler, against transformers' logits processors."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sagetext.contract.sampling import Sampling
from sagetext.engine.noise import gumbel
from sagetext.engine.rules.base import RuleContext
from sagetext.engine.runner import WholeLogits
from sagetext.engine.sampler import Sampler
from sagetext.engine.vocabulary_scans import load_scans, top_ids
from tests.engine.calls import Unlisted

VOCABULARY = 3000
END = 0
PROMPT = 4

rules = st.builds(
    Sampling,
    temperature=st.sampled_from([0.1, 0.7, 1.0, 2.0, 10.0]),
    top_k=st.sampled_from([0, 2, 50, 400, VOCABULARY + 1]),
    top_p=st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 1.2, 10.0]),
    logit_bias=st.dictionaries(st.integers(1, 20), st.sampled_from([-100.0, -1.0, 9.0])),
    seed=st.integers(0, 2**64 - 1),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    typical_p=st.sampled_from([1, 1, 0.2, 0.95]),
    no_repeat_ngram_size=st.integers(0, 2),
    suppress_tokens=st.sampled_from([(), (END, 3), tuple(range(2500))]),
)


@dataclass
class Estimated:
    """As the tuned runner's: estimates that are a little off, and true scores on demand."""

    scores: np.ndarray

    def whole(self):
        return self.scores

    def estimate(self):
        error = np.random.default_rng(0).normal(0, 0.05, len(self.scores))
        return (self.scores + error).astype(np.float32)

    def shortlist_size(self, best):
        return 3 * (8 + best)

    def of(self, ids):
        return self.scores[ids]


@np.errstate(over="ignore")
def candidates(sampler, logits, tokens):
    return sampler._candidates(logits, tokens, sampler._allowed(tokens))


def sampler_for(sampling, shortest=0, sibling=0):
    return Sampler(RuleContext(sampling, VOCABULARY, PROMPT, 10, shortest, [END], [END]), sibling)


def situation(seed):
    """Scores of either sign, and a history that holds some of the best tokens, some twice."""
    chance = np.random.default_rng(seed)
    scores = chance.normal(chance.choice([-20, 0]), 3, VOCABULARY).astype(np.float32)
    scores[END] = scores.max() + 1
    scores.flags.writeable = False
    return scores, chance.choice(np.argsort(-scores)[1:12], PROMPT + 3).tolist()


def transformers_probabilities(sampling, shortest, scores, tokens):
    biases = [[[token], bias] for token, bias in sampling.logit_bias.items()]
    ngram, typical_p = sampling.no_repeat_ngram_size, sampling.typical_p
    steps = [
        *([transformers.SequenceBiasLogitsProcessor(biases)] if biases else []),
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        *([transformers.NoRepeatNGramLogitsProcessor(ngram)] if ngram else []),
        transformers.SuppressTokensLogitsProcessor(sampling.suppress_tokens),
        transformers.MinNewTokensLengthLogitsProcessor(PROMPT, shortest, END),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        *([transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []),
        *([transformers.TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []),
        transformers.MinPLogitsWarper(sampling.min_p),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ]
    processed = torch.tensor(scores[None], dtype=torch.float64)
    for step in steps:
        processed = step(torch.tensor([tokens]), processed)
    return processed[0].softmax(0).numpy()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(rules, st.sampled_from([0, 3, 4]), st.integers(0, 1000))
def test_the_distribution_is_transformers_and_a_shortlist_draws_the_same(sampling, shortest, seed):
    scores, tokens = situation(seed)
    sampler = sampler_for(sampling, shortest)
    ids, logs = candidates(sampler, Unlisted(scores), tokens)
    ours = np.zeros(VOCABULARY)
    ours[ids] = np.exp(logs) / np.exp(logs).sum()
    expected = transformers_probabilities(sampling, shortest, scores, tokens)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
    np.testing.assert_array_equal(ours > 1e-200, expected > 1e-200)

    drawn = sampler.choose(Unlisted(scores), tokens)
    assert sampler.choose(Estimated(scores), tokens) == drawn
    assert sampler.choose(WholeLogits(scores), tokens) == drawn


@dataclass
class Counted(Estimated):
    """Its estimates are as rough as a 4-bit head's."""

    wholes: int = 0

    def whole(self):
        self.wholes += 1
        return self.scores

    def estimate(self):
        error = np.random.default_rng(0).normal(0, 0.1, len(self.scores))
        return (self.scores + error).astype(np.float32)


@pytest.mark.parametrize(
    ("changes", "most_wholes"),
    [
        ({}, 0.2),
        ({"top_p": 0.5}, 0.5),
        ({"temperature": 1.6, "repetition_penalty": 1.3, "logit_bias": {5: 9.0}}, 0.2),
        ({"suppress_tokens": tuple(range(2990))}, 0.05),
        ({"top_p": 0}, 1),
        ({"temperature": 1e-30}, 1),
        ({"temperature": 1e30}, 1),
    ],
    ids=lambda given: str(given)[:30],
)
def test_top_p_alone_draws_the_same_token_and_seldom_needs_every_score(changes, most_wholes):
    wholes, draws = 0, 300
    for seed in range(draws):
        scores, tokens = situation(seed)
        sampler = sampler_for(
            Sampling(**{"top_k": 0, "top_p": 0.95, "seed": seed} | changes), shortest=4
        )
        logits = Counted(scores)
        assert sampler.choose(logits, tokens) == sampler.choose(Unlisted(scores), tokens)
        wholes += logits.wholes
    assert wholes <= most_wholes * draws


def test_the_compiled_noise_is_close_to_the_exact_noise():
    for key in (0, 2**63 + 5, 2**64 - 1):
        exact = gumbel(key, np.arange(200_003))
        compiled = load_scans().noisy(np.zeros(len(exact), np.float32), key, 1)
        np.testing.assert_allclose(compiled, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize("varied", ["seed", "position", "sibling"])
def test_draws_follow_the_distribution(varied):
    chances = np.array([0.02, 0.4, 0.3, 0.2, 0.08])
    logits = WholeLogits(np.log(chances).astype(np.float32))
    draws = [
        sampler_for(
            Sampling(seed=n * (varied == "seed")), sibling=n * (varied == "sibling")
        ).choose(logits, [1] * (PROMPT + n * (varied == "position")))
        for n in range(2000)
    ]
    counts, expected = np.bincount(draws), chances * len(draws)
    # Chi-squared with 4 degrees of freedom passes 18.5 once in a thousand times.
    assert ((counts - expected) ** 2 / expected).sum() < 18.5


def test_without_a_seed_each_request_draws_its_own():
    flat = WholeLogits(np.zeros(VOCABULARY, np.float32))
    assert len({sampler_for(Sampling()).choose(flat, [1] * PROMPT) for _ in range(20)}) > 10


def test_openais_penalties_count_the_new_tokens_alone():
    sampler = sampler_for(Sampling(0, presence_penalty=0.5, frequency_penalty=0.25))
    ids, scores = candidates(sampler, Estimated(np.zeros(4, np.float32)), [1] * PROMPT + [2, 3, 3])
    assert dict(zip(ids.tolist(), scores.tolist(), strict=True)) == {0: 0, 1: 0, 2: -0.75, 3: -1}


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1e-300),
        Sampling(1e300, top_k=3),
        Sampling(top_p=0),
        Sampling(1e-308, min_p=1e-300, typical_p=1e-300),
        Sampling(repetition_penalty=1e300),
        Sampling(repetition_penalty=1e-300, top_p=0.5),
        Sampling(logit_bias={5: 1e300, 6: -1e300}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_extreme_rules_still_draw_the_token_they_imply(sampling):
    scores = np.array([-40, 50, -30, -20, -10, 0, 1], np.float32)
    drawn = sampler_for(sampling).choose(Estimated(scores), [2] * PROMPT)
    allowed = {5} if sampling.logit_bias else {1, 5, 6} if sampling.top_k else {1}
    assert drawn in allowed | ({2} if sampling.repetition_penalty < 1 else set())


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(1, top_k=5), Sampling(0.01)])
def test_a_shortlist_grows_where_the_allowed_tokens_are_closer_than_its_errors(sampling):
    for seed in range(1, 30):
        scores = np.random.default_rng(seed).normal(0, 0.01, VOCABULARY).astype(np.float32)
        scores[:100] += 10
        sampler = sampler_for(replace(sampling, seed=seed, suppress_tokens=tuple(range(100))))
        expected = sampler.choose(Unlisted(scores), [1] * PROMPT)
        assert sampler.choose(Estimated(scores), [1] * PROMPT) == expected >= 100


def test_a_ban_that_would_leave_no_token_gives_way():
    sampling = Sampling(0, suppress_tokens=tuple(range(2, VOCABULARY)), no_repeat_ngram_size=1)
    logits = WholeLogits(np.arange(VOCABULARY, dtype=np.float32))
    assert sampler_for(sampling).choose(logits, [1, 1, 1, 1]) == 0
    assert sampler_for(sampling).choose(logits, [1, 1, 1, 0]) == 1


def test_scores_that_are_not_numbers_are_an_error():
    with pytest.raises(FloatingPointError):
        sampler_for(Sampling(0)).choose(WholeLogits(np.full(9, np.nan, np.float32)), [1] * PROMPT)


def test_the_lead_is_in_logits():
    logits = Estimated(np.array([0, 5, 3.5], np.float32))
    assert sampler_for(Sampling(0)).decide(logits, [1] * PROMPT) == (1, 1.5)
    token, lead = sampler_for(Sampling(0.001, seed=0)).decide(logits, [1] * PROMPT)
    assert (token, lead) == (1, pytest.approx(1.5, abs=0.02))


@pytest.mark.parametrize("size", [1, 100, 2049, 50257])
def test_top_ids_holds_the_best_wherever_they_are(size):
    chance = random.Random(size)
    for count in (1, 7, 300):
        scores = np.random.default_rng(count).normal(size=size)
        scores[chance.choice([0, -1])] = 9
        assert set(np.argsort(-scores)[:count]) <= set(top_ids(scores, count))
