"""Finding captures by their names, and reading or deleting them, a few at a time."""

import heapq
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from sagetext.contract.errors import SagetextError
from sagetext.contract.model_names import folded_name
from sagetext.lifecycle.batching import batched
from sagetext.proxy.capture.records import VERSION, RecordName, Store, digest, time_prefix

T = TypeVar("T")

_READS_IN_A_BATCH = 256
# S3 deletes a thousand files in one call, and a request has up to two.
_DELETIONS_IN_A_BATCH = 500


class Files(NamedTuple):
    """Those of one request, by their kind. Feedback can outlive the request that it is about."""

    request: str
    store: Store
    names: dict[str, str]

    def read(self, kind: str) -> dict[str, Any] | None:
        """Raises ValueError for a damaged file."""
        data = self.store.get(self.names[kind]) if kind in self.names else None
        if data is None:
            return None
        record = json.loads(data)
        if not isinstance(record, dict) or "version" not in record:
            raise ValueError("It is no record.")
        if record["version"] != VERSION:
            raise SagetextError(
                f"{self.store}/{self.names[kind]} was written by a later sagetext, in version "
                f"{record['version']!r} of the format. Upgrade sagetext to read it."
            )
        return record


@dataclass(frozen=True)
class Selection:
    """What a file's name can tell. None selects everything."""

    since: datetime | None = None
    until: datetime | None = None
    key: str | None = None
    user: str | None = None
    model: str | None = None

    def find(self, stores: Sequence[Store]) -> Iterator[Files]:
        """The oldest first."""
        return heapq.merge(*map(self._find_in, stores), key=lambda files: files.request)

    def _find_in(self, store: Store) -> Iterator[Files]:
        names = store.names(after=time_prefix(self.since) if self.since else "")
        if self.until:
            names = itertools.takewhile(time_prefix(self.until).__gt__, names)
        # The settings fold a key's name to lower case, and an IAM role's stays as it is.
        keys = self.key and {digest(self.key), digest(self.key.lower())}
        user = self.user and digest(self.user)
        parsed = ((RecordName.parse(name), name) for name in names)
        wanted = (
            (record, name)
            for record, name in parsed
            if record
            and (not keys or record.key in keys)
            and (not user or record.user == user)
            and (not self.model or record.model == folded_name(self.model))
        )
        for request, group in itertools.groupby(wanted, lambda pair: pair[0].request):
            yield Files(request, store, {record.kind: name for record, name in group})


@dataclass(frozen=True)
class Scores:
    """With a bound, a request that has no score is left out."""

    lowest: float | None = None
    highest: float | None = None
    # Whether a corrected reply passes whatever its score, which was for the reply it replaces.
    or_corrected: bool = False

    def admit(self, feedback: dict[str, Any] | None) -> bool:
        if self.lowest is None and self.highest is None and not self.or_corrected:
            return True
        if feedback is None:
            return False
        if self.or_corrected and feedback["correction"] is not None:
            return True
        if self.lowest is None and self.highest is None:
            return False
        highest = 1 if self.highest is None else self.highest
        return bool((self.lowest or 0) <= feedback["score"] <= highest)


def read_each(found: Iterable[Files], read: Callable[[Files], T], threads: int) -> Iterator[T]:
    """In order. A bucket needs `threads`, since each file is a call of its own."""
    if threads == 1:
        yield from map(read, found)
        return
    with ThreadPoolExecutor(threads) as pool:
        for batch in batched(found, _READS_IN_A_BATCH):
            yield from pool.map(read, batch)


def delete(
    selection: Selection, stores: Sequence[Store], on_progress: Callable[[int], object]
) -> int:
    """Gives the number of requests whose files were deleted."""
    deleted = 0
    for store in stores:
        for batch in batched(selection.find([store]), _DELETIONS_IN_A_BATCH):
            store.delete([name for files in batch for name in files.names.values()])
            deleted += len(batch)
            on_progress(len(batch))
    return deleted
