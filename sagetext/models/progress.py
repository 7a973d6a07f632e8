"""Progress on stderr: a bar for work that is measured in bytes, or one line."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def byte_progress(description: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each step's size. Quick work shows nothing."""
    with tqdm(
        desc=description, total=total, unit="B", unit_scale=True, delay=2, mininterval=1
    ) as bar:
        yield bar.update


def notice(line: str) -> None:
    tqdm.write(line, file=sys.stderr)
