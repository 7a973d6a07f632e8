"""Removes the stacks of models that have left the settings, which the CDK would leave billing."""

from collections.abc import Callable

from sagetext.account.deployment import find_stacks, unprotect_command
from sagetext.account.failures import aws_errors
from sagetext.account.session import Session
from sagetext.account.teardown import delete_model_stacks
from sagetext.lifecycle.models import routed_models
from sagetext.settings import Settings


@aws_errors()
def remove_dropped_models(session: Session, settings: Settings, say: Callable[[str], None]) -> None:
    """Only once the API has stopped using them."""
    stacks = find_stacks(session, settings.name)
    if stacks.unlisted:
        say(f"{stacks.unlisted} The teardown function will remove any model that was dropped.")
    in_use = {*settings.models, *routed_models(stacks.ours.get(settings.names.api_stack))}
    for names in stacks.models[1:]:
        own = [stacks.ours[name] for name in names.own_stacks[::-1] if name in stacks.ours]
        if names.model in in_use or not own:
            continue
        if protected := [s["StackName"] for s in own if s.get("EnableTerminationProtection")]:
            commands = " and ".join(unprotect_command(session, name) for name in protected)
            say(
                f"warning: the model {names.model} has left the settings, but its stacks are "
                f"protected, so it goes on billing. Run {commands}, and deploy again."
            )
        else:
            say(f"Removing the model {names.model}, which has left the settings.")
            delete_model_stacks(session, names, own, say)
