"""What each endpoint cost in a period, divided among those who used it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from sagetext.account.aws.endpoints import find_endpoint
from sagetext.account.aws.pricing import hourly_cost
from sagetext.account.aws.session import Session
from sagetext.catalog.prices import busy_hour_estimate

Group = TypeVar("Group", bound=Hashable)


@dataclass
class Load:
    """What some requests asked of one endpoint."""

    tokens: int = 0
    milliseconds: float = 0


class Share(NamedTuple):
    # Of all the endpoints' cost, and in US dollars. None where a price is unknown.
    fraction: float | None = None
    dollars: float | None = None


def endpoint_cost(
    session: Session, name: str, since: datetime, until: datetime, busy: timedelta
) -> float | None:
    """As if it had always had the instances that it has now. None if it has none, or no price."""
    endpoint, hour = find_endpoint(session, name), timedelta(hours=1)
    if endpoint is None:
        return None
    if endpoint.memory:
        return busy_hour_estimate(endpoint.memory / 1024) * (busy / hour)
    hourly = hourly_cost(session, endpoint.instances)
    return hourly * max((until - max(since, endpoint.created)) / hour, 0) if hourly else None


def divide(
    loads: Mapping[str, Mapping[Group, Load]], costs: Mapping[str, float | None]
) -> dict[Group, Share]:
    """Both are by endpoint. Each is divided by tokens, or by time where it counted no tokens."""
    priced = all(costs.get(name) is not None for name in loads)
    if not priced and len(loads) > 1:
        return {}
    parts: dict[Group, float] = defaultdict(float)
    for name, by_group in loads.items():
        counted = any(load.tokens for load in by_group.values())
        weights = {g: load.tokens if counted else load.milliseconds for g, load in by_group.items()}
        whole, cost = sum(weights.values()) or 1, (costs[name] or 0) if priced else 1
        for group, weight in weights.items():
            parts[group] += cost * weight / whole
    total = sum(parts.values())
    return {
        group: Share(round(part / total, 4) if total else None, round(part, 4) if priced else None)
        for group, part in parts.items()
    }
