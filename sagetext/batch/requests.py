"""Turns each row into a request to one of the ordinary routes."""

import json
from dataclasses import dataclass, field
from typing import Any

from sagetext.batch.row_options import OPTION_COLUMNS, cell_value, with_defaults
from sagetext.batch.task import Request, Task
from sagetext.batch.template import Template
from sagetext.contract.errors import ApiError, SagetextError
from sagetext.contract.limits import MAX_BODY_BYTES
from sagetext.contract.request import forms
from sagetext.rows.columns import field_name, plain_name
from sagetext.rows.row import ExpectedHeader, Row

GETTEXT, CHAT, PREDICT = "/gettext", "/chat", "/predict"
CHAT_COMPLETIONS = "/v1/chat/completions"

_OPENAI_FORMS = {
    CHAT_COMPLETIONS: forms.CHAT_COMPLETIONS,
    "/v1/completions": forms.COMPLETIONS,
    "/v1/responses": forms.RESPONSES,
}
# In the order in which they are taken for the prompt.
_PROMPT_FIELDS = ("messages", "input", "text")
_DIALOGUE_FIELDS = ("history", "personality", "user_label", "bot_label")
_MESSAGES_FIELDS = ("tools", "tool_choice", "chat_template_kwargs", "continue_final_message")


@dataclass(frozen=True)
class Prompting:
    """The command's options that decide what is asked for each row."""

    # In the spellings of /gettext.
    options: dict[str, Any] = field(default_factory=dict)
    template: str | None = None
    chat: bool = False
    predict: bool = False
    row_options: bool = True
    details: bool = False
    encoding: str | None = None


def is_openai_request(value: Any) -> bool:
    return isinstance(value, dict) and "body" in value and ("custom_id" in value and "url" in value)


class RequestMaker:
    """`openai` says that the file is in OpenAI's batch format, where each row is a request."""

    def __init__(self, prompting: Prompting, *, openai: bool = False) -> None:
        _check(prompting, openai)
        self._prompting, self._openai = prompting, openai
        self._template = None if prompting.template is None else Template(prompting.template)

    @property
    def header(self) -> ExpectedHeader:
        if template := self._template:
            return ExpectedHeader(
                lambda names: template.names <= set(map(plain_name, names)),
                f"the columns that --template names: {', '.join(sorted(template.names))}.",
            )
        return ExpectedHeader(
            lambda names: any(field_name(name) in _PROMPT_FIELDS for name in names),
            "a column named input, prompt, text or messages. Add one, or name another, as in "
            '--template "{question}".',
        )

    def option_set_by(self, column: str) -> str | None:
        """None for a column that is only data, as any that the template names is."""
        prompting = self._prompting
        in_template = self._template and plain_name(column) in self._template.names
        if in_template or prompting.predict or not prompting.row_options:
            return None
        name = field_name(column)
        return name if name in (*_DIALOGUE_FIELDS, *_MESSAGES_FIELDS) else OPTION_COLUMNS.get(name)

    def task(self, number: int, row: Row) -> Task:
        columns = row.value if isinstance(row.value, dict) else {"input": row.value}
        if row.problem:
            return Task(number, row.place, columns if row.value else {}, problem=row.problem)
        try:
            path, body = self._as_given(columns) if self._openai else self._request(row, columns)
            wants_json = not self._openai and ("schema" in body or "guided_json" in body)
            return Task(number, row.place, columns, _encoded(path, body), wants_json=wants_json)
        except ValueError as error:
            return Task(number, row.place, columns, problem=str(error))

    def _as_given(self, columns: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if not is_openai_request(columns) or not isinstance(columns["body"], dict):
            raise ValueError("In OpenAI's format, a row holds custom_id, url and the object body.")
        path, body = str(columns["url"]), columns["body"]
        if path not in _OPENAI_FORMS or str(columns.get("method", "POST")).upper() != "POST":
            raise ValueError(f"A row must POST to one of {', '.join(_OPENAI_FORMS)}.")
        if body.get("stream"):
            raise ValueError("A batch cannot stream. Leave out `stream`.")
        return path, with_defaults(body, self._prompting.options, _OPENAI_FORMS[path])

    def _request(self, row: Row, columns: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        prompting = self._prompting
        if is_openai_request(columns):
            raise ValueError(
                "This row is in OpenAI's format, but the first is not. Split the file."
            )
        kind, prompt = self._prompt(row, columns)
        if prompting.predict:
            return PREDICT, {"input": prompt}
        own = self._own_options(columns)
        if kind == "messages":
            path, form, body = CHAT_COMPLETIONS, forms.CHAT_COMPLETIONS, {"messages": prompt}
        elif not isinstance(prompt, str):
            raise ValueError('A prompt is text. Give a string, or {"input": "The dog"}.')
        elif prompting.chat or any(name in own for name in _DIALOGUE_FIELDS):
            path, form, body = CHAT, forms.CHAT, {"text": prompt}
        else:
            path, form, body = GETTEXT, forms.GETTEXT, {"input": prompt}
        if prompting.details and "details" in form.fields:
            own["details"] = True
        return path, with_defaults(with_defaults(body, own, form), prompting.options, form)

    def _prompt(self, row: Row, columns: dict[str, Any]) -> tuple[str, Any]:
        if self._template:
            # A plain line has no name, so each usual name stands for it.
            line = dict.fromkeys(("input", "prompt", "text"), row.value)
            return "input", self._template.fill(line if isinstance(row.value, str) else columns)
        given = [name for name, value in columns.items() if not _is_blank(value)]
        # Where the column `input` is there but blank, a column `text` is not the prompt.
        fields = _PROMPT_FIELDS[:2] if "input" in map(field_name, columns) else _PROMPT_FIELDS
        for kind in fields:
            match [name for name in given if field_name(name) == kind]:
                case [name]:
                    value = columns[name]
                    return kind, cell_value(kind, value) if kind == "messages" else value
                case [first, second, *_]:
                    raise ValueError(
                        f"{first!r} and {second!r} could both be the prompt. Say which, as in "
                        f'--template "{{{first}}}".'
                    )
        raise ValueError(
            "The row has no prompt. Fill in input, prompt, text or messages, or name another "
            'column, as in --template "{question}".'
        )

    def _own_options(self, columns: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for column, cell in columns.items():
            option = self.option_set_by(column)
            # A line break is blank, and is also a common stop string.
            if option is None or cell in (None, "") or (option != "stop_token" and _is_blank(cell)):
                continue
            if option in own:
                raise ValueError(f"{column!r} and another column both give `{option}`. Keep one.")
            own[option] = cell_value(option, cell)
        return own


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _encoded(path: str, body: dict[str, Any]) -> Request:
    """Refused here and not by some hop, so that the error is the same in every place."""
    try:
        data = json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("It holds half of a surrogate pair. Save the whole character.") from None
    if len(data) > MAX_BODY_BYTES:
        raise ValueError(f"Its request is over the limit of {MAX_BODY_BYTES:,} bytes. Shorten it.")
    return Request(path, data)


def _check(prompting: Prompting, openai: bool) -> None:
    if prompting.predict and (prompting.chat or prompting.details or prompting.options):
        raise SagetextError("--predict generates no text. Leave out --chat and the other options.")
    if openai and (prompting.template or prompting.chat or prompting.predict or prompting.details):
        raise SagetextError(
            "The file is in OpenAI's batch format, so each row is a whole request. Leave out "
            "--template, --chat, --predict and --details."
        )
    form, prompt = (forms.CHAT, {}) if prompting.chat else (forms.GETTEXT, {"input": ""})
    try:
        form.read(prompt | prompting.options)
    except ApiError as error:
        raise SagetextError(f"An option will not do: {error.message}") from None
