"""What CodeBuild runs: fetch what build.json lists, then run its commands.

It has only the build image's Python and boto3. Docker has no AWS credentials, so everything
that needs them is fetched here first.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError


def main() -> int:
    plan = json.loads(Path("build.json").read_text(encoding="utf-8"))
    for download in plan["downloads"]:
        for one in list_prefix(download) if "prefix" in download else [download]:
            fetch(one)
    if secret := os.environ.get("HUB_TOKEN_SECRET"):
        os.environ["HF_TOKEN"] = hub_token(secret)
    # The commands are sagetext's own fixed text. They read any setting from build.json.
    return subprocess.run(["sh", "-ec", "\n".join(plan["commands"])], check=False).returncode


def list_prefix(download: dict[str, Any]) -> list[dict[str, Any]]:
    """A download for each file directly under a prefix whose name matches `names`."""
    bucket, prefix = download["prefix"]["Bucket"], download["prefix"]["Prefix"]
    uri = f"s3://{bucket}/{prefix}"
    paginator = boto3.client("s3").get_paginator("list_objects_v2")
    try:
        etags = {
            name: entry["ETag"].strip('"')
            for page in paginator.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
            for entry in page.get("Contents", [])
            if re.fullmatch(download["names"], name := entry["Key"][len(prefix) :])
        }
    except (BotoCoreError, ClientError) as error:
        sys.exit(f"Cannot list {uri}: {error}. Check that its bucket lets this account list it.")
    if not etags:
        sys.exit(f"{uri} holds no model's files. Run sagetext check, which lists what it holds.")
    digest = hashlib.sha256(json.dumps(etags, sort_keys=True).encode()).hexdigest()[:32]
    if download["digest"] not in (None, digest):
        sys.exit(f"{uri} has changed since it was pinned. Run sagetext deploy to pin it again.")
    return [
        {
            "path": f"{download['path']}/{name}",
            "object": {"Bucket": bucket, "Key": prefix + name, "IfMatch": f'"{etag}"'},
        }
        for name, etag in etags.items()
    ]


def fetch(download: dict[str, Any]) -> None:
    """`download` is a path, and the arguments of GetObject."""
    path = Path(download["path"])
    address = {"Bucket": os.environ["UPLOAD_BUCKET"]} | download["object"]
    uri = f"s3://{address['Bucket']}/{address['Key']}"
    print(f"Fetching {uri} as {path}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    s3 = boto3.client("s3")
    try:
        with path.open("wb") as file:
            if "IfMatch" in address:
                # The managed download cannot insist on an ETag.
                shutil.copyfileobj(s3.get_object(**address)["Body"], file)
            else:
                s3.download_fileobj(address.pop("Bucket"), address.pop("Key"), file, address)
    except (BotoCoreError, ClientError) as error:
        if (
            isinstance(error, ClientError)
            and error.response["Error"]["Code"] == "PreconditionFailed"
        ):
            sys.exit(f"{uri} has changed since it was pinned. Run sagetext deploy to pin it again.")
        sys.exit(
            f"Cannot read {uri}: {error}. Check that it exists, and that the policies of its "
            "bucket and of any KMS key let this account read it."
        )


def hub_token(secret: str) -> str:
    try:
        reply = boto3.client("secretsmanager").get_secret_value(SecretId=secret)
    except (BotoCoreError, ClientError) as error:
        sys.exit(f"Cannot read the secret {secret}: {error}. Check hub_token_secret.")
    text = reply.get("SecretString", "").strip()
    # The console saves a secret as a table of keys and values unless it is told otherwise.
    try:
        values = list(json.loads(text).values())
    except (ValueError, AttributeError):
        values = [text]
    if len(values) != 1 or not isinstance(values[0], str) or len(values[0].split()) != 1:
        sys.exit(f"The secret {secret} must hold one Hub token: alone, or as its only value.")
    return values[0].strip()


if __name__ == "__main__":
    sys.exit(main())
