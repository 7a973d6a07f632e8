"""The custom resource that deletes what `cdk destroy --all` does not know of.

The CDK destroys only the stacks that are in the app now, and the teardown stack last. A model
that has left the settings would outlive the function that was to remove it.
"""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from sagetext.contract.errors import SagetextError
from sagetext.contract.logs import log
from sagetext.lifecycle.custom_resource import respond, with_retries
from sagetext.lifecycle.models import models_among, stack_names
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.removal.expiry import (
    LiveStack,
    can_be_deleted,
    describe_stack,
    describe_stacks,
    stack_owner,
)

if TYPE_CHECKING:
    from mypy_boto3_cloudformation import CloudFormationClient

POLL_SECONDS = 5
# Time for one step with its retries, and then to answer CloudFormation.
_RESERVE_MILLISECONDS = 2 * 60 * 1000


class Sweep:
    """One request from CloudFormation. `context` is Lambda's."""

    def __init__(
        self,
        cloudformation: "CloudFormationClient",
        event: Mapping[str, Any],
        context: Any,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._cloudformation = cloudformation
        self._event = event
        self._context = context
        self._sleep = sleep
        self._properties = event["ResourceProperties"]
        self._names = Names(self._properties["Name"])

    def run(self) -> None:
        """Answers CloudFormation whatever goes wrong. A failure keeps the teardown stack."""
        failure = None
        try:
            if self._event["RequestType"] == "Delete" and with_retries(self._ended, self._sleep):
                self._delete_the_rest()
        except Exception as error:
            failure = (
                f"Stacks of {self._names.name} that have left the settings may still be billing. "
                f"{error} Then destroy again, or run `sagetext teardown --all`."
            )
            log("sweep_failed", level="ERROR", reason=failure)
        respond(self._event, failure)

    def _ended(self) -> bool:
        """Whether the whole deployment is being destroyed, and not this stack or resource alone."""
        own = describe_stack(self._cloudformation, self._event["StackId"])
        if own is None or own["StackStatus"] != "DELETE_IN_PROGRESS":
            return False
        main_stacks = self._properties["MainStacks"]
        return not any(describe_stack(self._cloudformation, name) for name in main_stacks)

    def _delete_the_rest(self) -> None:
        models = with_retries(self._models, self._sleep)
        while stacks := with_retries(lambda: self._step(models), self._sleep):
            protected = [s["StackName"] for s in stacks if s.get("EnableTerminationProtection")]
            if len(protected) == len(stacks):
                raise SagetextError(f"Turn off termination protection for {', '.join(protected)}.")
            if self._context.get_remaining_time_in_millis() < _RESERVE_MILLISECONDS:
                states = (f"{stack['StackName']} is {stack['StackStatus']}" for stack in stacks)
                raise SagetextError(f"{', and '.join(states)}. Wait, or put right what failed.")
            self._sleep(POLL_SECONDS)

    def _models(self) -> list[Names]:
        known = [self._names.of(model).endpoint_stack for model in self._properties["Models"]]
        try:
            known += stack_names(self._cloudformation)
        except ClientError as error:
            # A permissions boundary that forbids listing must not make this stack undeletable.
            if error.response["Error"].get("Code") != "AccessDenied":
                raise
            log("stacks_unlisted", level="ERROR", error=str(error))
        return models_among(self._names, known)

    def _step(self, models: list[Names]) -> list[LiveStack]:
        """Starts to delete each model's next stack, and returns those. The image goes second."""
        stacks = describe_stacks(self._cloudformation, *models)
        ours = {name: s for name, s in stacks.items() if stack_owner(s) == self._names.deployment}
        turns = (ours.get(model.endpoint_stack) or ours.get(model.image_stack) for model in models)
        due = [stack for stack in turns if stack]
        for stack in due:
            if can_be_deleted(stack) and not stack.get("EnableTerminationProtection"):
                self._cloudformation.delete_stack(StackName=stack["StackId"])
        return due
