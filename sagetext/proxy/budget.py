"""A key's `daily_tokens`. A request reserves the most it could use, and gives back the rest."""

import math
import random
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial

from botocore.exceptions import BotoCoreError, ClientError

from sagetext.contract.allowance import Allowance, tokens_needed
from sagetext.contract.attributes import TOKEN_LIMIT_HEADER, TOKENS_LEFT_HEADER
from sagetext.contract.errors import ApiError
from sagetext.contract.logs import log
from sagetext.proxy.adapters.base import Call
from sagetext.proxy.capture.streams import completes
from sagetext.proxy.deadline import DeadlineError, by
from sagetext.proxy.endpoint import Endpoint
from sagetext.proxy.failures import error_code
from sagetext.proxy.ledger import Day, Hold, Ledger, row_of, today

# OpenAI's code for a quota that waiting a moment will not restore.
SPENT = "insufficient_quota"

Answer = bytes | Iterator[bytes]

_DAY_SECONDS = 24 * 3600
_LEDGER_SECONDS = 3.0
# A first guess at a request: a token for every few bytes, and a chat template's own words.
_BYTES_A_TOKEN = 3
_TEMPLATE_TOKENS = 32
_USUAL_LENGTH = 100
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "length")
# A guess that proves too small costs a second call. A third is for a budget that ran low between.
_CALLS = 3
# Other requests of the same key can take the last tokens between a look and a reservation.
_RESERVATIONS = 4
# The pause before a request that found the tokens reserved looks again, which then doubles.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 1.0
# It waits at most this share of its time, so that the rest is enough for its reply.
_WAITING_SHARE = 0.25


class Budget:
    """One request's use of it. `deadline` is when the reply must leave, on the monotonic clock."""

    def __init__(self, ledger: Ledger | None, key: str, limit: int, deadline: float) -> None:
        if ledger is None:
            raise ValueError("A key has daily_tokens, and there is no table to count them in.")
        self._ledger, self._limit, self._deadline = ledger, limit, deadline
        self._patience = time.monotonic() + (deadline - time.monotonic()) * _WAITING_SHARE
        # A request that runs past midnight counts for the day on which it began.
        self._row = row_of(key, today())
        self._hold: Hold | None = None
        self._left: int | None = None

    @property
    def headers(self) -> dict[str, str]:
        """A stream's leave before its end, so they count all that it has reserved as used."""
        if self._left is None:
            return {}
        left = max(self._left - (self._hold.tokens if self._hold else 0), 0)
        return {TOKEN_LIMIT_HEADER: str(self._limit), TOKENS_LEFT_HEADER: str(left)}

    def spend(self, call: Call, endpoint: Endpoint, ask: Callable[[], Answer]) -> Answer:
        """Asks within an allowance. Whoever sends a stream calls `settle`, however that ends."""
        wanted, least = _guess(call), 1
        for _ in range(_CALLS):
            allowance = endpoint.allowance = self._reserve(wanted, least)
            endpoint.token_counts = {}
            try:
                answer = ask()
            except ApiError as error:
                # A request that ran out of time has kept the model busy. Other failures are free.
                self.settle(endpoint, used=None if error.status == 504 else 0)
                if (needed := tokens_needed(error)) is None:
                    raise
                if allowance.is_last:
                    raise self._spent(needed) from None
                wanted = least = needed
            else:
                if not isinstance(answer, bytes):
                    return self._settling(call, endpoint, answer)
                self.settle(endpoint)
                return answer
        raise _busy()

    def settle(self, endpoint: Endpoint, used: int | None = None) -> None:
        """By default it charges the server's count, and all that was reserved if there is none."""
        if (hold := self._hold) is None:
            return
        if used is None:
            used = sum(endpoint.token_counts.values()) if endpoint.token_counts else hold.tokens
        try:
            day = self._in_time(partial(self._ledger.settle, self._row, hold, used))
            self._left = self._limit - day.spent
        except ApiError:
            # The caller still gets the reply, and what was reserved stays spent.
            self._left = (self._left or 0) - hold.tokens
        self._hold = None

    def _settling(self, call: Call, endpoint: Endpoint, parts: Iterator[bytes]) -> Iterator[bytes]:
        """It settles before the last event, on which a caller may at once send its next request."""
        for part in parts:
            if completes(call.route, part):
                self.settle(endpoint)
            yield part

    def _reserve(self, wanted: int, least: int) -> Allowance:
        """`wanted` tokens, or as many as are free. Fewer than `least` only if they are the last."""
        tokens, pause, races = min(wanted, self._limit), _FIRST_PAUSE, 0
        while races < _RESERVATIONS:
            ends = math.ceil(time.time() + self._deadline - time.monotonic())
            hold = Hold(secrets.token_hex(8), tokens, ends)
            day = self._in_time(partial(self._ledger.reserve, self._row, hold, self._limit))
            self._left = self._limit - day.spent
            if hold in day.holds:
                self._hold = hold
                return Allowance(tokens, is_last=tokens >= self._left)
            if self._left <= 0:
                raise self._spent(None)
            free = self._limit - day.taken
            if free >= least or not day.held:
                tokens, races = min(wanted, free), races + 1
                continue
            # Requests that are running hold the tokens, and will give back what they do not use.
            if time.monotonic() + pause > self._patience:
                break
            time.sleep(pause * random.uniform(0.5, 1))
            tokens, pause = min(wanted, self._left), min(2 * pause, _LONGEST_PAUSE)
        raise _busy()

    def _in_time(self, write: Callable[[], Day]) -> Day:
        try:
            return by(min(self._deadline, time.monotonic() + _LEDGER_SECONDS), write)
        except (BotoCoreError, ClientError, DeadlineError) as error:
            cause = "timeout" if isinstance(error, DeadlineError) else error_code(error)
            log("budget_failed", level="ERROR", cause=cause)
            message = "This key's tokens could not be counted, so nothing was run. Try again."
            raise ApiError(503, message, retry_after=1) from None

    def _spent(self, needed: int | None) -> ApiError:
        left = max(self._left or 0, 0)
        message = f"This key has used its {self._limit:,} tokens for today. More come at 00:00 UTC."
        if needed and left:
            message = (
                f"This request could use {needed:,} tokens, and this key has {left:,} left of its "
                f"{self._limit:,} a day. Send less text or ask for fewer tokens. The count starts "
                "again at 00:00 UTC."
            )
        until_midnight = math.ceil(_DAY_SECONDS - time.time() % _DAY_SECONDS)
        return ApiError(429, message, code=SPENT, retry_after=until_midnight)


def _busy() -> ApiError:
    message = "This key's other requests have reserved what is left of its tokens for today."
    return ApiError(429, f"{message} Try again once they have ended.", retry_after=2)


def _guess(call: Call) -> int:
    prompt = len(call.body) // _BYTES_A_TOKEN + _TEMPLATE_TOKENS
    if not call.route.generates:
        return prompt
    lengths = (call.payload.get(name) for name in _LENGTH_FIELDS)
    return prompt + next((n for n in lengths if isinstance(n, int) and n > 0), _USUAL_LENGTH)
