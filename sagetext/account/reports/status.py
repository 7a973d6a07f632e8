"""The state of one deployment. It asks only AWS's control plane, and never calls the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from urllib.parse import unquote

from sagetext.account.aws.endpoints import Endpoint, find_component, find_endpoint, scaling_range
from sagetext.account.aws.failures import aws_errors, noting, one_line
from sagetext.account.aws.pricing import find_price
from sagetext.account.aws.session import Session
from sagetext.account.deployment import (
    find_stacks,
    first_failure,
    no_deployment,
    public_url,
    restrictions_in,
    stack_outputs,
)
from sagetext.account.releases.guests import live_guests
from sagetext.account.reports import activity
from sagetext.account.reports.schedule import read_schedule
from sagetext.catalog.prices import busy_hour_estimate
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.lifecycle.access_names import VPC_URL_OUTPUT
from sagetext.lifecycle.models import routed_models
from sagetext.lifecycle.names import Names, Output
from sagetext.lifecycle.records import Records, Teardown
from sagetext.lifecycle.removal.expiry import LiveStack, in_progress, last_deployed

_HOUR = timedelta(hours=1)
_LOST = "The {} was deleted outside its stack. `sagetext deploy` brings it back."


class State(StrEnum):
    IN_SERVICE = "in service"
    SCALED_TO_ZERO = "scaled to zero"
    DEPLOYING = "deploying"
    DELETING = "being torn down"
    TORN_DOWN = "torn down"
    FAILED = "failed"
    # As after `cdk destroy` of that one stack.
    NO_ENDPOINT = "no endpoint of its own"
    UNKNOWN = "unknown"


# SageMaker's states. In any other, an endpoint answers.
_BROKEN = ("Failed", "OutOfService", "UpdateRollbackFailed")
_IN_TRANSIT = {"Creating": State.DEPLOYING, "Deleting": State.DELETING}


@dataclass(frozen=True)
class Cost:
    """US dollars since the endpoint was made. Autoscaling makes the two bounds differ."""

    since: datetime
    least: float
    most: float
    # What the instances that run now cost an hour. None where the hosting has none.
    hourly: float | None
    live_price: bool


@dataclass
class Status:
    name: str
    account: str
    region: str
    stacks: dict[str, str]
    state: State = State.UNKNOWN
    url: str | None = None
    auth: str | None = None
    # The settings that limit who may call the URL.
    restrictions: list[str] = field(default_factory=list)
    # For a private API, the URL that works where the VPC endpoint has no private DNS.
    vpc_endpoint_url: str | None = None
    key: str | None = None
    instances: dict[str, int] = field(default_factory=dict)
    model: str | None = None
    weights: str | None = None
    image: str | None = None
    expires_at: datetime | None = None
    idle_after: timedelta | None = None
    # False where `expires_at` and `idle_after` could not be read, or do not apply.
    schedule_known: bool = False
    cost: Cost | None = None
    api_traffic: activity.Traffic | None = None
    endpoint_traffic: activity.Traffic | None = None
    failures: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    last_teardown: Teardown | None = None
    # The parts that AWS would not tell, each with the reason.
    unknown: list[str] = field(default_factory=list)
    # Its percentage of the requests that choose no model. None where the API does not use it.
    traffic: int | None = None
    # The other models on its endpoint, each with its percentage.
    guests: dict[str, int] = field(default_factory=dict)
    # The further models that have their own endpoints, by name.
    models: dict[str, "Status"] = field(default_factory=dict)


@aws_errors()
def read_status(
    session: Session, name: str, now: datetime, existing: Mapping[str, str | None] | None = None
) -> Status:
    """`existing` has each model's `existing_endpoint`."""
    found = find_stacks(session, name)
    if not found.ours:
        raise no_deployment(session, name)
    routed = routed_models(found.ours.get(Names(name).api_stack))
    statuses = {}
    own = {model: each for model, each in routed.items() if not each.host}
    for model in dict.fromkeys([*(names.model for names in found.models), *own]):
        status = statuses[model] = _Reader(session, Names(name).of(model), found.ours, now).read()
        status.traffic = own[model].traffic if model in own else None
        if Names(name).of(model).image_stack in found.ours:
            with noting(status.unknown, "The models on its endpoint"):
                status.guests = dict.fromkeys(live_guests(session, Names(name).of(model)), 0)
        status.guests |= {key: each.traffic for key, each in routed.items() if each.host == model}
        theirs = (existing or {}).get(model)
        if theirs and status.state in (State.TORN_DOWN, State.NO_ENDPOINT):
            status.state = State.UNKNOWN
            with noting(status.unknown, "Endpoint"):
                _read_existing(session, theirs, status)
    main = statuses.pop(MAIN_MODEL)
    main.models = statuses
    return main


def _read_existing(session: Session, name: str, status: Status) -> None:
    endpoint = find_endpoint(session, name)
    status.instances = endpoint.capacity if endpoint else {}
    if endpoint is None or endpoint.status in _BROKEN:
        status.state = State.FAILED
        status.failures.append(
            f"Your endpoint {name} is {endpoint.status if endpoint else 'gone'}."
        )
    else:
        status.state = _IN_TRANSIT.get(endpoint.status, State.IN_SERVICE)


def _has_failed(stack: LiveStack) -> bool:
    return "FAILED" in stack["StackStatus"] or "ROLLBACK" in stack["StackStatus"]


class _Reader:
    def __init__(
        self, session: Session, names: Names, stacks: dict[str, LiveStack], now: datetime
    ) -> None:
        self._session, self._names, self._now = session, names, now
        # Every model's stacks count towards the expiry, and only its own towards its state.
        self._all_stacks = stacks
        own = names.stacks if names.is_main else names.own_stacks
        self._stacks = stacks = {name: stacks[name] for name in own if name in stacks}
        states: dict[str, str] = {name: stack["StackStatus"] for name, stack in stacks.items()}
        self._status = Status(names.name, session.account, session.region, states)

    def read(self) -> Status:
        session, names, status = self._session, self._names, self._status
        outputs = stack_outputs(self._stacks.get(names.api_stack))
        if Output.URL in outputs:
            status.url = public_url(outputs)
            status.auth, status.restrictions = outputs[Output.AUTH], restrictions_in(outputs)
            if at_endpoint := outputs.get(VPC_URL_OUTPUT):
                status.vpc_endpoint_url = f"{at_endpoint}/{outputs[Output.RESOURCE]}"
            with noting(status.unknown, "API traffic"):
                status.api_traffic = activity.api_traffic(session, names.name, self._now)
        with noting(status.unknown, "Last teardown"):
            status.last_teardown = Records(session.ssm, names).last_teardown()
        with noting(status.unknown, "Expiry"):
            if schedule := read_schedule(session, names, self._all_stacks):
                status.expires_at, status.idle_after = schedule.expires_at, schedule.idle_after
                status.schedule_known = True
        for name, stack in self._stacks.items():
            if _has_failed(stack):
                with noting(status.unknown, f"Why {name} failed"):
                    status.failures.append(f"{name}: {first_failure(session, stack)}")
        with noting(status.unknown, "Endpoint"):
            self._read_state()
        return status

    def _read_state(self) -> None:
        status, stack = self._status, self._stacks.get(self._names.endpoint_stack)
        busy = [each["StackStatus"] for each in self._stacks.values() if in_progress(each)]
        endpoint = find_endpoint(self._session, self._names.endpoint) if stack else None
        if endpoint:
            status.state = self._read_endpoint(endpoint)
        elif any(map(self._failed_since_teardown, self._stacks.values())):
            status.state = State.FAILED
        elif stack and stack["StackStatus"].endswith("_COMPLETE"):
            status.state = State.FAILED
            status.failures.append(_LOST.format("endpoint"))
        else:
            status.state = State.TORN_DOWN if status.last_teardown else State.NO_ENDPOINT
        if busy:
            status.state = State.DELETING if "DELETE_IN_PROGRESS" in busy else State.DEPLOYING
        if stack is None:
            return
        if stack["StackStatus"] == "DELETE_FAILED":
            status.state = State.FAILED
        if model := stack_outputs(stack).get(Output.MODEL):
            status.model = one_line(unquote(model))
        with noting(status.unknown, "Log"):
            # After a rollback, the container that started last is the one that failed.
            if status.state is State.FAILED or _has_failed(stack):
                status.log = activity.last_log_lines(self._session, self._names)
            elif status.state in (State.IN_SERVICE, State.SCALED_TO_ZERO):
                status.weights = activity.served_weights(self._session, self._names)

    def _failed_since_teardown(self, stack: LiveStack) -> bool:
        last = self._status.last_teardown
        return _has_failed(stack) and (last is None or last_deployed(stack) > last.at)

    def _read_endpoint(self, endpoint: Endpoint) -> State:
        session, names, status = self._session, self._names, self._status
        status.instances = endpoint.capacity
        status.image = next(iter(endpoint.images), None)
        with noting(status.unknown, "Endpoint traffic"):
            status.endpoint_traffic = activity.endpoint_traffic(
                session, names, self._now, component=endpoint.has_components
            )
        if endpoint.status in _BROKEN:
            status.failures.append(f"{endpoint.name}: {endpoint.failure or endpoint.status}")
            return State.FAILED
        with noting(status.unknown, "Cost"):
            status.cost = self._cost(endpoint)
        if endpoint.status in _IN_TRANSIT:
            return _IN_TRANSIT[endpoint.status]
        if not endpoint.has_components:
            return State.IN_SERVICE
        component = find_component(session, names.component)
        if component is None:
            status.failures.append(_LOST.format("endpoint's component"))
            return State.FAILED
        status.image = component.image
        if component.status == "Failed":
            status.failures.append(f"{names.component}: {component.failure or component.status}")
            return State.FAILED
        return State.IN_SERVICE if component.copies else State.SCALED_TO_ZERO

    def _cost(self, endpoint: Endpoint) -> Cost | None:
        session, since = self._session, endpoint.created
        if endpoint.memory:
            hours = activity.busy_time(session, self._names, since, self._now) / _HOUR
            spent = hours * busy_hour_estimate(endpoint.memory / 1024)
            return Cost(since, spent, spent, None, live_price=False)
        instances = endpoint.instances or {"an unknown type": 0}
        count, hourly, live = sum(instances.values()), 0.0, True
        # With none running, the first type stands for those that autoscaling may have started.
        weights = {kind: n for kind, n in instances.items() if n} or {next(iter(instances)): 1}
        for kind, weight in weights.items():
            if (price := find_price(session, kind)) is None:
                self._status.unknown.append(f"Cost: there is no price for {kind}.")
                return None
            hourly, live = hourly + price.hourly * weight / max(count, 1), live and price.live
        each = hourly * max((self._now - since) / _HOUR, 0)
        least = most = count
        with noting(self._status.unknown, "Whether autoscaling has changed the cost"):
            least, most = scaling_range(session, self._names) or (count, count)
        return Cost(since, each * least, each * most, hourly * count, live)
