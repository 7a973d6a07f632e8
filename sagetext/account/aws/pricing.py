"""An instance's price: live from AWS where that can be had, else from the table."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta

from botocore.exceptions import BotoCoreError, ClientError

from sagetext.account.aws.session import Session
from sagetext.catalog.hosting import hosting_for
from sagetext.catalog.prices import (
    BUDGET_A_MILLION_REQUESTS,
    FIREWALL_A_MILLION_REQUESTS,
    MONITORING_A_MONTH,
    MONTH,
    VPC_ENDPOINT_AN_HOUR,
    describe_cost,
    dollars,
    firewall_a_month,
    hourly_estimate,
)
from sagetext.lifecycle.access_names import Restriction
from sagetext.settings import Settings

# S3 Standard in us-east-1, in US dollars.
_S3_WRITE = 0.005 / 1000
_S3_GB_MONTH = 0.023
_CAPTURE_KB = 4


@dataclass(frozen=True)
class Price:
    """US dollars for one instance for an hour."""

    hourly: float
    live: bool


def find_price(session: Session, instance_type: str) -> Price | None:
    if live := live_price(session, instance_type):
        return Price(live, live=True)
    estimate = hourly_estimate(instance_type)
    return Price(estimate, live=False) if estimate else None


def hourly_cost(session: Session, instances: Mapping[str, int]) -> float | None:
    """Of so many of each type. None where there is no type, or one has no price."""
    costs = []
    for kind, count in instances.items():
        if (price := find_price(session, kind)) is None:
            return None
        costs.append(price.hourly * count)
    return sum(costs) if costs else None


def live_price(session: Session, instance_type: str) -> float | None:
    """None where the price list cannot be asked, or has nothing that we understand."""
    if not hosting_for(instance_type).has_instances:
        return None
    wanted = {"regionCode": session.region, "component": "Hosting", "instanceName": instance_type}
    try:
        pages = session.pricing.get_paginator("get_products").paginate(
            ServiceCode="AmazonSageMaker",
            Filters=[{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()],
        )
        prices = [price for page in pages for p in page["PriceList"] for price in _on_demand(p)]
    except (ClientError, BotoCoreError, ValueError, LookupError, TypeError, AttributeError):
        return None
    # A free tier appears as a second price, of zero.
    return max(prices, default=0) or None


def _on_demand(product: str) -> list[float]:
    return [
        float(dimension["pricePerUnit"]["USD"])
        for offer in json.loads(product)["terms"].get("OnDemand", {}).values()
        for dimension in offer["priceDimensions"].values()
    ]


def cost_sentence(settings: Settings, price: float | None) -> str:
    """`price` is the live one, where there is one."""
    cost = describe_cost(settings.hosting, expires_after=settings.expires_after, live_price=price)
    return " ".join([cost, *(api_costs(settings) if settings.names.is_main else ())])


def api_costs(settings: Settings) -> Iterator[str]:
    """A sentence for each thing that a deployment has once, and that outlives its endpoint."""
    if settings.capture:
        yield _capture_cost(settings)
    if settings.has_firewall:
        yield (
            f"The firewall adds ${firewall_a_month(allowed_ips=bool(settings.allowed_ips))} a "
            "month until `sagetext teardown --all`, and "
            f"${FIREWALL_A_MILLION_REQUESTS:.2f} to a million requests."
        )
    if count := len(settings.vpc_endpoints):
        monthly = count * VPC_ENDPOINT_AN_HOUR * (MONTH / timedelta(hours=1))
        yield (
            f"Your vpc_endpoints cost {dollars(monthly)} a month for each availability zone, and "
            "no teardown deletes them."
        )
    if any(key.daily_tokens for key in settings.keys.values()):
        yield (
            f"Counting daily_tokens adds about {dollars(BUDGET_A_MILLION_REQUESTS)} to a million "
            "requests."
        )
    if settings.monitoring:
        yield (
            "Past CloudWatch's free tier, the dashboard and the alarms add about "
            f"${MONITORING_A_MONTH} a month until `sagetext teardown --all`."
        )


def firewall_cost(restrictions: Collection[str]) -> int:
    """A month of a live deployment's firewall. 0 where it has none."""
    if Restriction.FIREWALL not in restrictions:
        return 0
    return firewall_a_month(allowed_ips=Restriction.ADDRESSES in restrictions)


def _capture_cost(settings: Settings) -> str:
    captured = 1e6 * settings.capture / 100
    gigabyte_months = captured * _CAPTURE_KB / 1e6 * settings.capture_retention_days / 30
    cost = captured * _S3_WRITE + gigabyte_months * _S3_GB_MONTH
    return (
        f"Capturing {settings.capture:g}% adds about ${cost:,.2f} to a million requests of "
        f"{_CAPTURE_KB} KB, kept for {settings.capture_retention_days:,} days."
    )
