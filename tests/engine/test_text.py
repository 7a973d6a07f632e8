"""A stream of text is the whole text, however its tokens fall, and stops where it should."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from sagetext.engine.text import TextStream
from tests.engine.calls import ask
from tests.fixtures.engine import END_OF_TEXT, gpt2_tokenizer
from tests.fixtures.hub import DOG, DOG_PROMPT, DOG_TOKENS

EMOJI = [8582, 99, 247]
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
texts = st.text("ab \né🦙語", max_size=30)


def pieces(ids, stops=(), prompt=(464,), tokenizer=None):
    stream, given_out = TextStream(tokenizer or gpt2_tokenizer(), prompt, stops), []
    for token in ids:
        given_out.append(stream.push(token))
        if stream.stopped:
            break
    return [*given_out, stream.finish()], stream.stopped


def encode(text):
    return gpt2_tokenizer().encode(text).ids


def cut_at_a_stop(text, stops):
    """Reads a character at a time, as a person would."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))], True
    return text, False


@seeded
@given(st.lists(st.integers(0, 255) | st.integers(0, END_OF_TEXT) | st.sampled_from(EMOJI)))
def test_any_tokens_stream_as_they_decode_together(ids):
    assert "".join(pieces(ids)[0]) == gpt2_tokenizer().decode(ids)


@seeded
@given(st.lists(texts, max_size=4), st.lists(st.text("ab \né🦙", max_size=4), max_size=3))
def test_the_first_stop_string_ends_it_wherever_tokens_begin(parts, stops):
    ids = [token for part in parts for token in gpt2_tokenizer().encode(part).ids]
    given_out, stopped = pieces(ids, stops)
    assert ("".join(given_out), stopped) == cut_at_a_stop("".join(parts), stops)


@seeded
@given(texts.filter(str.strip), texts)
def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes(prompt, text):
    vocabulary = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "ab"]
    ids = {token: n for n, token in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    new, old = tokenizer.encode(text).ids, tokenizer.encode(prompt).ids
    assert "".join(pieces(new, prompt=old, tokenizer=tokenizer)[0]) == text


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "before"),
    [("<|endoftext|>", "a b"), (" b<|endoftext|> c", "a"), ("<|endoftext|> x", None)],
)
def test_a_special_token_can_be_a_stop_string_shown_or_not(scripted_engine, skip, stop, before):
    ids = gpt2_tokenizer().encode("a b<|endoftext|> c").ids
    engine = scripted_engine(ids)
    request = ask(engine, [1], 4, stop_strings=(stop,), ignore_eos=True, skip_special_tokens=skip)
    (completion,) = engine.generate(request)
    whole = gpt2_tokenizer().decode(ids, skip_special_tokens=skip)
    expected = (before, "stop") if before else (whole, "length")
    assert (completion.text, completion.finish_reason) == expected


def test_a_hidden_token_matches_only_a_stop_string_that_holds_all_of_it():
    assert pieces([64, END_OF_TEXT, 65], ["end", "<"]) == (["a", "", "b", ""], False)
    spelled_out = [token for part in ["a<|", "endoftext|>b"] for token in encode(part)]
    assert "".join(pieces(spelled_out, ["<|endoftext|>"])[0]) == "a"


@seeded
@given(
    st.sampled_from([decoders.Metaspace(), decoders.WordPiece(), decoders.BPEDecoder()]),
    st.lists(st.integers(0, 8)),
    st.booleans(),
)
def test_a_text_that_starts_afresh_is_what_its_ids_decode_to(decoder, ids, skip):
    vocabulary = ["▁", "▁a", "a", "##b", ".", "n't", "a</w>", "▁▁"]
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(vocabulary)}))
    tokenizer.add_special_tokens(["<sep>"])
    tokenizer.decoder = decoder
    stream = TextStream(tokenizer, (), skip_special_tokens=skip)
    text = "".join(map(stream.push, ids)) + stream.finish()
    assert text == tokenizer.decode(ids, skip_special_tokens=skip)


def test_an_emoji_comes_whole_and_half_of_one_is_marked():
    assert pieces(EMOJI)[0] == ["", "", "🦙", ""]
    assert pieces(EMOJI[:2])[0] == ["", "", "\ufffd"]


def test_text_is_held_only_while_it_may_be_a_stop_string():
    ids = gpt2_tokenizer().encode(" West of West and").ids
    assert pieces(ids, [" West and"]) == (["", " West of", "", "", ""], True)


def test_published_tokenizer_vectors(shared_data):
    lines = (shared_data / "llamacpp_gpt2_tokenizer_cases.jsonl").read_bytes().splitlines()
    for case in map(json.loads, lines):
        assert "".join(pieces(case["ids"])[0]) == case["text"]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (" West and", " was found in a field near the intersection of", "stop"),
        ("Streets!", DOG, "length"),
        ("dog", DOG.removesuffix("dog"), "stop"),
    ],
)
def test_stop_strings_cut_drafted_text(gpt2_engine, stop, text, reason):
    request = ask(gpt2_engine, DOG_PROMPT, DOG_TOKENS, stop_strings=(stop,))
    (completion,) = gpt2_engine.generate(request)
    assert (completion.text, completion.finish_reason) == (text, reason)
