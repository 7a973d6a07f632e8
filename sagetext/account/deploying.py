"""From settings to deployed stacks."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from sagetext.account.bootstrap import bootstrap_target
from sagetext.account.cdk import run_cdk
from sagetext.account.deployment import find_stacks, no_deployment
from sagetext.account.failures import aws_errors, noting
from sagetext.account.session import Session
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.models import routed_models
from sagetext.lifecycle.records import Record, Records
from sagetext.settings import Settings


def run_bootstrap(session: Session, settings: Settings, context: Mapping[str, str]) -> None:
    run_cdk(session, settings.folder, context, "bootstrap", bootstrap_target(session))


def deploy_stacks(
    session: Session,
    settings: Settings,
    context: Mapping[str, str],
    say: Callable[[str], None],
    only: Sequence[str] = (),
) -> None:
    """`only` names the stacks to deploy, in place of them all."""
    # Before too, or an expiry that is nearly due could fire while the CDK synthesizes.
    _restart_clock(session, settings)
    stacks = ["--exclusively", *only] if only else ["--all"]
    # Each stack makes roles, so the CDK would stop to ask four times, minutes apart.
    run_cdk(session, settings.folder, context, "deploy", *stacks, "--require-approval", "never")
    for problem in _restart_clock(session, settings):
        say(problem)


@aws_errors()
def require_same_models(session: Session, settings: Settings) -> None:
    """An API that is deployed alone must suit the endpoints as they are."""
    names = settings.names
    stacks = find_stacks(session, settings.name).ours
    if names.api_stack not in stacks:
        raise no_deployment(session, settings.name)
    live = routed_models(stacks[names.api_stack])
    for model in settings.each_model():
        name = model.names.model
        if name in live and live[name].protocol != settings.routing[name].protocol:
            problem = "has another backend or hosting in the settings than is live"
        elif name not in live and not (model.names.is_main or model.existing_endpoint):
            problem = "is not deployed yet"
        else:
            continue
        raise SagetextError(
            f"The model {name} {problem}, so the API cannot be deployed alone. Nothing was "
            "changed. Run `sagetext deploy`, or put that setting back."
        )


def _restart_clock(session: Session, settings: Settings) -> list[str]:
    """A deploy that changes nothing moves no stack's time, so it leaves a record."""
    problems: list[str] = []
    with noting(problems, "The expiry still counts from the last change to a stack"):
        Records(session.ssm, settings.names).set_time(Record.LAST_DEPLOY, datetime.now(UTC))
    return problems
