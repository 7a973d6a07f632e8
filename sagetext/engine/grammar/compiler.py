"""Turns constraints into grammars for one model, within limits, and remembers the results."""

import functools
import json
import subprocess
import sys
import threading

from tokenizers import Tokenizer

from sagetext.engine.grammar import trial
from sagetext.engine.grammar.constraint import Constraint
from sagetext.engine.grammar.matching import Grammar, refusal
from sagetext.engine.grammar.vocabulary import Vocabulary
from sagetext.engine.requests import EngineError, InvalidRequestError

MAX_COMPILE_SECONDS = 2.0
# On the clock, in case the trial gets no processor time at all.
_TRIAL_TIMEOUT = 60
_CACHED = 128


class Compiler:
    """Any thread may call it, and no call waits for another's constraint."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: Vocabulary | None = None
        self._loading = threading.Lock()
        self._outcome = functools.lru_cache(_CACHED)(self._grammar_or_refusal)

    def compile(self, constraint: Constraint) -> Grammar:
        outcome = self._outcome(constraint)
        if isinstance(outcome, str):
            raise InvalidRequestError(outcome)
        return outcome

    def _grammar_or_refusal(self, constraint: Constraint) -> Grammar | str:
        """A refusal is returned so that it is cached too: a client may retry a hard schema."""
        try:
            with self._loading:
                vocabulary = self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer)
            if constraint.kind == "schema" and not vocabulary.can_write('{"":[]}'):
                raise InvalidRequestError(
                    "This model cannot write JSON: its tokenizer has no token for a brace or a "
                    "bracket. Use a list of choices or a regex."
                )
            return Grammar(constraint.kind, _try_alone(constraint, vocabulary), vocabulary)
        except InvalidRequestError as error:
            return str(error)


def _try_alone(constraint: Constraint, vocabulary: Vocabulary) -> str:
    """The constraint as Lark, once another process has shown that it is safe to compile."""
    task = {
        "kind": constraint.kind,
        "source": constraint.source,
        "special_tokens": [t for t in vocabulary.special_tokens.values() if t in constraint.source],
        "vocab_size": vocabulary.end_id,
        "seconds": MAX_COMPILE_SECONDS,
        "import_path": sys.path,
    }
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", trial.__file__],
            input=json.dumps(task).encode(),
            capture_output=True,
            timeout=_TRIAL_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(f"The process that checks a {constraint.kind} failed: {error}") from error
    if done.returncode == trial.TOO_SLOW:
        raise InvalidRequestError(
            f"The {constraint.kind} takes longer to compile than the limit of "
            f"{MAX_COMPILE_SECONDS:g} seconds. Make it simpler."
        )
    if done.returncode not in (0, 1):
        raise InvalidRequestError(
            f"The {constraint.kind} is too complex to compile, as one with a very long chain of "
            "rules or references is. Make it simpler."
        )
    if not done.stdout:
        cause = done.stderr.decode(errors="replace")[-300:]
        raise EngineError(f"The process that checks a {constraint.kind} failed: {cause}")
    answer: dict[str, str] = json.loads(done.stdout)
    if "error" in answer:
        raise refusal(constraint.kind, answer["error"])
    return answer["lark"]
