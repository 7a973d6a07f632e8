"""The version that `sagetext rollback` chose, as it is recorded in cdk.context.json."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.versions import VLLM_PLATFORMS
from sagetext.settings.cdk_context import CONTEXT_FILE
from sagetext.settings.model import Settings

FORMAT = 1
# How many characters of an image's tag name a version for people.
SHORT = 12


def rollback_key(names: Names) -> str:
    return f"sagetext:version:{names.name}"


@dataclass(frozen=True)
class Rollback:
    tag: str
    # These are empty for an image from before they were recorded.
    source: str = ""
    platform: str = ""
    # Digests of what the settings asked for at the time. An earlier sagetext recorded none.
    instead_of: Mapping[str, str] | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Rollback | None":
        """Raises SagetextError where the settings could not run that version."""
        key = rollback_key(settings.names)
        saved = settings.recorded.get(key)
        if saved is None:
            return None
        if not (
            isinstance(saved, dict)
            and saved.get("format") == FORMAT
            and re.fullmatch("[0-9a-f]{32}", str(saved.get("tag")))
            and isinstance(saved.get("instead_of"), dict | None)
        ):
            raise SagetextError(
                f"{key} in {CONTEXT_FILE} is not a version that this sagetext can read. Upgrade "
                f"sagetext, or run `{undo_command(settings)}`."
            )
        source, platform = str(saved.get("source", "")), str(saved.get("platform", ""))
        chosen = cls(saved["tag"], source, platform, saved.get("instead_of"))
        if problem := chosen.problem(settings):
            raise SagetextError(
                f"{settings.name} is rolled back to version {chosen.tag[:SHORT]}, which {problem}. "
                f"Put that setting back, or run `{undo_command(settings)}`."
            )
        return chosen

    def problem(self, settings: Settings) -> str | None:
        backend, needed = capabilities(settings.backend), "sagetext"
        can_run = backend.own_server
        if self.platform in VLLM_PLATFORMS:
            needed, can_run = "vllm", backend.keeps_checkpoints
        if not can_run or settings.existing_endpoint:
            return f"only an endpoint of the {needed} backend can run"
        if backend.own_server and self.platform and self.platform != settings.instance.platform:
            return f"was built for {self.platform}, and cannot run on {settings.instance_type}"
        return None

    def recorded(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def notice(self, settings: Settings) -> str:
        return f"{self._state(settings)}. To move on, run `{undo_command(settings)}`, and deploy."

    def outdated(self, settings: Settings, changed: Sequence[str]) -> str:
        return (
            f"{self._state(settings)}, which would ignore the change to {' and '.join(changed)}. "
            f"To deploy that change, run `{undo_command(settings)}` first. To keep to the version, "
            f"run `{rollback_command(settings, self.tag[:SHORT])}`."
        )

    def _state(self, settings: Settings) -> str:
        origin = f" ({self.source})" if self.source else ""
        return f"{settings.name} is rolled back to version {self.tag[:SHORT]}{origin}"


def undo_command(settings: Settings) -> str:
    return rollback_command(settings, "--undo")


def rollback_command(settings: Settings, *arguments: str) -> str:
    words = ["sagetext rollback", *arguments]
    words += [] if settings.names.is_main else [f"--model-name {settings.names.model}"]
    return " ".join([*words, *([f"-c env={settings.environment}"] if settings.environment else [])])
