"""The guests of an endpoint, as a deployed version has them."""

import re

from sagetext.account.aws.bootstrap import assets_bucket
from sagetext.account.aws.session import Session
from sagetext.account.deployment import stack_outputs
from sagetext.lifecycle.guests import Entry, read_manifest
from sagetext.lifecycle.names import Names, upload_prefix
from sagetext.lifecycle.removal.expiry import describe_stack, live_template
from sagetext.lifecycle.versions import Versions


def manifest_key(names: Names, digest: str) -> str:
    return f"{upload_prefix(names.deployment)}{digest}.json"


def assets_buckets_in(session: Session, template: str) -> set[str]:
    qualifiers = re.findall(r"cdk-([\w-]+?)-assets-", template)
    return {assets_bucket(session, qualifier) for qualifier in qualifiers}


def live_guests(session: Session, names: Names) -> dict[str, Entry]:
    """Those that the endpoint runs. With no endpoint, those that it last ran."""
    origins = Versions(session.ssm, names).origins()
    if not any(origin.guests for origin in origins.values()):
        return {}
    if not (naming := live_template(session.cloudformation, names.endpoint_stack)):
        stack = describe_stack(session.cloudformation, names.image_stack)
        # vLLM's stack names no version, so the last one stands for it.
        naming = stack_outputs(stack).get("ImageUri", list(origins)[-1]) if stack else ""
    manifest = next((origin.guests for tag, origin in origins.items() if tag in naming), "")
    return guests_of_version(session, names, manifest)


def guests_of_version(session: Session, names: Names, manifest: str) -> dict[str, Entry]:
    """`manifest` is the version's `guests`."""
    template = manifest and live_template(session.cloudformation, names.image_stack)
    if not (bucket := min(assets_buckets_in(session, template), default=None)):
        return {}
    try:
        reply = session.s3.get_object(
            Bucket=bucket,
            Key=manifest_key(names, manifest),
            ExpectedBucketOwner=session.account,
        )
    except session.s3.exceptions.NoSuchKey:
        # `cdk gc` may have taken it. Nothing is then known to be there, which is the safe side.
        return {}
    return read_manifest(reply["Body"].read())
