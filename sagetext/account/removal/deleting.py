"""Carrying out a teardown's plan. Stacks are deleted whole, so the next deploy simply works."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

from sagetext.account.aws.buckets import MAX_DELETIONS, delete_files, delete_objects
from sagetext.account.aws.certificates import delete_record, reason_to_keep
from sagetext.account.aws.endpoints import find_component, find_endpoint
from sagetext.account.aws.failures import AwsError, aws_errors, noting
from sagetext.account.aws.session import Session
from sagetext.account.aws.transform_jobs import delete_model, job_models, running_jobs, stop_job
from sagetext.account.deployment import first_failure
from sagetext.account.removal.plan import Plan
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.batching import batched
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.records import Outcome, Reason, Record, Records, Teardown
from sagetext.lifecycle.removal.expiry import LiveStack, can_be_deleted, describe_stack, is_stuck
from sagetext.lifecycle.removal.lost_endpoints import IN_TRANSIT

# An endpoint that cannot start may stay `Creating` for over an hour, and cannot be deleted then.
PATIENCE_SECONDS = 100 * 60
_POLL_SECONDS = 5
_ATTEMPTS = 3
# Reports put the wait at 10 to 30 minutes.
_CERTIFICATE_MINUTES = 45


class _CertificateInUse(SagetextError):
    """API Gateway lets go of a certificate only some time after its domain has been deleted."""


@aws_errors()
def tear_down(session: Session, plan: Plan, say: Callable[[str], None]) -> None:
    """Raises where an endpoint stays. Past any other failure it goes on, and amends the plan."""
    names = Names(plan.name)

    def deletion(name: str, model: Names = names) -> _Deletion:
        return _Deletion(session, model, name, plan.stacks[name], say)

    for model in (model for model in plan.models if model.endpoint_stack in plan.stacks):
        with _noting_failure(plan, model.endpoint_stack):
            records = Records(session.ssm, model)
            _delete_endpoint_stack(deletion(model.endpoint_stack, model), records)
    # An endpoint that stays needs its image, and the function that will try again.
    if plan.failures:
        raise SagetextError(" ".join(plan.failures.values()))
    if not plan.everything:
        return

    held = False
    if names.api_stack in plan.stacks:
        with _noting_failure(plan, names.api_stack):
            try:
                deletion(names.api_stack).run()
            except _CertificateInUse:
                held = True
    images = [model.image_stack for model in plan.models if model.image_stack in plan.stacks]
    for name in images:
        with _noting_failure(plan, name):
            if name == names.image_stack and plan.batch_bucket:
                _end_batch_jobs(session, plan, say)
            deletion(name).run()
    if names.teardown_stack in plan.stacks:
        with _noting_failure(plan, names.teardown_stack):
            # Its sweep would try that image again, and fail.
            if any(name in plan.failures for name in images):
                raise SagetextError(f"{names.teardown_stack} stays until the images have gone.")
            deletion(names.teardown_stack).run()
    _delete_what_no_stack_owns(session, plan)
    if held:
        with _noting_failure(plan, names.api_stack):
            _wait_for_certificate(lambda: deletion(names.api_stack).run(), say)
    _delete_captures(session, plan, say)
    _delete_dns_records(session, plan)


def delete_model_stacks(
    session: Session,
    names: Names,
    stacks: list[LiveStack],
    say: Callable[[str], None],
    reason: Reason = Reason.DROPPED,
) -> None:
    """For one model. The record of it lets a teardown find a dropped model's logs later."""
    for stack in stacks:
        deletion = _Deletion(session, names, stack["StackName"], stack["StackId"], say)
        if stack["StackName"] == names.endpoint_stack:
            _delete_endpoint_stack(deletion, Records(session.ssm, names), reason)
        else:
            deletion.run()


@contextmanager
def _noting_failure(plan: Plan, stack_name: str) -> Iterator[None]:
    try:
        with aws_errors():
            yield
    except SagetextError as error:
        named = str(error).startswith(stack_name)
        plan.failures[stack_name] = str(error) if named else f"{stack_name} stays. {error}"


def _end_batch_jobs(session: Session, plan: Plan, say: Callable[[str], None]) -> None:
    """They use the image stack's role and bucket, which stay unless every job has ended."""
    files, plan.batch_files, plan.batch_jobs, plan.batch_models = plan.batch_files, 0, [], []
    # They are listed again, since the plan's listing may have failed, or a job started since.
    for job in running_jobs(session, plan.name):
        say(f"Stopping {job.name}...")
        stop_job(session, job.name)
        plan.batch_jobs.append(job.name)
    with noting(plan.problems, "The batch jobs' models"):
        for model in job_models(session, plan.name):
            delete_model(session, model)
            plan.batch_models.append(model)
    # CloudFormation deletes no bucket that holds files.
    delete_files(session, plan.batch_bucket)
    plan.batch_files = files


def _delete_what_no_stack_owns(session: Session, plan: Plan) -> None:
    for group in list(plan.log_groups):
        if not _delete_log_group(session, group, plan.problems):
            plan.log_groups.remove(group)
    uploads, plan.uploads = plan.uploads, []
    with noting(plan.problems, f"Uploads in {plan.bucket}"):
        for batch in batched(uploads, MAX_DELETIONS):
            delete_objects(session, plan.bucket, batch)
            plan.uploads += batch
    with noting(plan.problems, f"The parameters under {Names(plan.name).parameter_prefix}"):
        for model in plan.models:
            Records(session.ssm, model).clear()


def _delete_captures(session: Session, plan: Plan, say: Callable[[str], None]) -> None:
    buckets, plan.capture_buckets = plan.capture_buckets, []
    for bucket in buckets:
        if Names(plan.name).api_stack in plan.failures:
            plan.remains.append(f"The captures in s3://{bucket}, until the API's stack has gone.")
            continue
        say(f"Deleting the captures in s3://{bucket}...")
        with noting(plan.problems, f"The captures in s3://{bucket}"):
            delete_files(session, bucket)
            session.s3.delete_bucket(Bucket=bucket, ExpectedBucketOwner=session.account)
            plan.capture_buckets.append(bucket)


def _wait_for_certificate(delete_stack: Callable[[], None], say: Callable[[str], None]) -> None:
    deadline = time.monotonic() + _CERTIFICATE_MINUTES * 60
    say(
        f"Waiting up to {_CERTIFICATE_MINUTES} minutes for API Gateway to let go of the "
        "certificate, which costs nothing. You can also stop now, and run this command again later."
    )
    while time.monotonic() < deadline:
        with suppress(_CertificateInUse):
            return delete_stack()
        time.sleep(60)
    return delete_stack()


def _delete_dns_records(session: Session, plan: Plan) -> None:
    records, plan.dns_records = plan.dns_records, []
    for record in records:
        # It is judged again, since the plan may be an hour old.
        stays = Names(plan.name).api_stack in plan.failures
        if reason := "Its stack is still there." if stays else reason_to_keep(session, record):
            plan.keep_record(record, reason)
            continue
        with noting(plan.problems, f"The CNAME record {record.place}"):
            delete_record(session, record)
            plan.dns_records.append(record)


def _delete_endpoint_stack(
    deletion: "_Deletion", records: Records, reason: Reason = Reason.REQUESTED
) -> None:
    started = Teardown(datetime.now(UTC), reason)

    def record(teardown: Teardown) -> None:
        # A record that cannot be written must never keep an endpoint billing.
        with noting([], "The record"):
            records.set_last_teardown(teardown)
            # The next endpoint must not inherit this one's reprieve.
            ended = teardown.outcome is Outcome.DONE and reason is Reason.REQUESTED
            if ended and records.time(Record.POSTPONED_UNTIL):
                records.set_time(Record.POSTPONED_UNTIL, teardown.at)

    record(started)
    try:
        deletion.run()
    except SagetextError as error:
        record(replace(started, outcome=Outcome.FAILED, detail=str(error)))
        raise
    record(replace(started, outcome=Outcome.DONE))


def _delete_log_group(session: Session, group: str, problems: list[str]) -> bool:
    with noting(problems, f"The log group {group}"):
        # Most have just gone with their stacks.
        with suppress(session.logs.exceptions.ResourceNotFoundException):
            session.logs.delete_log_group(logGroupName=group)
        return True
    return False


class _Deletion:
    """Of one stack, by its id, so that another which takes its name meanwhile is safe."""

    def __init__(
        self, session: Session, names: Names, name: str, stack_id: str, say: Callable[[str], None]
    ) -> None:
        self._session, self._names, self._name, self._id = session, names, name, stack_id
        self._say = say
        self._attempts = 0

    def run(self) -> None:
        deadline, said = time.monotonic() + PATIENCE_SECONDS, ""
        while time.monotonic() < deadline:
            try:
                progress = self._step()
            except AwsError as error:
                if not error.passing:
                    raise
                progress = str(error)
            if progress is None:
                return
            if progress != said:
                self._say(said := progress)
            time.sleep(_POLL_SECONDS)
        raise SagetextError(
            f"{self._name} is still there after {PATIENCE_SECONDS // 60} minutes, and may be "
            "billing. Run this command again."
        )

    @aws_errors()
    def _step(self) -> str | None:
        """What is being waited for. None once the stack has gone."""
        cloudformation, deleting = self._session.cloudformation, f"Deleting {self._name}..."
        stack = describe_stack(cloudformation, self._id)
        if stack is None:
            return None
        status = stack["StackStatus"]
        if status == "DELETE_IN_PROGRESS":
            return deleting
        if not can_be_deleted(stack):
            self._cancel_slow_update(stack)
            return f"Waiting for {self._name}, which is {status}..."
        if status == "DELETE_FAILED" and (busy := self._sagemaker_is_busy()):
            return f"Waiting: SageMaker cannot delete {busy}..."
        if self._attempts:
            self._judge_failure(stack)
        cloudformation.delete_stack(StackName=self._id)
        self._attempts += 1
        return deleting if describe_stack(cloudformation, self._id) else None

    def _cancel_slow_update(self, stack: LiveStack) -> None:
        """The API's update may be waiting for a certificate that cannot be validated, for days."""
        slow = self._name == self._names.api_stack or is_stuck(stack, datetime.now(UTC))
        if slow and stack["StackStatus"] == "UPDATE_IN_PROGRESS":
            # If it may not be cancelled, or has just ended, waiting is still right.
            with noting([], "The update"):
                self._session.cloudformation.cancel_update_stack(StackName=self._id)

    def _judge_failure(self, stack: LiveStack) -> None:
        """Raises unless it is worth another attempt at once."""
        is_api, spent = self._name == self._names.api_stack, self._attempts == _ATTEMPTS
        cause = first_failure(self._session, stack) if is_api or spent else ""
        failed = f"{self._name} could not be deleted. {cause}"
        if is_api and re.search("certificate.* in use", cause, re.IGNORECASE):
            raise _CertificateInUse(f"{failed} Run this command again once nothing uses it.")
        if spent:
            raise SagetextError(f"{failed} Put that right, and run this command again.")

    def _sagemaker_is_busy(self) -> str | None:
        session, names = self._session, self._names
        if self._name != names.endpoint_stack:
            return None
        endpoint = find_endpoint(session, names.endpoint)
        if endpoint and endpoint.status in IN_TRANSIT:
            return f"an endpoint that is {endpoint.status}"
        if endpoint and endpoint.has_components:
            component = find_component(session, names.component)
            if component and component.status in IN_TRANSIT:
                return f"a component that is {component.status}"
        return None
