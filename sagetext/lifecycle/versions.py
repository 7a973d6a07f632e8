"""What each image in a model's repository was made from. ECR itself knows only when."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from sagetext.lifecycle.names import Names
from sagetext.lifecycle.records import Record, Records, recorded_models

if TYPE_CHECKING:
    from mypy_boto3_ssm import SSMClient

FORMAT = 1
# An SSM parameter's limit.
_MAX_BYTES = 4096
_LONGEST_SOURCE = 200


@dataclass(frozen=True)
class Origin:
    # The `model` setting, with its pin.
    source: str = ""
    # As in the header x-sagetext-weights.
    fingerprint: str = ""
    # One of `Platform`.
    platform: str = ""


class Versions:
    """One SSM parameter for each model. Only the image stack's function writes it."""

    def __init__(self, ssm: "SSMClient", names: Names) -> None:
        self._ssm, self._names = ssm, names
        self._records = Records(ssm, names)

    def origins(self) -> dict[str, Origin]:
        """By image tag, oldest first. It may name images that have been pruned."""
        saved = json.loads(self._records.read(Record.VERSIONS) or "{}")
        return {tag: Origin(**origin) for tag, origin in saved.get("images", {}).items()}

    def add(self, tag: str, origin: Origin) -> None:
        # SSM reads double braces as a reference to another parameter.
        source = origin.source[:_LONGEST_SOURCE].replace("{", "%7B").replace("}", "%7D")
        images = {name: asdict(each) for name, each in self.origins().items() if name != tag}
        images[tag] = asdict(origin) | {"source": source}
        while len(text := json.dumps({"format": FORMAT, "images": images}, indent=0)) > _MAX_BYTES:
            del images[next(iter(images))]
        self._records.write(Record.VERSIONS, text)

    def in_other_models(self, tag: str) -> Iterator[tuple[Names, Origin]]:
        """The deployment's other models that have built this image."""
        for names in recorded_models(self._ssm, self._names):
            if names != self._names and (origin := Versions(self._ssm, names).origins().get(tag)):
                yield names, origin
