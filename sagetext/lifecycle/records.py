"""What a deployment remembers between runs, in SSM parameters that belong to no stack."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING

from sagetext.contract.attributes import MAIN_MODEL
from sagetext.lifecycle.names import Names

if TYPE_CHECKING:
    from mypy_boto3_ssm import SSMClient


class Record(StrEnum):
    """Each has its own parameter, so that two writers never undo each other."""

    LAST_DEPLOY = "last-deploy"
    POSTPONED_UNTIL = "postponed-until"
    LAST_TEARDOWN = "last-teardown"
    # The expiry about which an email has gone out.
    WARNED_OF = "warned-of"
    VERSIONS = "versions"

    def parameter(self, names: Names) -> str:
        """A deploy and a postponement count for all of a deployment's models."""
        shared = self in (Record.LAST_DEPLOY, Record.POSTPONED_UNTIL)
        return (names.of(MAIN_MODEL) if shared else names).parameter_prefix + self


class Reason(StrEnum):
    EXPIRED = "expired"
    IDLE = "idle"
    REQUESTED = "requested"
    # The model has left the settings.
    DROPPED = "dropped"
    # The endpoint was deleted outside its stack, as in SageMaker's console.
    LOST = "lost"


class Outcome(StrEnum):
    STARTED = "started"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True)
class Teardown:
    """When and why the endpoint stack was last deleted. `detail` says why that failed."""

    at: datetime
    reason: Reason
    outcome: Outcome = Outcome.STARTED
    detail: str = ""


class Records:
    """Times carry their zone. A record that was never written reads as None."""

    def __init__(self, ssm: "SSMClient", names: Names) -> None:
        self._ssm = ssm
        self._names = names

    def time(self, record: Record) -> datetime | None:
        text = self.read(record)
        return datetime.fromisoformat(text) if text else None

    def set_time(self, record: Record, time: datetime) -> None:
        self.write(record, time.isoformat())

    def last_teardown(self) -> Teardown | None:
        text = self.read(Record.LAST_TEARDOWN)
        if not text:
            return None
        saved = json.loads(text)
        return Teardown(
            datetime.fromisoformat(saved["at"]),
            Reason(saved["reason"]),
            Outcome(saved["outcome"]),
            saved["detail"],
        )

    def set_last_teardown(self, teardown: Teardown) -> None:
        # A parameter holds 4 KB, and SSM reads double braces as a reference to another.
        detail = teardown.detail[:600].replace("{{", "{ {")
        saved = asdict(teardown) | {"at": teardown.at.isoformat(), "detail": detail}
        self.write(Record.LAST_TEARDOWN, json.dumps(saved))

    def clear(self) -> None:
        self._ssm.delete_parameters(Names=[record.parameter(self._names) for record in Record])

    def read(self, record: Record) -> str | None:
        try:
            return self._ssm.get_parameter(Name=record.parameter(self._names))["Parameter"]["Value"]
        except self._ssm.exceptions.ParameterNotFound:
            return None

    def write(self, record: Record, text: str) -> None:
        self._ssm.put_parameter(
            Name=record.parameter(self._names), Value=text, Type="String", Overwrite=True
        )


def recorded_models(ssm: "SSMClient", names: Names) -> list[Names]:
    """The deployment's models that have a record, whether or not they still have stacks."""
    path = names.of(MAIN_MODEL).parameter_prefix
    pages = ssm.get_paginator("get_parameters_by_path").paginate(
        Path=path.rstrip("/"), Recursive=True
    )
    recorded = (each["Name"] for page in pages for each in page["Parameters"])
    models = {
        name.removeprefix(path).rpartition("/")[0] for name in recorded if name.startswith(path)
    }
    return [names.of(model or MAIN_MODEL) for model in sorted(models)]
