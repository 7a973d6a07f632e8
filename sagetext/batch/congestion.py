"""Finds how many requests at once a deployment bears, as TCP finds a link's capacity."""

import contextlib
import heapq
import threading
import time
from collections.abc import Iterator


class CongestionWindow:
    """Slow start, then additive increase and multiplicative decrease."""

    def __init__(self, most: int) -> None:
        self.size = 1.0
        self._most = most
        self._slow_start = True
        self._open = 0
        self._waiting: list[int] = []
        self._paused_until = 0.0
        # Counts the decreases. Requests that were refused together cause only one.
        self._round = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def turn(self, row: int) -> Iterator[int]:
        """Waits for room, and gives the round to pass to `refused`.

        The earliest row goes first. A reply cannot be written before those of earlier rows, so
        any other order would waste the last of a quota.
        """
        with self._changed:
            heapq.heappush(self._waiting, row)
            while True:
                pause = self._paused_until - time.monotonic()
                if pause <= 0 and self._open < int(self.size) and self._waiting[0] == row:
                    break
                self._changed.wait(pause if pause > 0 else None)
            heapq.heappop(self._waiting)
            self._changed.notify_all()
            self._open += 1
            started_in = self._round
        try:
            yield started_in
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify_all()

    def answered(self) -> None:
        with self._changed:
            self.size = min(self.size + (1 if self._slow_start else 1 / self.size), self._most)

    def refused(self, started_in: int, pause: float) -> None:
        """No request at all is sent for `pause` seconds."""
        with self._changed:
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            if started_in == self._round:
                self._round += 1
                self._slow_start = False
                self.size = max(self.size / 2, 1)
