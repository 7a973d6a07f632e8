"""A hash of some of sagetext's own files, for the keys of the cache entries that they make."""

import hashlib
from collections.abc import Collection, Iterable

from sagetext.host.paths import PACKAGE


def code_digest(patterns: Iterable[str], *, without: Collection[str] = ()) -> str:
    """`patterns` are globs, and `without` are paths, both from the package's folder."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in PACKAGE.glob(pattern)}):
        if path.relative_to(PACKAGE).as_posix() not in without:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
