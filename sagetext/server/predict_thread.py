"""One thread for code that is not the engine's: a user's handler, or a predictor."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from sagetext.contract.deadlines import MAX_TIMEOUT
from sagetext.engine.errors import QueueFullError
from sagetext.server.work import Cancel, OnEvent, Work

_DEFAULT_QUEUE = 64
# No caller waits this long, and only a new process can end the call.
STUCK_SECONDS = 2 * MAX_TIMEOUT

# Gives a result for each input. The length of an input is its count of tokens.
RunBatch = Callable[[Sequence[Any]], Any]


@dataclass(eq=False)
class _Call:
    function: Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)
    # A call cannot be divided, and counts as short.
    tokens_left = 0


@dataclass(eq=False)
class _Inputs:
    """Its future stays pending until the last result, so that it can be cancelled midway."""

    run: RunBatch
    inputs: Sequence[Sized]
    batch_tokens: int
    tokens_left: int
    results: list[Any] = field(default_factory=list)
    future: Future[Any] = field(default_factory=Future)


class PredictThread:
    """Runs calls one at a time, so they need not be thread-safe.

    Unlike an executor's, its thread is a daemon: a handler that hangs cannot stop the exit.
    """

    def __init__(self, max_queue: int | None = None) -> None:
        self._room = threading.Semaphore((max_queue or _DEFAULT_QUEUE) + 1)
        # The oldest first, with those that are running.
        self._jobs: list[_Call | _Inputs] = []
        self._changed = threading.Condition()
        self._closed = False
        self._busy_since: float | None = None
        threading.Thread(target=self._run, name="worker", daemon=True).start()

    @property
    def queued(self) -> int:
        return max(len(self._jobs) - (self._busy_since is not None), 0)

    @property
    def stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > STUCK_SECONDS

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        return self._add(_Call(function))

    def submit_inputs(
        self, run: RunBatch, inputs: Sequence[Sized], batch_tokens: int
    ) -> Future[list[Any]]:
        """Runs them in batches, which they share with other requests for the same `run`."""
        return self._add(_Inputs(run, inputs, batch_tokens, sum(map(len, inputs))))

    def close(self) -> None:
        """Calls that were submitted still run. Unfinished inputs are dropped."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _add(self, job: _Call | _Inputs) -> Future[Any]:
        def release(_: Future[Any]) -> None:
            with self._changed:
                self._jobs.remove(job)
            self._room.release()

        if not self._room.acquire(blocking=False):
            raise QueueFullError
        with self._changed:
            job.future.add_done_callback(release)
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def _runnable(self) -> list[_Call | _Inputs]:
        # A job is cancelled a moment before it leaves the list.
        live = (job for job in self._jobs if not job.future.done())
        return [job for job in live if isinstance(job, _Call) or not self._closed]

    def _run(self) -> None:
        # Turns go to the oldest and to the shortest alike. So a query never waits for a whole
        # corpus, and a stream of queries never keeps the corpus from finishing.
        for shortest_first in itertools.cycle((False, True)):
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._runnable())
                jobs = self._runnable()
            if not jobs:
                return
            if shortest_first:
                jobs.sort(key=lambda job: job.tokens_left)
            self._busy_since = time.monotonic()
            first = jobs[0]
            if isinstance(first, _Call):
                _call(first)
            else:
                _run_batch([j for j in jobs if isinstance(j, _Inputs) and j.run == first.run])
            self._busy_since = None
            # A finished request's inputs and results would otherwise stay until the next.
            del jobs, first


def _call(job: _Call) -> None:
    if not job.future.set_running_or_notify_cancel():
        return
    try:
        job.future.set_result(job.function())
    except Exception as error:
        job.future.set_exception(error)
    except BaseException as error:
        # A handler's `sys.exit` fails its request, not the server.
        failure = RuntimeError(f"{type(error).__name__} was raised")
        failure.__cause__ = error
        job.future.set_exception(failure)


def _run_batch(jobs: Sequence[_Inputs]) -> None:
    """Fills one batch from the jobs in their order. Its first input is taken, however long."""
    batch: list[tuple[_Inputs, Sized]] = []
    room = jobs[0].batch_tokens
    for job in jobs:
        for one in itertools.islice(job.inputs, len(job.results), None):
            if batch and len(one) > room:
                break
            batch.append((job, one))
            room -= len(one)
    failure = None
    try:
        results = jobs[0].run([one for _, one in batch])
        for (job, one), result in zip(batch, results, strict=True):
            job.results.append(result)
            job.tokens_left -= len(one)
    except Exception as error:
        failure = error
    for job in dict.fromkeys(job for job, _ in batch):
        ended = failure or len(job.results) == len(job.inputs)
        if ended and job.future.set_running_or_notify_cancel():
            if failure:
                job.future.set_exception(failure)
            else:
                job.future.set_result(job.results)


@dataclass
class Prediction(Work):
    """Work for the thread. `submit` takes the deadline, and `word` makes a reply of the result."""

    submit: Callable[[float | None], Future[Any]]
    word: Callable[[Any], Any]
    prompt_tokens: int = 0
    reply_bytes: int = 0

    def start(self, on_event: OnEvent, deadline: float | None) -> Cancel:
        def finished(future: Future[Any]) -> None:
            if not future.cancelled():
                error = future.exception()
                on_event(error if isinstance(error, Exception) else None)

        self._future = self.submit(deadline)
        self._future.add_done_callback(finished)
        return self._future.cancel

    def reply(self) -> Any:
        return self.word(self._future.result())
