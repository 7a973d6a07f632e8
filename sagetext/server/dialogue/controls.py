"""Keeps a caller's text from becoming the tokens with which a layout marks its turns.

A conversation is written twice: as it is, and with a stand-in for the bracket that each control
token begins with. The second text can hold only the control tokens that the layout wrote itself,
even where a template joins or edits the caller's strings. If the first has no others, its ids are
used, and are exactly transformers'.
"""

import contextlib
import functools
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sagetext.contract.dialogue.conversation import ASSISTANT, Conversation, Turn
from sagetext.contract.errors import ApiError
from sagetext.models.tokenizing.tokenizer import special_tokens
from sagetext.server.generating.text_model import TextModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Rare ideographs, which `repr`, JSON, a change of case and trimming all leave as they are.
_STAND_INS = range(0x20000, 0x2A6D7)
_PUNCTUATION = re.compile(r"[^\w\s▁]")
_STRUCTURAL_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class ControlTokens:
    def __init__(self, model: TextModel, written: str = "", reply_tags: Iterable[str] = ()) -> None:
        """`written` holds all that the layout writes itself.

        The assistant's own text may hold the `reply_tags`, such as those around its reasoning.
        """
        self._model = model
        named = special_tokens(model.info.folder)
        structural = {named.get(role) for role in _STRUCTURAL_ROLES}
        self._added = model.tokenizer.get_added_tokens_decoder()
        self._ids = {
            token.content: id_
            for id_, token in self._added.items()
            if token.content in structural
            or id_ in model.info.eos_ids
            # Vocabularies also add words and runs of white space, which are ordinary text.
            or (token.content in written and (token.special or _is_tag(token.content)))
        }
        self._texts = {id_: text for text, id_ in self._ids.items()}
        self._unknown = named.get("unk_token")
        self._any = re.compile(any_of(self._ids))
        self._reply_tag = re.compile(f"({any_of(reply_tags)})")
        self._brackets = sorted({(_PUNCTUATION.findall(text) or text)[0] for text in self._ids})
        self._secret = secrets.token_hex(16)

    def encode(
        self,
        conversation: Conversation,
        write: Callable[[Conversation], str],
        *,
        add_special_tokens: bool = False,
    ) -> tuple[tuple[int, ...], str]:
        """The ids, and the prompt in which every tag is the layout's own."""
        stand_ins = self._stand_ins(repr(conversation))
        masked = replace(
            conversation,
            turns=[self._masked_turn(turn, stand_ins) for turn in conversation.turns],
            tools=_masked(conversation.tools, stand_ins),
            variables=_masked(conversation.variables, stand_ins),
        )
        text = masked_text = write(masked)
        if masked != conversation:
            # A template may refuse a tag in a message, though that is only text here.
            with contextlib.suppress(ApiError):
                text = write(conversation)
        restoring = {ord(stand_in): bracket for bracket, stand_in in stand_ins.items()}
        ids = self._model.encode(text.translate(restoring), add_special_tokens=add_special_tokens)
        around = self._model.encode("", add_special_tokens=True) if add_special_tokens else ()
        own = [*around, *map(self._ids.__getitem__, self._any.findall(masked_text))]
        if sorted(filter(self._texts.get, ids)) != sorted(filter(self._texts.get, own)):
            marked = self._any.sub(lambda found: self._marker(self._ids[found[0]]), masked_text)
            ids = self._spelled_out(marked.translate(restoring), add_special_tokens)
        return ids, masked_text

    def encode_text(self, text: str) -> tuple[int, ...]:
        """For a layout that adds its control tokens by their ids."""
        ids = self._model.encode(text)
        return ids if self._texts.keys().isdisjoint(ids) else self._spelled_out(text, False)

    def _stand_ins(self, said: str) -> dict[int, str]:
        used = set(said)
        unused = (chr(code) for code in _STAND_INS if chr(code) not in used)
        stand_ins = dict(zip(map(ord, self._brackets), unused, strict=False))
        if len(stand_ins) < len(self._brackets):
            raise ApiError(400, "The conversation has too many different characters. Shorten it.")
        return stand_ins

    def _masked_turn(self, turn: Turn, stand_ins: Mapping[int, str]) -> Turn:
        masked: Turn = _masked(turn, stand_ins)._replace(role=turn.role)
        if turn.role != ASSISTANT:
            return masked
        pieces = self._reply_tag.split(turn.text)
        pieces[::2] = _masked(pieces[::2], stand_ins)
        return masked._replace(text="".join(pieces))

    def _marker(self, token: int) -> str:
        return f"{self._secret}:{token}:"

    def _spelled_out(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        tokenizer, real_ids = self._marker_tokenizer
        (encoding,) = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = []
        for token, is_around in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_around:
                ids.append(token)
            elif token in real_ids:
                ids.append(real_ids[token])
            elif self._texts.get(token) in (None, self._unknown):
                ids.append(token)
            else:
                # A Unigram vocabulary has its control tokens among its ordinary pieces too.
                letters = map(tokenizer.model.tokenize, self._texts[token])
                ids += [piece.id for pieces in letters for piece in pieces]
        return tuple(ids)

    @functools.cached_property
    def _marker_tokenizer(self) -> tuple["Tokenizer", dict[int, int]]:
        """One that knows each control token only by its marker, and its added tokens' real ids."""
        from tokenizers import AddedToken, Tokenizer

        real = self._model.tokenizer
        # The vocabulary is shared, not copied.
        tokenizer = Tokenizer(real.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(tokenizer, step, getattr(real, step))
        added = self._added | {
            id_: AddedToken(self._marker(id_), lstrip=one.lstrip, rstrip=one.rstrip, special=True)
            for id_, one in self._added.items()
            if id_ in self._texts
        }
        tokenizer.add_tokens(list(added.values()))
        own_ids = {one.content: id_ for id_, one in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {own_ids[one.content]: id_ for id_, one in added.items()}


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that prefers the longest, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _is_tag(text: str) -> bool:
    return len(text.strip()) > 2 and _PUNCTUATION.search(text) is not None


def _masked(value: Any, stand_ins: Mapping[int, str]) -> Any:
    if isinstance(value, str):
        return value.translate(stand_ins)
    if isinstance(value, Mapping):
        return {_masked(key, stand_ins): _masked(one, stand_ins) for key, one in value.items()}
    if isinstance(value, Collection):
        build: Any = getattr(value, "_make", type(value))
        return build(_masked(one, stand_ins) for one in value)
    return value
