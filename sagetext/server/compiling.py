"""Compiles grammars on threads of their own, so that a hard schema delays only its own caller."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from sagetext.contract.request.output_format import OutputFormat
from sagetext.engine.grammar import Constraint
from sagetext.engine.requests import QueueFullError

if TYPE_CHECKING:
    from sagetext.engine.engine import Engine
    from sagetext.engine.grammar.matching import Grammar

_THREADS = 8
MAX_WAITING = 256
_CONSTRAINTS: dict[str, Callable[[Any], Constraint]] = {
    "json": Constraint.json_schema,
    "regex": Constraint.regex,
    "choice": Constraint.choices,
    "grammar": Constraint.grammar,
}


class GrammarCompiler:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self._room = threading.Semaphore(MAX_WAITING)

    def submit(self, output_format: OutputFormat) -> "Future[Grammar]":
        if not self._room.acquire(blocking=False):
            raise QueueFullError
        future = self._threads.submit(self._compile, output_format)
        future.add_done_callback(lambda _: self._room.release())
        return future

    def _compile(self, output_format: OutputFormat) -> "Grammar":
        return self._engine.compile(_CONSTRAINTS[output_format.kind](output_format.value))
