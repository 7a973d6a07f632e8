"""Listing and deleting the files in a bucket of this account's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from sagetext.account.aws.failures import AwsError
from sagetext.account.aws.session import Session
from sagetext.lifecycle.batching import batched

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ObjectIdentifierTypeDef

# The most that one call to S3 deletes.
MAX_DELETIONS = 1000


def list_files(session: Session, bucket: str, prefix: str = "") -> Iterator[str]:
    pages = session.s3.get_paginator("list_objects_v2").paginate(
        Bucket=bucket, Prefix=prefix, ExpectedBucketOwner=session.account
    )
    with suppress(session.s3.exceptions.NoSuchBucket):
        for page in pages:
            yield from (entry["Key"] for entry in page.get("Contents", []))


def list_versions(
    session: Session, bucket: str, prefix: str
) -> "Iterator[tuple[ObjectIdentifierTypeDef, int]]":
    """Each version with its size in bytes, and each marker that a deletion has left."""
    pages = session.s3.get_paginator("list_object_versions").paginate(
        Bucket=bucket, Prefix=prefix, ExpectedBucketOwner=session.account
    )
    with suppress(session.s3.exceptions.NoSuchBucket):
        for page in pages:
            for version in page.get("Versions", []):
                yield {"Key": version["Key"], "VersionId": version["VersionId"]}, version["Size"]
            for marker in page.get("DeleteMarkers", []):
                yield {"Key": marker["Key"], "VersionId": marker["VersionId"]}, 0


def delete_files(session: Session, bucket: str, prefix: str = "") -> None:
    for batch in batched(list_files(session, bucket, prefix), MAX_DELETIONS):
        delete_objects(session, bucket, [{"Key": key} for key in batch])


def delete_objects(session: Session, bucket: str, objects: "list[ObjectIdentifierTypeDef]") -> None:
    reply = session.s3.delete_objects(
        Bucket=bucket,
        Delete={"Objects": objects, "Quiet": True},
        ExpectedBucketOwner=session.account,
    )
    # S3 answers 200 even where it deleted nothing.
    if refused := reply.get("Errors"):
        raise AwsError(f"S3 kept {len(refused)} of them: {refused[0].get('Code')}.")
