"""The models that share an image with its own, as a layer on top of it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sagetext.contract.errors import SagetextError
from sagetext.contract.model_names import PLAIN_NAME
from sagetext.contract.tasks import GENERATION
from sagetext.contract.variables import ServerVariable
from sagetext.infra.image.context import BuildContext
from sagetext.lifecycle.guests import BASE_TAG_PREFIX, Entry, write_manifest
from sagetext.models.sources.address import ModelSource, S3Source, parse_source
from sagetext.models.sources.identity import guest_digest
from sagetext.settings import Settings
from sagetext.sizing.sharing import naming_the_guest


@dataclass(frozen=True)
class GuestModel:
    """A model that runs in another's server.

    Args:
        model: In any form that the host's takes. A LoRA adapter with no base of its own shares the
            host's weights.
        environment: The server's variables for this model, such as SAGETEXT_TASK. Default: none.
        label: How the settings name it. Default: none.
    """

    model: str | ModelSource
    environment: Mapping[str, str] = field(default_factory=dict)
    label: str = ""

    @property
    def source(self) -> ModelSource:
        return parse_source(self.model, Path.cwd()) if isinstance(self.model, str) else self.model

    @property
    def task(self) -> str:
        return self.environment.get(ServerVariable.TASK, GENERATION.name)


def guest_models(host: Settings) -> dict[str, GuestModel]:
    """The guests in the settings, with their recorded pins."""
    labels = {name: table.model for name, table in host.deployment.models.items()}
    return {
        name: GuestModel(source, host.guests[name].guest_environment, labels.get(name, ""))
        for name, source in host.guest_sources.items()
    }


class GuestLayer:
    """`host_tag` is that of the image without guests, which is built once and then built upon."""

    def __init__(
        self, guests: Mapping[str, GuestModel], host: ModelSource | None, host_tag: str
    ) -> None:
        self.host_tags = [host_tag, BASE_TAG_PREFIX + host_tag]
        self._contexts: dict[str, BuildContext] = {}
        self._entries: dict[str, Entry] = {}
        for name, guest in guests.items():
            with naming_the_guest(name):
                self._add(name, guest, host)
        digests = {name: [entry.digest, entry.plan] for name, entry in self._entries.items()}
        described = json.dumps([host_tag, digests], sort_keys=True)
        self.tag = hashlib.sha256(described.encode()).hexdigest()[:32]

    def _add(self, name: str, guest: GuestModel, host: ModelSource | None) -> None:
        if not PLAIN_NAME.fullmatch(name):
            raise SagetextError("A name has up to 64 lower-case letters, digits and . _ -")
        # Each file is an upload of its own, so one that many adapters have is sent once.
        context = self._contexts[name] = BuildContext(files={}, largest_in_zip=-1)
        context.add_guest(guest.source, guest.task, host)
        digest = guest_digest(guest.source, guest.task, guest.environment)
        self._entries[name] = Entry(digest, dict(guest.environment), guest.label, context.plan)

    @property
    def s3_sources(self) -> list[S3Source]:
        """Prefixes that lie side by side are given as the one above, since a policy is small."""
        sources = [each for own in self._contexts.values() for each in own.s3_sources.values()]
        groups: dict[tuple[str, str], list[S3Source]] = {}
        for source in sources:
            above = source.key.removesuffix("/").rpartition("/")[0]
            groups.setdefault((source.bucket, above), []).append(source)
        return [
            source
            for (bucket, above), group in groups.items()
            for source in ([S3Source(bucket, f"{above}/")] if above and group[1:] else group)
        ]

    def manifest(self, upload: Callable[[Path], str]) -> bytes:
        """`upload` gives a file's key in the CDK's bucket."""
        entries = {}
        for name, context in self._contexts.items():
            own = [
                {"path": place, "object": {"Key": upload(file)}}
                for place, file in context.files.items()
                if isinstance(file, Path)
            ]
            entries[name] = replace(self._entries[name], downloads=own + context.s3_downloads())
        return write_manifest(entries)
