"""The names by which the image stack and the commands know a deployment's Batch Transform jobs."""

import re
import secrets
from enum import StrEnum

# SageMaker's own group, which every transform job in the region shares.
JOB_LOG_GROUP = "/aws/sagemaker/TransformJobs"
_SUFFIX_DIGITS = 12


class BatchOutput(StrEnum):
    """Outputs of the image stack."""

    IMAGE = "BatchImage"
    # One of `Platform`.
    PLATFORM = "BatchPlatform"
    ROLE = "BatchRole"
    BUCKET = "BatchBucket"
    # Only where the deployment has a `kms_key`.
    KEY = "BatchKey"


def batch_prefix(deployment: str) -> str:
    """Starts the name of the bucket, and of each job and its model."""
    return f"{deployment}-batch-"


def batch_pattern(deployment: str) -> str:
    """Those names in a policy. Unlike `*`, it leaves out a deployment called NAME-batch-2."""
    return batch_prefix(deployment) + "?" * _SUFFIX_DIGITS


def new_job_name(deployment: str) -> str:
    return batch_prefix(deployment) + secrets.token_hex(_SUFFIX_DIGITS // 2)


def is_job_of(deployment: str, name: str) -> bool:
    pattern = f"{re.escape(batch_prefix(deployment))}[0-9a-f]{{{_SUFFIX_DIGITS}}}"
    return bool(re.fullmatch(pattern, name))
