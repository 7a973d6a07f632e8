"""Whether a deploy would ship other weights than those that are live."""

from collections.abc import Iterator

from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.deployment import find_stacks, stack_outputs
from sagetext.account.history import kept_versions
from sagetext.account.pinning import deployed_identity
from sagetext.account.session import Session
from sagetext.lifecycle.names import Output
from sagetext.settings import Settings
from sagetext.settings.rollback import Rollback

_OTHERWISE = "`sagetext deploy --only api` changes keys, limits and shares alone."


def check_weights(session: Session, settings: Settings) -> Iterator[Verdict]:
    if rollback := Rollback.of(settings):
        yield from _rolled_back(session, settings, rollback)
        return
    stack = find_stacks(session, settings.name).ours.get(settings.names.endpoint_stack)
    identity = deployed_identity(settings)
    if stack is None or identity is None:
        return
    source = settings.image if settings.prebuilt else settings.model
    live = stack_outputs(stack).get(Output.SOURCE_DIGEST)
    if live == identity:
        yield Result.OK, "The weights are those that are live."
    elif live is None:
        yield Result.WARNING, f"This deploy may ship new weights, from {source}. {_OTHERWISE}"
    else:
        yield Result.WARNING, f"This deploy ships new weights, from {source}. {_OTHERWISE}"


def _rolled_back(session: Session, settings: Settings, rollback: Rollback) -> Iterator[Verdict]:
    notice = rollback.notice(settings)
    if any(version.tag == rollback.tag for version in kept_versions(session, settings)):
        yield Result.WARNING, notice
    else:
        yield Result.FAILED, f"That image is not in {session.place}. {notice}"
