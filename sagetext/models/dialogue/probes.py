"""Learns a family's forms by rendering sample conversations through its chat template.

transformers' `response_template` describes some of the same. But few checkpoints carry one, and
its regular expressions can only read a reply, where a grammar has to write one.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sagetext.contract.dialogue.conversation import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    Call,
    Conversation,
    PastCall,
    Tool,
    Turn,
)
from sagetext.contract.dialogue.fitting import Abilities, effort_variables
from sagetext.contract.errors import ApiError
from sagetext.contract.request.forms import EFFORTS
from sagetext.models.dialogue.syntax import (
    CALL_ID,
    SPACE,
    TAG,
    TAGGED,
    THINK_TAGS,
    CallSyntax,
    KeyedArguments,
    ThoughtSyntax,
    tags_in,
    units,
)
from sagetext.models.dialogue.templates import ChatTemplate

# Templates that only strip reasoning from the history never show its form, but name its tags.
_STRIPPED_THOUGHTS = (THINK_TAGS, ThoughtSyntax("<|channel>thought\n", "<channel|>"))
# Where models write other than their templates do, by the template's own opening: further
# openings, and further texts after the name. They are Llama 3's and gpt-oss's.
_OTHER_CALLS = {
    '{"name": "': (('<|python_tag|>{"name": "',), ()),
    "to=functions.": (
        ("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
        tuple(
            f"{channel}{content_type}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for content_type in ("", " json", " <|constrain|>json")
        ),
    ),
}
_OTHER_ANSWERS = {
    "<|channel|>final<|message|>": (
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    )
}
_SWITCHES = ("enable_thinking", "thinking")

_ASKING, _ASKING_AGAIN = Turn(USER, "samplequestion"), Turn(USER, "samplefollowup")
_ANSWER, _REASONING = Turn(ASSISTANT, "sampleanswer"), "samplereasoning"
_SYSTEM, _SECOND_SYSTEM = Turn(SYSTEM, "samplesystem"), Turn(SYSTEM, "sampleaddition")
_ARGUMENTS = {"samplekey1": "samplevalue1", "samplekey2": "samplevalue2"}
_PROPERTIES = {"type": "object", "additionalProperties": True}
_TOOLS = tuple(Tool(f"sampletool{n}", "sampledescription", _PROPERTIES) for n in (1, 2))
_CALL, _SECOND_CALL = (PastCall(f"sampleid{n}", f"sampletool{n}", _ARGUMENTS) for n in (1, 2))
_RESULT = Turn(TOOL, "sampleresult", call_id=_CALL.id, name=_CALL.name)


@dataclass(frozen=True)
class Family:
    abilities: Abilities
    calls: CallSyntax
    thought: ThoughtSyntax | None
    # From the end of a user's message to the start of the reply.
    reply_opening: str
    # The template's variables that turn reasoning on and off.
    switches: tuple[str, ...]
    # The values that it takes for `reasoning_effort`.
    efforts: tuple[str, ...]
    # All the samples' prompts. A template may put a tag together from a role and two brackets.
    written: str

    @property
    def reply_tags(self) -> set[str]:
        """The tags within a reply, which neither open nor close a turn."""
        tags = self.calls.tags | (self.thought.tags if self.thought else set())
        answer_openings = self.thought.answer_openings if self.thought else ()
        return tags - tags_in(self.reply_opening, *answer_openings) - self.calls.endings

    def missing_opening(self, prompt: str) -> str:
        """Gemma 4's template can close a turn after a tool's result, and open no other."""
        end, _, opening = self.reply_opening.strip(SPACE).partition("\n")
        return opening if prompt.rstrip(SPACE).endswith(end) else ""

    @property
    def can_stop_reasoning(self) -> bool:
        return bool(self.switches) or "none" in self.efforts

    def variables_for(self, effort: str) -> dict[str, Any]:
        return effort_variables(effort, self.switches, self.efforts)


CallReader = Callable[[str, Sequence[Tool], CallSyntax], Sequence[Call]]


def learn(template: ChatTemplate, read_calls: CallReader | None = None) -> Family:
    """`read_calls` is the parser that will be used. A notation that it misreads is not learned."""
    return _Probes(template, read_calls).family()


class _Probes:
    def __init__(self, template: ChatTemplate, read_calls: CallReader | None) -> None:
        self._template, self._read_calls = template, read_calls
        self._written: list[str] = []
        prompt = self._after_question(self._render([_ASKING], opens_reply=True))
        past = self._after_question(self._render([_ASKING, _ANSWER, _ASKING_AGAIN]))
        self._opening = _common_start(prompt, past).partition(THINK_TAGS.opener)[0]
        self._answer_opening = past.partition(_ANSWER.text)[0].removeprefix(self._opening)
        self._answer_ending = self._reply(_ANSWER).partition(_ANSWER.text)[2]
        self._thought = self._thought_syntax()
        self._endings = set(TAG.findall(self._answer_ending)[:1])

    def family(self) -> Family:
        declared = self._render([_ASKING], _TOOLS, opens_reply=True)
        declares = _TOOLS[0].name in declared
        own = self._call_syntax()
        # The plain prompt, which stands in for the template's, teaches only one form.
        own = own if declares or own == TAGGED else None
        teaches_tagged = TAGGED.triggers[0] in declared and '"arguments"' in declared
        abilities = self._turn_abilities()
        if own or teaches_tagged:
            abilities = self._tool_abilities(abilities, own, declares)
        endings = frozenset(self._endings - (self._thought.tags if self._thought else set()))
        return Family(
            abilities,
            replace(own or TAGGED, endings=endings),
            self._thought,
            self._opening,
            tuple(
                name for name in _SWITCHES if self._prompt(name, True) != self._prompt(name, False)
            ),
            self._efforts(),
            "".join(self._written),
        )

    def _turn_abilities(self) -> Abilities:
        return Abilities(
            empty_replies=self._shows(_ASKING, Turn(ASSISTANT, ""), _ASKING_AGAIN),
            first_system=self._shows(_SYSTEM, _ASKING),
            second_system=self._shows(_SYSTEM, _SECOND_SYSTEM, _ASKING),
            later_system=self._shows(_ASKING, _ANSWER, _SYSTEM, _ASKING_AGAIN),
            repeats=self._shows(_ASKING, _ASKING_AGAIN),
        )

    def _tool_abilities(
        self, others: Abilities, own: CallSyntax | None, declares: bool
    ) -> Abilities:
        def takes(turn: Turn, tool: Tool = _TOOLS[0]) -> bool:
            return bool(self._render([_ASKING, turn], [tool]))

        calling = _calling(_CALL)
        return replace(
            others,
            declarations=declares,
            calls=own is not None,
            results=self._shows(_ASKING, calling, _RESULT, tools=_TOOLS),
            several_calls=own is None or own.between is not None,
            any_call_id=takes(_calling(_CALL._replace(id="call_of_another_length"))),
            undescribed_tools=takes(calling, _TOOLS[0]._replace(description=None)),
            text_with_calls=takes(calling._replace(text=_ANSWER.text)),
            text_and_reasoning_with_calls=takes(
                calling._replace(text=_ANSWER.text, reasoning=_REASONING)
            ),
        )

    def _efforts(self) -> tuple[str, ...]:
        prompts = {one: self._prompt("reasoning_effort", one) for one in (*EFFORTS, "sampleeffort")}
        if len(set(prompts.values())) == 1:
            return ()
        if not prompts["sampleeffort"]:
            return tuple(filter(prompts.get, EFFORTS))
        # It writes any word into the prompt, and its model knows only the usual ones.
        named = re.findall(r"""["'](\w+)["']""", self._template.source)
        return tuple(one for one in EFFORTS if one in ("low", "medium", "high", *named))

    def _thought_syntax(self) -> ThoughtSyntax | None:
        reply = self._reply(_ANSWER._replace(reasoning=_REASONING))
        found = re.match(
            rf"(.+){_REASONING}(\s*(?:{TAG.pattern})\s*)(.*){_ANSWER.text}", reply, re.S
        )
        if not found or not TAG.search(found[1]):
            source = self._template.source
            named = (one for one in _STRIPPED_THOUGHTS if any(tag in source for tag in one.tags))
            return next(named, None)
        opening, closing, rest = found.groups()
        answer = self._answer_opening.strip(SPACE)
        if not rest or not answer or not rest.endswith(answer):
            return ThoughtSyntax(opening, closing, rest)
        answers = (answer, *_OTHER_ANSWERS.get(answer, ()))
        return ThoughtSyntax(opening, closing, rest.removesuffix(answer).strip(SPACE), answers)

    def _call_syntax(self) -> CallSyntax | None:
        """None where the template writes no calls, or writes them in a notation unknown here."""
        opening, name, rest = self._calls(_CALL).partition(_CALL.name)
        if not name or not opening:
            return None
        keyed = None
        if written := re.search(re.escape(json.dumps(_ARGUMENTS)).replace(r"\ ", " ?"), rest):
            after_name, closing = rest[: written.start()], rest[written.end() :]
        elif found := self._keyed(rest):
            after_name, keyed, closing = found
        else:
            return None
        # The second call's name comes this far after the place where the closing would begin.
        both = self._calls(_CALL, _SECOND_CALL)[len(opening + name + rest) - len(closing) :]
        between, second, _ = both.partition(_SECOND_CALL.name)
        openings, after_names = _OTHER_CALLS.get(opening, ((), ()))
        syntax = CallSyntax(
            (opening, *openings),
            tuple(dict.fromkeys((after_name, *after_names))),
            closing,
            between if second else None,
            keyed,
            follows_text=bool(TAG.match(opening))
            and not (self._thought and self._thought.resumption),
        )
        return syntax if self._reads_back(syntax) else None

    def _keyed(self, rest: str) -> tuple[str, KeyedArguments, str] | None:
        """`rest` follows the name in the sample call."""

        def around(text: str, arguments: Mapping[str, Any]) -> list[str]:
            return re.split("|".join(str(one) for pair in arguments.items() for one in pair), text)

        def after_name(arguments: Mapping[str, Any]) -> str:
            return self._calls(_CALL._replace(arguments=arguments)).partition(_CALL.name)[2]

        numbers = dict.fromkeys(_ARGUMENTS, 1234567)
        strings, plain = around(rest, _ARGUMENTS), around(after_name(numbers), numbers)
        if len(strings) != 5 or len(plain) != 5:
            return None
        first, after_key, middle, _, last = plain
        start = _common_start(first, after_name({}))
        closing = after_name({}).removeprefix(start)
        before_key, after_value = first.removeprefix(start), last.removesuffix(closing)
        separator = middle.removeprefix(after_value).removesuffix(before_key)
        keyed = KeyedArguments(
            before_key, after_key, after_value, separator, strings[1].removeprefix(after_key)
        )
        # Only a tag can end a string that has no escapes.
        ends_strings = TAG.fullmatch(keyed.quote or after_value.strip(SPACE))
        return (start, keyed, closing) if ends_strings and closing else None

    def _reads_back(self, syntax: CallSyntax) -> bool:
        """Whether the parser finds in the template's own text the calls that it was given."""
        if self._read_calls is None:
            return True
        arguments: dict[str, Any] = {"samplekey1": "a b", "samplekey2": 12}
        if syntax.keyed and syntax.keyed.quote:
            arguments["samplekey3"] = [{"samplekey4": "c"}, True]
        given = [_CALL, _SECOND_CALL][: 1 if syntax.between is None else 2]
        text = self._calls(*(call._replace(arguments=arguments) for call in given))
        read = self._read_calls(text.replace(CALL_ID, "sampleid0"), _TOOLS, syntax)
        compact = json.dumps(arguments).replace(" ", "")
        return [(one.name, one.arguments.replace(" ", "")) for one in read] == [
            (call.name, compact) for call in given
        ]

    def _calls(self, *calls: PastCall) -> str:
        """A reply of these calls alone, without its empty reasoning and the end of its turn."""
        text = self._reply(_calling(*calls), _TOOLS)
        if _CALL.name not in text:
            return ""
        if self._thought and self._thought.closer in text.partition(_CALL.name)[0]:
            text = text.partition(self._thought.closer)[2].removeprefix(self._thought.resumption)
        if text.endswith(self._answer_ending):
            text = text.removesuffix(self._answer_ending)
        elif self._endings and TAG.fullmatch(last := units(text.rstrip(SPACE))[-1]):
            self._endings.add(last)
            text = text.rstrip(SPACE).removesuffix(last)
        return re.sub(r"sampleid\d", CALL_ID, text.strip(SPACE))

    def _reply(self, turn: Turn, tools: Sequence[Tool] = ()) -> str:
        text = self._after_question(self._render([_ASKING, turn], tools))
        return text.removeprefix(_common_start(text, self._opening))

    def _prompt(self, variable: str, value: object) -> str:
        return self._render([_ASKING], opens_reply=True, variables={variable: value})

    def _after_question(self, prompt: str) -> str:
        return prompt.partition(_ASKING.text)[2]

    def _shows(self, *turns: Turn, tools: Sequence[Tool] = ()) -> bool:
        prompt = self._render(turns, tools, opens_reply=True)
        return all(turn.text in prompt for turn in turns)

    def _render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Tool] = (),
        *,
        opens_reply: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Empty where the template refuses it."""
        variables = {"enable_thinking": True, **(variables or {})}
        try:
            prompt = self._template.render(
                Conversation(turns, tools, variables, False, opens_reply)
            )
        except ApiError:
            return ""
        self._written.append(prompt)
        return prompt


def _calling(*calls: PastCall) -> Turn:
    return Turn(ASSISTANT, "", calls)


def _common_start(first: str, second: str) -> str:
    """It never ends inside a tag."""
    return "".join(os.path.commonprefix([units(first), units(second)]))  # noqa: RUF071
