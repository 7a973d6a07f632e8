"""Whether the region offers what the settings need, and lets enough functions run at once."""

from collections.abc import Iterator

from sagetext.account.aws.quotas import Quota
from sagetext.account.aws.session import Session
from sagetext.account.checks.capacity import needs_codebuild
from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.releases.change import Change
from sagetext.catalog import regions
from sagetext.settings import Settings

_LAMBDA_CONCURRENCY_CODE = "L-B99A9384"
_STANDARD_LAMBDA_CONCURRENCY = 1000


def check_region(change: Change, settings: Settings) -> Iterator[Verdict]:
    session, features = change.session, _features(settings)
    missing = [feature for feature in features if _is_missing(session, feature)]
    for feature in missing:
        yield Result.FAILED, feature.refusal(session.region)
    if not missing:
        yield Result.OK, f"{session.region} is not known to lack anything that the settings need."


def _features(settings: Settings) -> list[regions.Feature]:
    features = [regions.WEB_ADAPTER] if settings.streams and not settings.web_adapter_layer else []
    if settings.existing_endpoint:
        return features
    features += regions.hosting_features(settings.hosting)
    return [*features, regions.CODEBUILD] if needs_codebuild(settings) else features


def _is_missing(session: Session, feature: regions.Feature) -> bool:
    """The account's own answer is newer than the catalog's, where there is a way to ask."""
    if feature.resource_type is None:
        return feature.is_missing(session.region)
    try:
        session.cloudformation.describe_type(Type="RESOURCE", TypeName=feature.resource_type)
    except session.cloudformation.exceptions.TypeNotFoundException:
        return True
    return False


def check_concurrency(change: Change, settings: Settings) -> Iterator[Verdict]:
    """Each request holds a Lambda function for as long as it generates."""
    limits = change.session.client("lambda").get_account_settings()["AccountLimit"]
    available = limits.get("UnreservedConcurrentExecutions", limits["ConcurrentExecutions"])
    state = f"Lambda runs {available} functions at once"
    # The most that the gateway can have in flight, where every request takes the whole timeout.
    in_flight = settings.rate_limit * settings.timeout.total_seconds()
    if available >= in_flight or limits["ConcurrentExecutions"] >= _STANDARD_LAMBDA_CONCURRENCY:
        yield Result.OK, f"{state}."
        return
    quota = Quota("lambda", "", _LAMBDA_CONCURRENCY_CODE, available, change.session.region)
    # Service Quotas takes a request only for more than AWS's standard value.
    yield (
        Result.WARNING,
        f"{state}, so any caller beyond that gets a 500. Ask for more: "
        f"{quota.request(_STANDARD_LAMBDA_CONCURRENCY + 1)}",
    )
