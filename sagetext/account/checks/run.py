"""Finding in seconds what would fail a deploy after many minutes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from sagetext.account import bootstrap
from sagetext.account.checks.capacity import check_build, check_instance_quota
from sagetext.account.checks.changes import check_name, check_update
from sagetext.account.checks.findings import Finding, Result, Verdict
from sagetext.account.checks.model import check_model
from sagetext.account.checks.region import check_concurrency, check_region
from sagetext.account.failures import AwsError, aws_errors
from sagetext.account.pricing import cost_sentence, live_price
from sagetext.account.session import Session
from sagetext.catalog.backends import capabilities
from sagetext.catalog.prices import hourly_estimate
from sagetext.contract.errors import SagetextError
from sagetext.settings import Settings

BOOTSTRAP = "bootstrap"

Check = Callable[[Session, Settings], Iterator[Verdict]]


def run_checks(session: Session, settings: Settings) -> list[Finding]:
    """Changes nothing. A check that does not apply to these settings has no finding."""
    checks: dict[str, Check] = {
        BOOTSTRAP: _check_bootstrap,
        "region": check_region,
        "name": check_name,
        "update": check_update,
        "quota": check_instance_quota,
        "lambda": check_concurrency,
        "build": check_build,
        "model": check_model,
        "backend": _check_backend,
        "cost": _check_cost,
    }
    signed_in = Finding("credentials", Result.OK, f"{session.identity}, in {session.region}.")
    with ThreadPoolExecutor(len(checks)) as pool:
        results = pool.map(lambda name: _run(name, checks[name], session, settings), checks)
        return [signed_in, *(finding for findings in results for finding in findings)]


def _run(name: str, check: Check, session: Session, settings: Settings) -> list[Finding]:
    findings = []
    try:
        with aws_errors():
            for result, message in check(session, settings):
                findings.append(Finding(name, result, message))
    except SagetextError as error:
        result = Result.UNKNOWN if isinstance(error, AwsError) else Result.FAILED
        findings.append(Finding(name, result, str(error)))
    return findings


def _check_bootstrap(session: Session, settings: Settings) -> Iterator[Verdict]:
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


def _check_backend(session: Session, settings: Settings) -> Iterator[Verdict]:
    warning = capabilities(settings.backend).gpu_warning
    if warning and settings.instance.gpus and not settings.existing_endpoint:
        yield Result.WARNING, warning


def _check_cost(session: Session, settings: Settings) -> Iterator[Verdict]:
    if settings.existing_endpoint:
        return
    price = live_price(session, settings.instance_type)
    known = price or hourly_estimate(settings.instance_type) or settings.instance.serverless
    yield Result.OK if known else Result.UNKNOWN, cost_sentence(settings, price)
