"""Where a job's result goes: the deployment's own repository, or its own bucket."""

from typing import TYPE_CHECKING

from sagetext.lifecycle.batching import batched
from sagetext.lifecycle.guests import BASE_TAG_PREFIX

if TYPE_CHECKING:
    from mypy_boto3_ecr import ECRClient
    from mypy_boto3_s3 import S3Client

# ECR's limit, which is below S3's.
_MOST_IN_ONE_DELETE = 100


class Images:
    """Each is known by its tag."""

    def __init__(self, ecr: "ECRClient", repository: str) -> None:
        self._ecr = ecr
        self._repository = repository

    def has(self, name: str) -> bool:
        try:
            found = self._ecr.describe_images(
                repositoryName=self._repository, imageIds=[{"imageTag": name}]
            )
        except self._ecr.exceptions.ImageNotFoundException:
            return False
        return bool(found["imageDetails"])

    def prune(self, keep: int, in_use: str = "") -> None:
        """Keep the newest, and any whose name the text `in_use` mentions.

        ECR's own lifecycle rules go by age alone, so they would delete an old image that a
        deployment has gone back to, from under its endpoint.
        """
        pages = self._ecr.get_paginator("describe_images").paginate(repositoryName=self._repository)
        images = [image for page in pages for image in page["imageDetails"]]
        images.sort(key=lambda image: image["imagePushedAt"], reverse=True)
        # An image that only went under guests is no version, and those above it hold its layers.
        bases = [
            image
            for image in images
            if any(tag.startswith(BASE_TAG_PREFIX) for tag in image.get("imageTags", []))
        ]
        versions = [image for image in images if image not in bases]
        old = [
            image
            for image in versions[keep:] + bases[1:]
            if not any(tag in in_use for tag in image.get("imageTags", []))
        ]
        for batch in batched(old, _MOST_IN_ONE_DELETE):
            self._ecr.batch_delete_image(
                repositoryName=self._repository,
                imageIds=[{"imageDigest": image["imageDigest"]} for image in batch],
            )


class Objects:
    """Each is known by its key. The bucket keeps no versions."""

    def __init__(self, s3: "S3Client", bucket: str) -> None:
        self._s3 = s3
        self._bucket = bucket

    def has(self, name: str) -> bool:
        listing = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=name, MaxKeys=1)
        return any(entry["Key"] == name for entry in listing.get("Contents", []))

    def prune(self, keep: int, in_use: str = "") -> None:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket)
        try:
            objects = [entry for page in pages for entry in page.get("Contents", [])]
        except self._s3.exceptions.NoSuchBucket:
            return
        objects.sort(key=lambda entry: entry["LastModified"], reverse=True)
        old = [entry["Key"] for entry in objects[keep:] if entry["Key"] not in in_use]
        for batch in batched(old, _MOST_IN_ONE_DELETE):
            self._s3.delete_objects(
                Bucket=self._bucket, Delete={"Objects": [{"Key": key} for key in batch]}
            )
