"""Which models a deploy would give traffic that they have not had, and so must pass the gate."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sagetext.account.releases.applied import Pending, digests, pending_settings
from sagetext.account.releases.change import Change
from sagetext.account.releases.holds import IMAGE_KEYS, overridden
from sagetext.account.releases.pinning import deployed_identity, guest_digests, model_source
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.names import Names, Output
from sagetext.models.fingerprint import file_digest
from sagetext.settings import Settings
from sagetext.settings.hosted_model import HOSTING_KEYS, ModelKeys
from sagetext.settings.rollback import Rollback, undo_command

# The output in which a model's stacks record what decides its answers, as `SETTINGS-FILES`.
ANSWERS = "AnswersV1"
# Every other setting of a model counts, so that a new one is gated until it is listed here.
# `model` only names the weights, whose files are compared.
_CHANGE_NO_ANSWER = {
    *HOSTING_KEYS,
    *("model", "draft_model", "hub_token_secret", "image", "build_size", "keep_images"),
    *("max_batch_size", "max_queue", "threads", "inference_ami_version"),
}
ANSWER_KEYS = ModelKeys.model_fields.keys() - _CHANGE_NO_ANSWER


@dataclass(frozen=True)
class Unproven:
    model: Settings
    # The name under which the URL already serves this very model, if it does.
    live_as: str | None
    # False where the deploy leaves its endpoint as it is.
    needs_endpoint: bool


def answer_records(model: Settings) -> dict[str, str]:
    """By the stack's name. The image stack's outlives an expiry, and covers only the image."""
    if model.existing_endpoint or Rollback.of(model):
        return {}
    files = [digest for key, digest in overridden(model).items() if key not in IMAGE_KEYS]
    for path in map(model.path, model.handler_files):
        own = (file for file in [path, *sorted(path.rglob("*"))] if file.is_file())
        files += [file_digest(file) for file in own if "__pycache__" not in file.parts]
    image, endpoint = model.names.own_stacks
    keys = {image: ANSWER_KEYS & {*IMAGE_KEYS, "backend"}, endpoint: ANSWER_KEYS}
    return {stack: f"{_of_settings(model, keys[stack])}-{_digest(files)}" for stack in keys}


def _of_settings(model: Settings, keys: Collection[str]) -> str:
    # A folder's name is no part of the answers, but an image's address is.
    return _digest([digests(model, keys), model.image if model.image_is_uri else None])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Live:
    """The deployment as it is before a change."""

    def __init__(self, change: Change) -> None:
        self._change, self._names = change, change.settings.names
        outputs = change.stacks.outputs(self._names.api_stack)
        self.shares = {name: routed.traffic for name, routed in change.routing.items()}
        if Output.URL in outputs and not self.shares:
            # An API from before it could have several models.
            self.shares = {MAIN_MODEL: 100}
        called = json.loads(outputs.get(Output.ENDPOINTS, "[]"))
        self._called = {name: self._names.of(name).endpoint for name in self.shares}
        self._called |= dict(zip(self.shares, called, strict=False))
        # By a guest's name, that of its host.
        self._hosts = {name: routed.host for name, routed in change.routing.items() if routed.host}
        for host in change.settings.each_model() if self.shares else ():
            guests = change.live_guests(host).keys() - self.shares.keys()
            self._hosts |= dict.fromkeys(guests, host.names.model)
        self.shares = dict.fromkeys(self._hosts, 0) | self.shares

    def is_up(self, name: str) -> bool:
        """Whether the URL has an endpoint to call for this model."""
        if name not in self.shares:
            return False
        name = self._hosts.get(name, name)
        names = self._names.of(name)
        if self._called[name] != names.endpoint:
            return True
        outputs = self._change.stacks.outputs(names.endpoint_stack)
        return bool(outputs) and not self._change.lost_stack(names)

    def last_image(self, name: str) -> str | None:
        """The address of the image that the model ran, even if its endpoint has expired."""
        outputs = self._change.stacks.outputs(self._names.of(name).image_stack)
        return outputs.get("ImageUri") if name in self.shares else None

    def may_serve(self, model: Settings) -> bool:
        """Whether the live model of that name is this one, as far as its weights can be seen."""
        if model.is_guest:
            return self._has_guest(model)
        unseen = model_source(model) and deployed_identity(model) is None
        return model.names.model in self.shares and bool(unseen or self._has(model, model.names))

    def unproven(self) -> Iterator[Unproven]:
        """The main model comes first. A rollback's version has had traffic, and is proven."""
        change = self._change
        for model in change.settings.each_model():
            name, share = model.names.model, change.settings.traffic[model.names.model]
            # The main model answers for any other that is down, so it always has traffic.
            if not (share or model.names.is_main):
                continue
            deployed = change.deploys(model.names.endpoint_stack) and not model.existing_endpoint
            if change.rollback(model):
                self._refuse_change_to_rollback(model)
                same = [name]
            elif deployed or model.existing_endpoint:
                same = [other for other in self.shares if self._has(model, self._names.of(other))]
            else:
                same = [name] if self._has_settings(model) else []
            grows = not model.names.is_main and share > self.shares.get(name, 0)
            if grows or name not in same:
                live_as = next(filter(self.is_up, sorted(same, key=lambda n: n != name)), None)
                yield Unproven(model, live_as, needs_endpoint=deployed and live_as is None)
        for name, table in change.settings.models.items():
            if table.endpoint and table.traffic:
                yield from self._unproven_guest(change.settings.for_model(name), table.traffic)

    def _unproven_guest(self, guest: Settings, share: int) -> Iterator[Unproven]:
        change, name, host = self._change, guest.names.model, guest.host
        deployed = change.deploys(host.names.endpoint_stack) and not change.rollback(host)
        same = self._has_guest(guest) if deployed else name in self._hosts
        if share > self.shares.get(name, 0) or not same:
            live_as = name if same and self.is_up(name) else None
            yield Unproven(guest, live_as, needs_endpoint=deployed and live_as is None)

    def _has_guest(self, guest: Settings) -> bool:
        """An adapter's answers also depend on its host."""
        name, host = guest.names.model, guest.host
        if self._hosts.get(name) != host.names.model or not self._has(host, host.names):
            return False
        live = self._change.live_guests(host).get(name)
        return live is not None and live.digest == guest_digests(host).get(name)

    def _has(self, model: Settings, names: Names) -> bool:
        """Whether the live model with these names is the one that `model` describes."""
        if names.model in self._hosts or names.model not in self._called:
            return False
        if self._called[names.model] != (model.existing_endpoint or names.endpoint).lower():
            return False
        if model.existing_endpoint:
            return True
        identity = deployed_identity(model)
        if identity is None and model_source(model):
            return False
        image, endpoint = answer_records(model).values()
        if not (outputs := self._change.stacks.outputs(names.endpoint_stack)):
            return self._change.stacks.outputs(names.image_stack).get(ANSWERS) == image
        if ANSWERS in outputs:
            return outputs[ANSWERS] == endpoint
        # The stack is from an earlier sagetext, or holds a rollback.
        return outputs.get(Output.SOURCE_DIGEST) == identity and not self._differing(model, names)

    def _differing(self, model: Settings, names: Names) -> set[str]:
        """The settings that decide its answers, and that the live endpoint may not have."""
        stack = self._change.stacks.ours.get(names.endpoint_stack)
        pending = pending_settings(self._change.session, model, stack) if stack else Pending()
        return {key.partition(".")[0] for key in (*pending.changed, *pending.unsure)} & ANSWER_KEYS

    def _refuse_change_to_rollback(self, model: Settings) -> None:
        """With other settings, the version is no longer one that has had traffic."""
        if changed := sorted(self._differing(model, model.names) - {*IMAGE_KEYS}):
            raise SagetextError(
                f"{model.name} is rolled back, so the change to {' and '.join(changed)} cannot be "
                f"evaluated. Put that back, or run `{undo_command(model)}`."
            )

    def _has_settings(self, model: Settings) -> bool:
        """For the API alone, which reads no weights, but applies some backends' `generation`."""
        record = self._change.stacks.outputs(model.names.endpoint_stack).get(ANSWERS)
        return record is None or record.startswith(_of_settings(model, ANSWER_KEYS))
