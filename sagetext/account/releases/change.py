"""A deploy that is about to be made, and what it will find in the account."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from sagetext.account.aws.endpoints import Endpoint, list_endpoints
from sagetext.account.aws.quotas import Quota, find_quota
from sagetext.account.aws.session import Session
from sagetext.account.deployment import Stacks, find_stacks
from sagetext.account.releases.guests import live_guests
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.lifecycle.guests import Entry
from sagetext.lifecycle.models import Routed, routed_models
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.removal.expiry import LiveStack
from sagetext.lifecycle.removal.lost_endpoints import endpoint_is_lost
from sagetext.settings import Settings
from sagetext.settings.rollback import Rollback

T = TypeVar("T")


class Change:
    """AWS throttles these calls early, so each is made once, however many checks need it.

    `only` names the stacks to deploy, in place of them all.
    """

    def __init__(self, session: Session, settings: Settings, only: Sequence[str] = ()) -> None:
        self.session = session
        self.settings = settings
        self.only = list(only)
        # By the model's name: what this change will record in cdk.context.json, but has not yet.
        self.new_rollbacks: dict[str, Rollback] = {}
        self._answers: dict[Hashable, Future[Any]] = {}
        self._asking = threading.Lock()

    def deploys(self, stack: str) -> bool:
        return not self.only or stack in self.only

    @property
    def hosted_models(self) -> list[Settings]:
        """Those whose endpoints it deploys."""
        return [
            model
            for model in self.settings.each_model()
            if self.deploys(model.names.endpoint_stack) and not model.existing_endpoint
        ]

    def rollback(self, model: Settings) -> Rollback | None:
        return self.new_rollbacks.get(model.name) or Rollback.of(model)

    @property
    def stacks(self) -> Stacks:
        return self._once("stacks", lambda: find_stacks(self.session, self.settings.name))

    @property
    def routing(self) -> Mapping[str, Routed]:
        """The live API's."""
        return routed_models(self.stacks.ours.get(self.settings.names.api_stack))

    def live_guests(self, host: Settings) -> Mapping[str, Entry]:
        if host.names.image_stack not in self.stacks.ours:
            return {}
        return self._once(("guests", host.name), lambda: live_guests(self.session, host.names))

    @property
    def endpoints(self) -> list[Endpoint]:
        """All of the region's."""
        return self._once("endpoints", lambda: list_endpoints(self.session))

    def quota(self, service: str, name: str) -> Quota | None:
        return self._once((service, name), lambda: find_quota(self.session, service, name))

    def lost_stack(self, names: Names) -> LiveStack | None:
        """The model's endpoint stack, if its endpoint has been deleted outside it."""
        stack = self.stacks.ours.get(names.endpoint_stack)
        if stack is None:
            return None
        lost = self._once(names, lambda: endpoint_is_lost(self.session.sagemaker, names, stack))
        return stack if lost else None

    @property
    def dropped(self) -> list[Names]:
        """The models whose stacks this change removes: they have gone, or become guests."""
        kept = {MAIN_MODEL, *self.settings.own_endpoints}
        if not self.deploys(self.settings.names.api_stack):
            kept |= {name for name, routed in self.routing.items() if not routed.host}
        borrowed = {(model.existing_endpoint or "").lower() for model in self.settings.each_model()}
        ours = self.stacks.ours
        return [
            names
            for names in self.stacks.models
            if names.model not in kept
            and names.endpoint not in borrowed
            and (own := [ours[name] for name in names.own_stacks if name in ours])
            and not any(stack.get("EnableTerminationProtection") for stack in own)
        ]

    def _once(self, question: Hashable, ask: Callable[[], T]) -> T:
        """A failure is remembered too, since asking again would only prolong a throttle."""
        mine: Future[T] = Future()
        with self._asking:
            answer: Future[T] = self._answers.setdefault(question, mine)
        if answer is mine:
            try:
                mine.set_result(ask())
            except BaseException as error:
                mine.set_exception(error)
        return answer.result()
