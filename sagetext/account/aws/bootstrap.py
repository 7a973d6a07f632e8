"""What `cdk bootstrap` put in an account."""

import re
from collections.abc import Iterable
from pathlib import Path

from sagetext.account.aws.session import Session
from sagetext.lifecycle.removal.expiry import LiveStack
from sagetext.settings.cdk_context import saved_context

# The oldest that the CDK's templates accept.
LEAST_VERSION = 6
_DEFAULT_QUALIFIER = "hnb659fds"
_VERSION_PARAMETER = re.compile(r"/cdk-bootstrap/([\w-]+)/version")


def app_qualifier(folder: Path) -> str:
    context = saved_context(folder)
    return str(context.get("@aws-cdk/core:bootstrapQualifier", _DEFAULT_QUALIFIER))


def deployed_qualifier(stacks: Iterable[LiveStack]) -> str | None:
    """The one that these stacks were deployed with, which needs no app to find."""
    values = (p.get("ParameterValue", "") for stack in stacks for p in stack.get("Parameters", []))
    return next((found[1] for v in values if (found := _VERSION_PARAMETER.fullmatch(v))), None)


def bootstrap_version(session: Session, qualifier: str) -> int:
    """0 where the region has not been bootstrapped."""
    try:
        reply = session.ssm.get_parameter(Name=f"/cdk-bootstrap/{qualifier}/version")
    except session.ssm.exceptions.ParameterNotFound:
        return 0
    value = reply["Parameter"]["Value"]
    return int(value) if value.isdecimal() else 0


def bootstrap_target(session: Session) -> str:
    return f"aws://{session.account}/{session.region}"


def assets_bucket(session: Session, qualifier: str) -> str:
    return f"cdk-{qualifier}-assets-{session.account}-{session.region}"
