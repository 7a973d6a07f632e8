"""Runs on a schedule, and deletes the endpoint stack once it has expired or gone idle."""

import os
from datetime import UTC, datetime
from typing import Any

import boto3

from sagetext.contract.logs import log
from sagetext.lifecycle.expiry import parse_lifetime
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.teardown import Lifetimes, Variable, Watch


def handler(event: dict[str, Any], context: Any) -> str:
    watch = Watch(
        boto3.Session(),
        Names(os.environ[Variable.DEPLOYMENT_NAME]),
        Lifetimes(
            parse_lifetime(os.environ[Variable.EXPIRES_AFTER]),
            parse_lifetime(os.environ[Variable.IDLE_AFTER]),
        ),
        os.environ.get(Variable.TOPIC_ARN),
    )
    finding = watch.look(datetime.now(UTC))
    log("teardown_check", finding=finding, request_id=context.aws_request_id)
    return finding.value
