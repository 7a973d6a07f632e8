"""A deadline on a whole call. boto3's timeouts cover each read, so a slow reply outlasts them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")


class DeadlineError(Exception):
    pass


def until(deadline: float, source: Generator[T, None, None]) -> Generator[T, None, None]:
    """The items of `source`, read on another thread. `deadline` is on the monotonic clock."""
    items: queue.SimpleQueue[tuple[T] | Exception | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def pump() -> None:
        try:
            with contextlib.closing(source):
                for item in source:
                    if abandoned.is_set():
                        break
                    items.put((item,))
        except Exception as error:
            items.put(error)
        else:
            items.put(None)

    threading.Thread(target=pump, daemon=True).start()
    try:
        while (left := deadline - time.monotonic()) > 0:
            try:
                entry = items.get(timeout=left)
            except queue.Empty:
                break
            if entry is None:
                return
            if isinstance(entry, Exception):
                raise entry
            yield entry[0]
        raise DeadlineError
    finally:
        abandoned.set()


def by(deadline: float, call: Callable[[], T]) -> T:
    """As `until`, for one result."""

    def run() -> Generator[T, None, None]:
        yield call()

    (result,) = until(deadline, run())
    return result
