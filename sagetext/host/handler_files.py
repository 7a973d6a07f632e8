"""Which of a handler's files are deployed. The build and `sagetext local` must agree on it."""

from collections.abc import Iterator
from pathlib import Path

# The CDK writes to cdk.out, so a folder that held it would get a new tag at every synthesis.
_GENERATED = ("__pycache__", "cdk.out", "node_modules")


def files_under(top: Path) -> Iterator[Path]:
    """Hidden files stay on this machine, since `.env` and `.git` are where secrets lie."""
    if top.is_file():
        yield top
    elif top.is_dir():
        for child in sorted(top.iterdir()):
            if not child.name.startswith(".") and child.name not in _GENERATED:
                yield from files_under(child)
