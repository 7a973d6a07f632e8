"""Finding in seconds what would fail a deploy after many minutes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from sagetext.account.aws import bootstrap
from sagetext.account.aws.failures import AwsError, aws_errors
from sagetext.account.aws.pricing import cost_sentence, live_price
from sagetext.account.checks.capacity import check_build, check_instance_quota
from sagetext.account.checks.changes import check_name, check_update
from sagetext.account.checks.domain import check_domain
from sagetext.account.checks.findings import Finding, Result, Verdict
from sagetext.account.checks.guests import check_guests
from sagetext.account.checks.model import check_model
from sagetext.account.checks.region import check_concurrency, check_region
from sagetext.account.checks.weights import check_weights
from sagetext.account.releases.change import Change
from sagetext.catalog.prices import hourly_estimate
from sagetext.contract.errors import SagetextError
from sagetext.settings import Settings
from sagetext.settings.deployable import check_deployable

BOOTSTRAP = "bootstrap"
# These are made once, and the others for each model.
_SHARED = (BOOTSTRAP, "lambda", "domain")

Check = Callable[[Change, Settings], Iterator[Verdict]]


def run_checks(change: Change) -> list[Finding]:
    """Changes nothing. A check that does not apply to this change has no finding."""
    session = change.session
    checks: dict[str, Check] = {
        BOOTSTRAP: _check_bootstrap,
        "region": check_region,
        "name": check_name,
        "update": check_update,
        "quota": check_instance_quota,
        "lambda": check_concurrency,
        "domain": check_domain,
        "build": check_build,
        "model": _check_model_in_force,
        "guests": check_guests,
        "weights": check_weights,
        "backend": _check_backend,
        "cost": _check_cost,
    }
    models = change.settings.each_model()
    runs = [(name, model) for model in models for name in checks if _applies(name, change, model)]
    signed_in = Finding("credentials", Result.OK, f"{session.identity}, in {session.region}.")
    with ThreadPoolExecutor(len(checks)) as pool:
        results = pool.map(lambda run: _run(run[0], checks[run[0]], change, run[1]), runs)
        return [signed_in, *(finding for findings in results for finding in findings)]


def _applies(check: str, change: Change, model: Settings) -> bool:
    names = model.names
    if check in _SHARED:
        return names.is_main and change.deploys(names.api_stack)
    if check == "update":
        return True
    # A rollback deploys only some stacks, and reads and builds nothing.
    return change.deploys(names.endpoint_stack) if check == "quota" else not change.only


def _check_model_in_force(change: Change, settings: Settings) -> Iterator[Verdict]:
    """After a rollback, the model in the settings need not exist."""
    if not change.rollback(settings):
        yield from check_model(change.session, settings)


def _run(name: str, check: Check, change: Change, settings: Settings) -> list[Finding]:
    findings = []
    name = name if settings.names.is_main else f"{settings.names.model}: {name}"
    try:
        with aws_errors():
            for result, message in check(change, settings):
                findings.append(Finding(name, result, message))
    except AwsError as error:
        findings.append(Finding(name, Result.UNKNOWN, str(error), transient=error.passing))
    except SagetextError as error:
        findings.append(Finding(name, Result.FAILED, str(error)))
    return findings


def _check_bootstrap(change: Change, settings: Settings) -> Iterator[Verdict]:
    session = change.session
    version = bootstrap.bootstrap_version(session, bootstrap.app_qualifier(settings.folder))
    if version >= bootstrap.LEAST_VERSION:
        yield Result.OK, f"The CDK's bootstrap is at version {version}."
        return
    fault = f"has only version {version} of" if version else "lacks"
    yield (
        Result.FAILED,
        f"{session.region} {fault} the CDK's bootstrap. `sagetext deploy` offers to add it, or "
        f"run `cdk bootstrap {bootstrap.bootstrap_target(session)}`.",
    )


def _check_backend(change: Change, settings: Settings) -> Iterator[Verdict]:
    check_deployable(settings)
    yield from ()


def _check_cost(change: Change, settings: Settings) -> Iterator[Verdict]:
    if settings.existing_endpoint:
        return
    price = live_price(change.session, settings.instance_type)
    hosting, fallback = settings.hosting, settings.fallback_instance_type
    known = bool(price or hourly_estimate(settings.instance_type) or not hosting.has_instances)
    known = known and not (fallback and hourly_estimate(fallback) is None)
    yield Result.OK if known else Result.UNKNOWN, cost_sentence(settings, price)
