"""API keys, each in a usage plan of its own so that each has its own limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from aws_cdk import aws_apigateway as apigateway
from constructs import Construct

from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.names import key_id_output

# An account's default burst, which no stage or plan may exceed.
_MAX_BURST = 5000


@dataclass(frozen=True, kw_only=True)
class Key:
    """A key whose value API Gateway generates, so that no template ever holds it."""

    rate: float | None = None
    """Requests a second. By default, only the stage's `rate_limit` applies."""
    daily_quota: int | None = None
    """Requests a day. By default there is no limit."""
    version: int = 1
    """Raise it to rotate: a value cannot be updated, so the key is replaced."""


def burst(rate: float) -> int:
    """The token bucket's size: two seconds of requests, and at least one."""
    return min(max(round(2 * rate), 1), _MAX_BURST)


def add_keys(
    scope: Construct, api: apigateway.RestApi, name: str, keys: Mapping[str, Key], rate_limit: float
) -> dict[str, apigateway.IApiKey]:
    _check(keys, rate_limit)
    made = {
        key_name: _add_key(Construct(scope, f"Key-{key_name}"), api, f"{name}-{key_name}", key)
        for key_name, key in keys.items()
    }
    # API Gateway runs one CreateUsagePlanKey at a time in a region, and refuses a second with 409.
    links = [c for c in scope.node.find_all() if isinstance(c, apigateway.CfnUsagePlanKey)]
    for earlier, later in pairwise(links):
        later.node.add_dependency(earlier)
    return made


def _add_key(scope: Construct, api: apigateway.RestApi, name: str, key: Key) -> apigateway.IApiKey:
    throttle = quota = None
    if key.rate:
        throttle = apigateway.ThrottleSettings(rate_limit=key.rate, burst_limit=burst(key.rate))
    if key.daily_quota:
        quota = apigateway.QuotaSettings(limit=key.daily_quota, period=apigateway.Period.DAY)
    plan = apigateway.UsagePlan(scope, "Plan", name=name, throttle=throttle, quota=quota)
    plan.add_api_stage(stage=api.deployment_stage)
    # The key is unnamed, since CloudFormation cannot replace a named one.
    api_key = apigateway.ApiKey(scope, f"Version{key.version}", description=name)
    plan.add_api_key(api_key)
    return api_key


def _check(keys: Mapping[str, Key], rate_limit: float) -> None:
    if not keys:
        raise SagetextError("With no keys, nobody could call the API. Name at least one.")
    outputs: dict[str, str] = {}
    for name, key in keys.items():
        if (other := outputs.setdefault(key_id_output(name), name)) != name:
            raise SagetextError(f"The keys {other!r} and {name!r} are too alike. Rename one.")
        if key.rate and key.rate > rate_limit:
            raise SagetextError(
                f"The key {name!r} has a rate of {key.rate:g}, but the stage stops at "
                f"{rate_limit:g} requests a second. Raise rate_limit."
            )
