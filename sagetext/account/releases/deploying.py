"""From settings to deployed stacks."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from sagetext.account.aws.cdk import run_cdk
from sagetext.account.aws.failures import aws_errors, noting
from sagetext.account.aws.session import Session
from sagetext.account.checks.capacity import needs_codebuild, needs_room
from sagetext.account.releases.api_alone import unsuited_model
from sagetext.account.releases.change import Change
from sagetext.account.releases.pinning import end_rollbacks
from sagetext.account.releases.sharing import hosts_after_the_api
from sagetext.account.releases.uploads import discarding_replaced_uploads
from sagetext.account.removal.deleting import delete_model_stacks
from sagetext.account.removal.dropped import remove_dropped_models
from sagetext.catalog.backends import capabilities
from sagetext.lifecycle.records import Reason, Record, Records
from sagetext.settings import Settings

Say = Callable[[str], None]


@aws_errors()
def make_change(change: Change, context: Mapping[str, str], say: Say) -> None:
    """Deploys the stacks, and removes those of dropped models, in an order that fits the quota."""
    session, settings, problems = change.session, change.settings, list[str]()
    # Before too, or an expiry that is nearly due could fire while the CDK synthesizes.
    restart_clock(session, settings)
    dropped, late, lost = [], [], {}
    with noting(problems, "A deleted endpoint or a dropped model may have been overlooked"):
        dropped = change.dropped
        lost = {model.names: change.lost_stack(model.names) for model in change.hosted_models}
        late = hosts_after_the_api(change)
    for names, stack in lost.items():
        if stack:
            # CloudFormation sees no change in a stack whose resource has gone.
            say(f"Replacing {names.endpoint_stack}, whose endpoint was deleted outside it.")
            delete_model_stacks(session, names, [stack], say, Reason.LOST)
    with discarding_replaced_uploads(session, settings.name, say):
        if dropped and needs_room(change):
            _make_room(change, context, say)
        if late:
            say("The API goes first, so that it calls no model that its endpoint has lost.")
            deploy_stacks(change, context, _all_but_endpoints(change, late))
        deploy_stacks(change, context, change.only)
        for problem in problems + restart_clock(session, settings):
            say(problem)
        remove_dropped_models(session, settings, say)
    for news in (news for names in dropped for news in end_rollbacks(settings.folder, names)):
        say(news)


def _all_but_endpoints(change: Change, left_out: Sequence[Settings]) -> list[str]:
    """In the order of deployment."""
    names, waiting = change.settings.names, {model.name for model in left_out}
    stacks = [names.teardown_stack]
    for model in change.hosted_models:
        stacks += [model.names.image_stack] if has_image_stack(model) else []
        stacks += [] if model.name in waiting else [model.names.endpoint_stack]
    return list(filter(change.deploys, [*stacks, names.api_stack]))


def _make_room(change: Change, context: Mapping[str, str], say: Say) -> None:
    """Deletes the dropped models' endpoints, since an update needs the quota twice over.

    The images come first, so that a failed build costs no endpoint, and a promoted canary's
    image can still be copied.
    """
    names, ours = change.settings.names, change.stacks.ours
    leaving = [each for each in change.dropped if each.endpoint_stack in ours]
    if not leaving:
        return
    first = [names.teardown_stack] if change.deploys(names.teardown_stack) else []
    first += [model.names.image_stack for model in change.hosted_models if has_image_stack(model)]
    # Where the API must wait for an endpoint, it sends the dropped shares to the main model.
    if change.deploys(names.api_stack) and not unsuited_model(change):
        first.append(names.api_stack)
    deploy_stacks(change, context, first)
    for each in leaving:
        say(f"Removing the endpoint of {each.model} first, to make room in the quota.")
        delete_model_stacks(change.session, each, [ours[each.endpoint_stack]], say)


def has_image_stack(model: Settings) -> bool:
    return capabilities(model.backend).own_server or needs_codebuild(model)


def deploy_stacks(change: Change, context: Mapping[str, str], only: Sequence[str]) -> None:
    if change.settings.evaluation:
        # Synthesis cannot run the gate, and so refuses to deploy while one is set.
        context = {k: v for k, v in context.items() if k.partition(".")[0] != "evaluation"}
        context["evaluation"] = ""
    stacks = ["--exclusively", *only] if only else ["--all"]
    # Each stack makes roles, so the CDK would stop to ask four times, minutes apart.
    arguments = ("deploy", *stacks, "--require-approval", "never")
    run_cdk(change.session, change.settings.folder, context, *arguments)


def restart_clock(session: Session, settings: Settings) -> list[str]:
    """A deploy that changes nothing moves no stack's time, so it leaves a record."""
    problems: list[str] = []
    with noting(problems, "The expiry still counts from the last change to a stack"):
        Records(session.ssm, settings.names).set_time(Record.LAST_DEPLOY, datetime.now(UTC))
    return problems
