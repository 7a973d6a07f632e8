"""Which settings a live stack was deployed with, and so which ones are still to be applied."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from sagetext.account.aws.session import Session
from sagetext.account.deployment import deployed_properties, stack_outputs
from sagetext.account.releases.pinning import deployed_source, pinned_image
from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.contract.variables import ServerVariable
from sagetext.lifecycle.names import Output
from sagetext.lifecycle.removal.expiry import LiveStack, parse_lifetime
from sagetext.settings import Settings
from sagetext.settings.hosted_model import ModelKeys
from sagetext.settings.rollback import Rollback

# The output in which a stack records its settings. Another format would take another name.
RECORD = "SettingsV1"
_EVERY_STACK = {
    *("kms_key", "log_retention_days", "permissions_boundary", "tags", "termination_protection")
}
_TEARDOWN_STACK = {"expires_after", "idle_after", "notify_email", *_EVERY_STACK}
# The settings that reach our server as variables.
SERVER_KEYS = {
    variable.name.lower(): variable
    for variable in ServerVariable
    if variable.name.lower() in ModelKeys.model_fields.keys() - {"model", "handler"}
}


def digests(settings: Settings, keys: Collection[str]) -> dict[str, str]:
    """Of each of these settings that is off its default. A table's entries count one by one."""
    values = settings.model_dump(mode="json", include=set(keys), exclude_defaults=True)
    values |= {f"generation.{key}": value for key, value in values.pop("generation", {}).items()}
    return {
        key: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
        for key, value in values.items()
    }


def differing(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*one, *other} if one.get(key) != other.get(key))


def stacks_beside_the_api(settings: Settings) -> Iterator[tuple[str, Settings]]:
    """The stacks that keep a record, each with the settings of its model.

    An endpoint stack stands for its image stack too, since it is deployed after that.
    """
    yield settings.names.teardown_stack, settings
    for model in settings.each_model():
        if not model.existing_endpoint:
            yield model.names.endpoint_stack, model


def record(stack_name: str, settings: Settings) -> str:
    own = digests(settings, _keys(stack_name, settings))
    return json.dumps(own, separators=(",", ":"), sort_keys=True)


def _keys(stack_name: str, settings: Settings) -> set[str]:
    if stack_name == settings.names.teardown_stack:
        return _TEARDOWN_STACK
    keys = {*ModelKeys.model_fields, "monitoring", *_EVERY_STACK}
    # The proxy applies the defaults of a backend that does not run our engine.
    return keys if capabilities(settings.backend).own_engine else keys - {"generation"}


@dataclass
class Pending:
    changed: list[str] = field(default_factory=list)
    # Off their defaults, where the stack is too old to say what it has.
    unsure: list[str] = field(default_factory=list)


def pending_settings(session: Session, settings: Settings, stack: LiveStack) -> Pending:
    """`stack` is the teardown stack, or this model's endpoint stack. It reads no weights."""
    name, outputs = stack["StackName"], stack_outputs(stack)
    wanted = digests(settings, _keys(name, settings))
    if RECORD in outputs:
        return Pending(differing(json.loads(outputs[RECORD]), wanted))
    if name == settings.names.teardown_stack:
        changed = _lifetime_changes(settings, outputs)
    else:
        changed = _endpoint_changes(session, settings, stack)
    unsure = [key for key in wanted if key.partition(".")[0] not in changed and key not in changed]
    return Pending(sorted(key for key in changed if changed[key]), unsure)


def _lifetime_changes(settings: Settings, outputs: Mapping[str, str]) -> dict[str, bool]:
    lifetimes = {"expires_after": Output.EXPIRES_AFTER, "idle_after": Output.IDLE_AFTER}
    return {
        key: parse_lifetime(outputs[output]) != getattr(settings, key)
        for key, output in lifetimes.items()
        if output in outputs
    }


def _endpoint_changes(session: Session, settings: Settings, stack: LiveStack) -> dict[str, bool]:
    """Whether each setting has changed, of those that a stack with no record gives away."""
    outputs = stack_outputs(stack)
    changed = {
        # The API's routing tells of the backend.
        "backend": False,
        "instance_type": outputs.get(Output.INSTANCE_TYPE) not in (None, settings.instance_type),
    }
    if not Rollback.of(settings):
        changed["model"] = not names_source(settings, outputs.get(Output.MODEL, ""))
    models = deployed_properties(session, stack["StackName"], "AWS::SageMaker::Model")
    if not (models and capabilities(settings.backend).own_server):
        return changed
    live = Settings().server_environment | models[0]["PrimaryContainer"].get("Environment", {})
    wanted = settings.server_environment
    changed = {
        key: live.get(name) != wanted.get(name) for key, name in SERVER_KEYS.items()
    } | changed
    entries = differing(
        json.loads(live.get(ServerVariable.GENERATION, "{}")),
        json.loads(wanted.get(ServerVariable.GENERATION, "{}")),
    )
    return changed | {"generation": False} | {f"generation.{key}": True for key in entries}


def names_source(settings: Settings, label: str) -> bool:
    """Whether the settings name the model that a stack or a version is labelled with.

    A label has the model's pin, and may be empty.
    """
    label = unquote(label)
    named = settings.image if settings.prebuilt else settings.model
    if not label or capabilities(settings.backend).includes_weights:
        return True
    if label in (named, pinned_image(settings)) or label.startswith((f"{named}@", f"{named}?")):
        return True
    with suppress(SagetextError):
        return label == str(deployed_source(settings))
    return False
