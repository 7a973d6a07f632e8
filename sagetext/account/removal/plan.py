"""What a teardown would delete, and what it would leave. Making the plan changes nothing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sagetext.account.aws.bootstrap import app_qualifier, assets_bucket, deployed_qualifier
from sagetext.account.aws.buckets import list_files, list_versions
from sagetext.account.aws.captures import capture_buckets
from sagetext.account.aws.certificates import ValidationRecord, reason_to_keep, validation_records
from sagetext.account.aws.endpoints import find_endpoint
from sagetext.account.aws.failures import aws_errors, noting
from sagetext.account.aws.pricing import firewall_cost
from sagetext.account.aws.session import Session
from sagetext.account.aws.transform_jobs import job_models, running_jobs
from sagetext.account.deployment import Stacks, find_stacks, restrictions_in, unprotect_command
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.batch_names import BatchOutput
from sagetext.lifecycle.capture_names import BUCKET_OUTPUT
from sagetext.lifecycle.names import Names, Output, upload_prefix
from sagetext.lifecycle.records import recorded_models
from sagetext.lifecycle.removal.expiry import describe_stack

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ObjectIdentifierTypeDef


@dataclass
class Plan:
    name: str
    everything: bool
    models: list[Names] = field(default_factory=list)
    # Each stack's id by its name, in the order of deletion.
    stacks: dict[str, str] = field(default_factory=dict)
    # Those of them that could not be deleted, each with the reason.
    failures: dict[str, str] = field(default_factory=dict)
    dns_records: list[ValidationRecord] = field(default_factory=list)
    log_groups: list[str] = field(default_factory=list)
    # What `sagetext batch --sagemaker` has running, or has left behind.
    batch_jobs: list[str] = field(default_factory=list)
    batch_models: list[str] = field(default_factory=list)
    batch_bucket: str = ""
    batch_files: int = 0
    # Only where their deletion was asked for.
    capture_buckets: list[str] = field(default_factory=list)
    bucket: str = ""
    # Every version, since the CDK's bucket keeps a deleted file, and bills for it.
    uploads: "list[ObjectIdentifierTypeDef]" = field(default_factory=list)
    upload_bytes: int = 0
    # What stays, each with the way to remove it.
    remains: list[str] = field(default_factory=list)
    # What could not be listed or deleted, each with the reason.
    problems: list[str] = field(default_factory=list)

    @property
    def deletions(self) -> list[str]:
        lines = [f"the stack {name}" for name in self.stacks if name not in self.failures]
        lines += [f"the certificate's CNAME record {record.place}" for record in self.dns_records]
        lines += [f"the running batch job {name}" for name in self.batch_jobs]
        lines += [f"the batch job's model {name}" for name in self.batch_models]
        if self.batch_files:
            lines.append(
                f"the batch jobs' files in s3://{self.batch_bucket} ({self.batch_files:,})"
            )
        lines += [f"the captures in s3://{name}, and that bucket" for name in self.capture_buckets]
        lines += [f"the log group {name}" for name in self.log_groups]
        if self.uploads:
            place = f"s3://{self.bucket}/{upload_prefix(self.name)}"
            lines.append(f"the uploads in {place} ({self.upload_bytes / 1e6:,.1f} MB)")
        return lines

    def keep_record(self, record: ValidationRecord, reason: str) -> None:
        self.remains.append(
            f"The certificate's CNAME record {record.place}, which costs nothing. {reason} Delete "
            "it in Route 53 once no certificate needs it."
        )


@aws_errors()
def plan_teardown(
    session: Session, name: str, *, everything: bool, folder: Path, captures: bool = False
) -> Plan:
    """`folder` is the app's, where there is one. `captures` says that those are to go too."""
    names, stacks, plan = Names(name), find_stacks(session, name), Plan(name, everything)
    plan.models = stacks.models
    plan.problems += filter(None, [stacks.unlisted])
    # The endpoints are first, since they bill. Their watchman is last, in case this is interrupted.
    endpoints = [model.endpoint_stack for model in plan.models]
    images = [model.image_stack for model in plan.models]
    rest = [names.api_stack, *images, names.teardown_stack]
    wanted = [*endpoints, *(rest if everything else ())]
    plan.stacks = {each: stacks.ours[each]["StackId"] for each in wanted if each in stacks.ours}
    if protected := [n for n in plan.stacks if stacks.ours[n].get("EnableTerminationProtection")]:
        raise SagetextError(
            f"Termination protection is on for {', '.join(protected)}, so nothing was deleted. "
            "Deploy with termination_protection = false, or for each stack run "
            f"{unprotect_command(session, protected[0])}."
        )

    plan.remains += [
        f"The stack {other} is not sagetext's. To delete it: {_delete_command(session, other)}"
        for other in stacks.foreign
    ]
    if everything:
        with noting(plan.problems, "The records of dropped models"):
            plan.models = list(dict.fromkeys([*plan.models, *recorded_models(session.ssm, names)]))
    hosted = [model for model in plan.models if _endpoint_is_ours(session, model, stacks, plan)]
    _add_batch_jobs(session, plan, stacks)
    _add_captures(session, plan, stacks, delete=captures)
    if not everything:
        if kept := [stack for stack in rest if stack in stacks.ours]:
            plan.remains.append(
                f"{', '.join(kept)}: the URL, the keys and the image, none of which bills by the "
                "hour. `sagetext teardown --all` deletes them."
            )
        if monthly := firewall_cost(restrictions_in(stacks.outputs(names.api_stack))):
            plan.remains.append(
                f"The firewall, which bills ${monthly} a month until `sagetext teardown --all`."
            )
        return plan

    if names.api_stack in plan.stacks:
        with noting(plan.problems, "The DNS record of a certificate"):
            _add_dns_records(session, plan, plan.stacks[names.api_stack])
    with noting(plan.problems, "Log groups"):
        plan.log_groups = _log_groups(session, names, hosted)
    qualifier = deployed_qualifier(stacks.ours.values()) or app_qualifier(folder)
    plan.bucket = assets_bucket(session, qualifier)
    with noting(plan.problems, f"Uploads in {plan.bucket}"):
        for version, size in list_versions(session, plan.bucket, upload_prefix(name)):
            plan.uploads.append(version)
            plan.upload_bytes += size
    _add_shared_remains(session, plan, stacks)
    return plan


def _endpoint_is_ours(session: Session, names: Names, stacks: Stacks, plan: Plan) -> bool:
    """The tutorial's own endpoint has the starter's name, and its log is not ours either."""
    if names.endpoint_stack in stacks.ours:
        return True
    with noting(plan.problems, f"The endpoint {names.endpoint}"):
        if find_endpoint(session, names.endpoint) is None:
            return True
        plan.remains.append(
            f"The endpoint {names.endpoint} is in none of these stacks, and goes on billing. To "
            f"delete it: `aws sagemaker delete-endpoint --endpoint-name {names.endpoint} "
            f"--region {session.region}`"
        )
    return False


def _add_batch_jobs(session: Session, plan: Plan, stacks: Stacks) -> None:
    bucket = stacks.outputs(Names(plan.name).image_stack).get(BatchOutput.BUCKET)
    if bucket is None:
        return
    with noting(plan.problems, "Batch jobs"):
        jobs = [job.name for job in running_jobs(session, plan.name)]
        if plan.everything:
            plan.batch_jobs, plan.batch_models = jobs, job_models(session, plan.name)
        else:
            plan.remains += [
                f"The batch job {job} bills until it ends. To stop it: `aws sagemaker "
                f"stop-transform-job --transform-job-name {job} --region {session.region}`"
                for job in jobs
            ]
    if plan.everything:
        plan.batch_bucket = bucket
        with noting(plan.problems, f"The files in {bucket}"):
            plan.batch_files = sum(1 for _ in list_files(session, bucket))


def _add_captures(session: Session, plan: Plan, stacks: Stacks, *, delete: bool) -> None:
    live = stacks.outputs(Names(plan.name).api_stack).get(BUCKET_OUTPUT)
    buckets = [live] if live else []
    # Credentials that may not list buckets must still tear down a deployment that has no captures.
    with noting(plan.problems if delete or live else [], "The buckets of earlier captures"):
        buckets = capture_buckets(session, plan.name)
    if delete:
        plan.capture_buckets = buckets
        return
    command = f"sagetext teardown --all --captures --name {plan.name} --region {session.region}"
    plan.remains += [
        f"The captures in s3://{bucket}, each until its retention ends. `sagetext captures` still "
        f"exports them. To delete them now: `{command}`"
        for bucket in buckets
    ]


def _add_dns_records(session: Session, plan: Plan, stack_id: str) -> None:
    for record in validation_records(session, stack_id):
        if reason := reason_to_keep(session, record):
            plan.keep_record(record, reason)
        else:
            plan.dns_records.append(record)


def _log_groups(session: Session, names: Names, hosted: list[Names]) -> list[str]:
    def starting(prefix: str) -> list[str]:
        pages = session.logs.get_paginator("describe_log_groups").paginate(
            logGroupNamePrefix=prefix
        )
        return [group["logGroupName"] for page in pages for group in page["logGroups"]]

    groups = (g for each in hosted for g in (each.endpoint_log_group, each.component_log_group))
    return [*starting(names.log_group_prefix), *(g for g in groups if g in starting(g))]


def _add_shared_remains(session: Session, plan: Plan, stacks: Stacks) -> None:
    names = Names(plan.name)
    with noting(plan.problems, f"The stack {names.ci_stack}"):
        if describe_stack(session.cloudformation, names.ci_stack):
            plan.remains.append(
                f"The stack {names.ci_stack} holds your pipeline's roles, which cost nothing. To "
                f"delete it: {_delete_command(session, names.ci_stack)}"
            )
    if ":model-package/" in stacks.outputs(names.endpoint_stack).get(Output.MODEL, ""):
        plan.remains.append("A Marketplace subscription. Cancel it in the AWS Marketplace console.")
    plan.remains.append(
        "The CDK's bootstrap (the stack CDKToolkit), which every CDK app in the region shares. "
        'Its repository holds any image made with image = "docker". `cdk gc --unstable=gc` '
        "deletes what no app uses."
    )


def _delete_command(session: Session, stack: str) -> str:
    return f"`aws cloudformation delete-stack --stack-name {stack} --region {session.region}`"
