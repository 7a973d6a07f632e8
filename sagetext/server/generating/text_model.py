"""The engine as the protocols see it: text in, and limits refused in the caller's own words."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sagetext.contract.errors import ApiError
from sagetext.contract.limits import MAX_SEQUENCES_IN_REQUEST
from sagetext.contract.request.form import refusal
from sagetext.models.generation_config import SavedDefaults, check_token_ids
from sagetext.server.generating.token_texts import TokenTexts
from sagetext.server.options import ServerOptions

if TYPE_CHECKING:
    from sagetext.engine.engine import Engine
    from sagetext.server.adapted import AdaptedEngine

# Ordinary text has about 4 characters to a token.
_PLAUSIBLE_TOKEN_LENGTH = 8
# OpenAI's code for it, by which clients know to shorten a conversation.
CONTEXT_EXCEEDED = "context_length_exceeded"


class TextModel:
    def __init__(self, engine: "Engine | AdaptedEngine", options: ServerOptions) -> None:
        self.engine = engine
        self.info = engine.info
        self.tokenizer = engine.tokenizer
        self.token_texts = TokenTexts(engine.tokenizer)
        self.configured_defaults = options.generation
        check_token_ids(options.generation, self.info.vocab_size, "[generation]", "Correct it")
        self.saved_defaults: Mapping[str, Any] = {}
        if options.saved_defaults:
            saved = SavedDefaults.read(self.info.folder)
            saved.check(self.info.vocab_size)
            self.saved_defaults = saved.applied

    def encode(self, text: str, *, add_special_tokens: bool = False) -> tuple[int, ...]:
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return tuple(encoding.ids)

    def prompt_ids(
        self,
        text: str,
        field: str,
        *,
        keep_last: int | None = None,
        add_special_tokens: bool = True,
    ) -> tuple[int, ...]:
        """A prompt's tokens, as transformers gives them. An empty one starts a document."""
        if keep_last is None:
            self.check_characters(len(text), field)
        elif self.cannot_fit(len(text)):
            text = text[-self._most_characters :]
        ids = self.encode(text, add_special_tokens=add_special_tokens)
        if ids:
            return ids[-max(keep_last, 1) :] if keep_last is not None else ids
        if self.info.bos_id is None:
            raise refusal(field, "is empty, and this model needs a prompt")
        return (self.info.bos_id,)

    def cannot_fit(self, characters: int) -> bool:
        """Known without the tokenizer, which takes seconds and much memory for a megabyte."""
        plausible = self.info.context_length * _PLAUSIBLE_TOKEN_LENGTH
        return characters > plausible and characters > self._most_characters

    def check_characters(self, characters: int, field: str) -> None:
        if self.cannot_fit(characters):
            raise ApiError(
                400,
                f"`{field}` has {characters} characters, far past the limit of "
                f"{self.prompt_room(0)} tokens. Shorten it.",
                field=field,
                code=CONTEXT_EXCEEDED,
            )

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self.info.vocab_size:
                last = self.info.vocab_size - 1
                raise refusal(field, f"holds an id that is no token. Use 0 to {last}")

    def prompt_room(self, new_tokens: int) -> int:
        return min(self.info.max_prompt_tokens, self._context_left(new_tokens))

    def reply_room(self, prompt: int) -> int:
        return min(self.info.max_new_tokens, self._context_left(prompt))

    def check_length(self, new_tokens: int, field: str) -> None:
        """The setting is named even where the context is exceeded too, as it is the lower limit."""
        limit = self.info.max_new_tokens
        if new_tokens > limit and (limit < self.info.context_length or self.info.encoder_decoder):
            raise _past_setting(field, new_tokens, limit, "max_new_tokens")

    def check_fits(self, prompt: int, new_tokens: int, field: str, length_field: str) -> None:
        """The fields are what the protocol calls the prompt and the number of new tokens."""
        info = self.info
        if prompt > self._context_left(new_tokens):
            room = 0 if info.encoder_decoder else self.reply_room(prompt)
            fix = f", or lower `{length_field}` to {room}" if room > 0 else ""
            more = (
                "" if info.encoder_decoder else f" and `{length_field}` asks for {new_tokens} more"
            )
            raise ApiError(
                400,
                f"`{field}` has {prompt} tokens{more}, past the model's limit of "
                f"{info.context_length} in all. Shorten `{field}`{fix}.",
                field=length_field if fix else field,
                code=CONTEXT_EXCEEDED,
            )
        if prompt > info.max_prompt_tokens:
            limit = info.max_prompt_tokens
            raise _past_setting(field, prompt, limit, "max_prompt_tokens", CONTEXT_EXCEEDED)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False))

    def _context_left(self, taken: int) -> int:
        """An encoder-decoder has one context for its prompt, and another for its reply."""
        return self.info.context_length - (0 if self.info.encoder_decoder else taken)

    @functools.cached_property
    def _most_characters(self) -> int:
        return self.info.context_length * max(map(len, self.tokenizer.get_vocab()))


@contextlib.contextmanager
def rewording_overflow(before: str = "", after: str = "") -> Iterator[None]:
    """Adds a protocol's own words to the refusal of a text that is too long."""
    try:
        yield
    except ApiError as error:
        if error.code != CONTEXT_EXCEEDED:
            raise
        message = before + error.message + after
        raise ApiError(400, message, field=error.field, code=error.code) from None


def check_sequences(prompts: int, each: int, field: str) -> None:
    if prompts * each > MAX_SEQUENCES_IN_REQUEST:
        raise refusal(
            field,
            f"asks for {prompts * each} sequences ({each} for each of {prompts} prompts), past the "
            f"limit of {MAX_SEQUENCES_IN_REQUEST}. Split the request",
        )


def _past_setting(
    field: str, count: int, limit: int, setting: str, code: str | None = None
) -> ApiError:
    return ApiError(
        400,
        f"`{field}` comes to {count} tokens, past this deployment's limit of {limit}. "
        f"Use fewer, or raise the `{setting}` setting.",
        field=field,
        code=code,
    )
