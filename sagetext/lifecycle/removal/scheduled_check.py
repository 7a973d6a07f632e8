"""One scheduled check of a deployment, which deletes each endpoint stack when that is due.

It may run at any moment and any number of times. Whatever it cannot find out, it takes as a
reason to delete nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum
from typing import TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError

from sagetext.contract.logs import log
from sagetext.lifecycle.models import models_among, stack_names, unwanted_stacks
from sagetext.lifecycle.names import VARIANT, Names
from sagetext.lifecycle.records import Outcome, Reason, Record, Records, Teardown
from sagetext.lifecycle.removal.expiry import (
    Clock,
    LiveStack,
    can_be_deleted,
    describe_stacks,
    in_progress,
    is_stuck,
    last_deployed,
    read_clock,
    stack_owner,
)
from sagetext.lifecycle.removal.idleness import had_requests
from sagetext.lifecycle.removal.lost_endpoints import IN_TRANSIT, endpoint_is_lost
from sagetext.lifecycle.removal.notices import Notices

if TYPE_CHECKING:
    from boto3 import Session
    from mypy_boto3_cloudformation import CloudFormationClient

# Between two stacks of one deploy nothing is in progress, so a quiet period must also pass.
STILL_FOR = timedelta(minutes=10)
WARN_BEFORE = timedelta(hours=1)


class Variable(StrEnum):
    """The function's environment."""

    DEPLOYMENT_NAME = "DEPLOYMENT_NAME"
    EXPIRES_AFTER = "EXPIRES_AFTER"
    IDLE_AFTER = "IDLE_AFTER"
    TOPIC_ARN = "TOPIC_ARN"
    # A JSON list of the further models in the settings. Without it, none is looked for.
    MODELS = "MODELS"
    # A JSON list of the models that are served by an `existing_endpoint`.
    UNHOSTED = "UNHOSTED"


class Finding(StrEnum):
    NO_ENDPOINT = "no_endpoint"
    CHANGING = "changing"
    NOT_DUE = "not_due"
    REFUSED = "refused"
    DELETING = "deleting"


@dataclass(frozen=True)
class Lifetimes:
    """None stands for never."""

    expires_after: timedelta | None = None
    idle_after: timedelta | None = None

    @property
    def shortest(self) -> timedelta | None:
        return min(filter(None, (self.expires_after, self.idle_after)), default=None)


class Snapshot:
    """A deployment's stacks at one moment, so that deleting one does not put off the others.

    `wanted` has the further models in the settings. With None, it holds the main model alone.
    `unhosted` has each model that is served by an `existing_endpoint`.
    """

    def __init__(
        self,
        cloudformation: "CloudFormationClient",
        names: Names,
        wanted: Collection[str] | None,
        unhosted: Collection[str] = (),
    ) -> None:
        self._cloudformation = cloudformation
        self._wanted, self._unhosted = wanted or (), unhosted
        self._last_events: dict[str, datetime] = {}
        known = [stack for model in wanted or () for stack in names.of(model).own_stacks]
        if wanted is not None:
            try:
                known += stack_names(cloudformation)
            except ClientError as error:
                log("stacks_unlisted", level="ERROR", error=str(error))
        self.models = models_among(names, known)
        found = describe_stacks(cloudformation, *self.models)
        ours = {name for name, stack in found.items() if stack_owner(stack) == names.deployment}
        # An app of one's own tags no stack, so there the main model's are known by name alone.
        if names.teardown_stack not in ours:
            ours |= set(names.stacks)
        self.stacks = {name: stack for name, stack in found.items() if name in ours}

    def unwanted(self, names: Names) -> tuple[str, ...]:
        api_stack = self.stacks.get(names.api_stack)
        return unwanted_stacks(names, api_stack, self._wanted, self._unhosted)

    def last_event(self, stack_name: str) -> datetime:
        if stack_name not in self._last_events:
            events = self._cloudformation.describe_stack_events(StackName=stack_name)["StackEvents"]
            self._last_events[stack_name] = max(event["Timestamp"] for event in events)
        return self._last_events[stack_name]


class Watch:
    """Of one model. Any change to any of the deployment's stacks counts as a deploy."""

    def __init__(
        self, session: "Session", names: Names, lifetimes: Lifetimes, topic_arn: str | None = None
    ) -> None:
        self._names = names
        self._lifetimes = lifetimes
        self._cloudformation = session.client("cloudformation")
        self._cloudwatch = session.client("cloudwatch")
        self._sagemaker = session.client("sagemaker")
        self._records = Records(session.client("ssm"), names)
        self._notices = Notices(session.client("sns"), topic_arn, names)

    def look(self, now: datetime, snapshot: Snapshot) -> Finding:
        stacks, unwanted = snapshot.stacks, snapshot.unwanted(self._names)
        dropped = bool(unwanted)
        stack = stacks.get(self._names.endpoint_stack)
        self._follow_up(stack)
        if stack is None and self._names.image_stack in unwanted:
            # The image goes once the endpoint that ran it has gone.
            stack = stacks.get(self._names.image_stack)
        if stack is None or stack["StackStatus"] == "REVIEW_IN_PROGRESS":
            return Finding.NO_ENDPOINT
        # It serves nobody, so there is no deploy to wait for: the next one needs it gone.
        if not dropped and self._is_lost(stack):
            return self._delete(stack, Teardown(now, Reason.LOST))
        # A stuck stack must not keep an endpoint billing for days.
        heeded = [name for name, each in stacks.items() if not is_stuck(each, now)]
        if any(in_progress(stacks[name]) for name in heeded):
            return Finding.CHANGING

        clock = read_clock(stacks.values(), self._records)
        if not dropped:
            self._warn(clock, now)
        reason = Reason.DROPPED if dropped else self._reason(clock, now, snapshot)
        if reason is None:
            return Finding.NOT_DUE
        # A stack's own time is when its change began, which can be an hour before it ended.
        still_for = min(STILL_FOR, self._lifetimes.shortest or STILL_FOR)
        if any(now - snapshot.last_event(name) < still_for for name in heeded):
            return Finding.CHANGING
        # A gate keeps restarting the clock while it evaluates a model that is in no settings.
        if dropped and now - clock.started < STILL_FOR:
            return Finding.CHANGING
        return self._delete(stack, Teardown(now, reason))

    def _is_lost(self, stack: LiveStack) -> bool:
        try:
            return endpoint_is_lost(self._sagemaker, self._names, stack)
        except (BotoCoreError, ClientError) as error:
            # An expiry needs nothing of SageMaker, and must go ahead.
            log("endpoint_unread", level="ERROR", model=self._names.model, error=str(error))
            return False

    def _reason(self, clock: Clock, now: datetime, snapshot: Snapshot) -> Reason | None:
        expires_after, idle_after = self._lifetimes.expires_after, self._lifetimes.idle_after
        if expires_after and now >= clock.due(expires_after):
            return Reason.EXPIRED
        if not idle_after or now < clock.due(idle_after):
            return None
        return Reason.IDLE if self._idle(now - idle_after, now, snapshot) else None

    def _idle(self, since: datetime, now: datetime, snapshot: Snapshot) -> bool:
        names, variants = self._names, []
        if not is_stuck(snapshot.stacks[names.endpoint_stack], now):
            endpoint = self._sagemaker.describe_endpoint(EndpointName=names.endpoint)
            variants = [each["VariantName"] for each in endpoint.get("ProductionVariants", [])]
            if endpoint["EndpointStatus"] in IN_TRANSIT:
                return False
            # The minutes that a new or updated endpoint took to start were not idle ones.
            if snapshot.last_event(names.endpoint_stack) > since:
                return False
        return not had_requests(self._cloudwatch, names, variants or [VARIANT], since, now)

    def _warn(self, clock: Clock, now: datetime) -> None:
        lifetime = self._lifetimes.expires_after
        if lifetime is None:
            return
        due = clock.due(lifetime)
        soon = due - min(WARN_BEFORE, lifetime / 2) <= now < due
        if soon and self._records.time(Record.WARNED_OF) != due and self._notices.expiring(due):
            self._records.set_time(Record.WARNED_OF, due)

    def _delete(self, stack: LiveStack, teardown: Teardown) -> Finding:
        if stack.get("EnableTerminationProtection"):
            self._fail(stack, teardown, "Termination protection is on for its stack.")
            return Finding.REFUSED
        try:
            if stack["StackStatus"] == "UPDATE_IN_PROGRESS":
                # It is stuck. A later check deletes it, once it has rolled back.
                self._cloudformation.cancel_update_stack(StackName=stack["StackId"])
                return Finding.CHANGING
            if not can_be_deleted(stack):
                self._fail(stack, teardown, f"Its stack is stuck in {stack['StackStatus']}.")
                return Finding.REFUSED
            # By id, so that a stack which has just taken the same name is safe.
            self._cloudformation.delete_stack(StackName=stack["StackId"])
        except ClientError as error:
            self._fail(stack, teardown, error.response["Error"].get("Message", str(error)))
            return Finding.REFUSED
        is_endpoint = stack["StackName"] == self._names.endpoint_stack
        if is_endpoint and not self._known_to_fail(stack):
            self._records.set_last_teardown(teardown)
        return Finding.DELETING

    def _follow_up(self, stack: LiveStack | None) -> None:
        """DeleteStack only starts a deletion, so a later check finds out how it ended."""
        teardown = self._records.last_teardown()
        if teardown is None or teardown.outcome is Outcome.DONE:
            return
        if stack is None:
            if self._notices.torn_down(teardown):
                self._records.set_last_teardown(replace(teardown, outcome=Outcome.DONE, detail=""))
        elif stack["CreationTime"] > teardown.at:
            # Someone has deployed it again already, and needs no email.
            self._records.set_last_teardown(replace(teardown, outcome=Outcome.DONE, detail=""))
        elif stack["StackStatus"] == "DELETE_FAILED":
            self._fail(stack, teardown, stack.get("StackStatusReason", "The deletion failed."))

    def _fail(self, stack: LiveStack, teardown: Teardown, detail: str) -> None:
        failure = replace(teardown, outcome=Outcome.FAILED, detail=detail)
        if not self._known_to_fail(stack) and self._notices.failed(failure):
            self._records.set_last_teardown(failure)

    def _known_to_fail(self, stack: LiveStack) -> bool:
        """Every check retries, but only the first failure since a deploy is worth an email."""
        last = self._records.last_teardown()
        if last is None or last.outcome is not Outcome.FAILED:
            return False
        return last.at > last_deployed(stack)
