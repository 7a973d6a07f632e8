"""A deployment's stacks: their states, when they last changed, and so when its endpoint expires."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, TypeAlias

from botocore.exceptions import ClientError

from sagetext.lifecycle.durations import format_duration, parse_duration
from sagetext.lifecycle.names import DEPLOYMENT_TAG, Names
from sagetext.lifecycle.records import Record, Records

if TYPE_CHECKING:
    from mypy_boto3_cloudformation import CloudFormationClient
    from mypy_boto3_cloudformation.type_defs import StackTypeDef

    LiveStack: TypeAlias = StackTypeDef
else:
    # The stubs are not installed with the package.
    LiveStack = dict

NEVER = "never"
# A build takes an hour at most, and an endpoint that will start has done so by then. A
# certificate that cannot be validated holds its stack for up to three days.
STUCK_AFTER = timedelta(hours=2)


def format_lifetime(lifetime: timedelta | None) -> str:
    return format_duration(lifetime) if lifetime else NEVER


def parse_lifetime(text: str) -> timedelta | None:
    """Reads the teardown stack's outputs."""
    return None if text == NEVER else parse_duration(text)


def describe_stack(cloudformation: "CloudFormationClient", name: str) -> LiveStack | None:
    """None where there is no such stack. Any other refusal is raised."""
    try:
        stack = cloudformation.describe_stacks(StackName=name)["Stacks"][0]
    except ClientError as error:
        if "does not exist" in error.response["Error"].get("Message", ""):
            return None
        raise
    return None if stack["StackStatus"] == "DELETE_COMPLETE" else stack


def describe_stacks(cloudformation: "CloudFormationClient", *models: Names) -> dict[str, LiveStack]:
    """Those of these models' stacks that exist, by name. The shared ones are among them."""
    wanted = dict.fromkeys(name for names in models for name in names.stacks)
    found = {name: describe_stack(cloudformation, name) for name in wanted}
    return {name: stack for name, stack in found.items() if stack}


def live_template(cloudformation: "CloudFormationClient", name: str) -> str:
    """As text to search. Empty where there is no such stack."""
    if describe_stack(cloudformation, name) is None:
        return ""
    return str(cloudformation.get_template(StackName=name)["TemplateBody"])


def stack_owner(stack: LiveStack) -> str | None:
    """The deployment that the stack belongs to, or None for somebody else's stack."""
    return next((t["Value"] for t in stack.get("Tags", []) if t["Key"] == DEPLOYMENT_TAG), None)


def in_progress(stack: LiveStack) -> bool:
    # A change set that nobody ran leaves its stack in review for ever, which must not block expiry.
    status = stack["StackStatus"]
    return status.endswith("_IN_PROGRESS") and status != "REVIEW_IN_PROGRESS"


def can_be_deleted(stack: LiveStack) -> bool:
    """CloudFormation can break off a creation, but no other change."""
    return not in_progress(stack) or stack["StackStatus"] == "CREATE_IN_PROGRESS"


def last_deployed(stack: LiveStack) -> datetime:
    """When its last creation or update began, which can be long before that ended."""
    return stack.get("LastUpdatedTime") or stack["CreationTime"]


def is_stuck(stack: LiveStack, now: datetime) -> bool:
    began = max(last_deployed(stack), stack.get("DeletionTime") or stack["CreationTime"])
    return in_progress(stack) and now - began >= STUCK_AFTER


@dataclass(frozen=True)
class Clock:
    """`started` is the last change to any stack, or the last `sagetext deploy`."""

    started: datetime
    postponed_until: datetime | None = None

    def due(self, lifetime: timedelta) -> datetime:
        """When a lifetime runs out. A postponement can only make that later."""
        end = self.started + lifetime
        return max(end, self.postponed_until or end)


def read_clock(stacks: Iterable[LiveStack], records: Records) -> Clock:
    """Needs at least one stack."""
    changes = [last_deployed(stack) for stack in stacks]
    # A deploy with no change moves no stack's time, so `sagetext deploy` leaves a record.
    if last_deploy := records.time(Record.LAST_DEPLOY):
        changes.append(last_deploy)
    return Clock(max(changes), records.time(Record.POSTPONED_UNTIL))
