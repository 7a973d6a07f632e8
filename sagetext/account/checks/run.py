"""Finding in seconds what would fail a deploy after many minutes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sagetext.account import bootstrap
from sagetext.account.checks.capacity import check_build, check_instance_quota
from sagetext.account.checks.changes import check_api_update, check_name, check_update
from sagetext.account.checks.findings import Finding, Result, Verdict
from sagetext.account.checks.model import check_model
from sagetext.account.checks.region import check_concurrency, check_region
from sagetext.account.checks.weights import check_weights
from sagetext.account.failures import AwsError, aws_errors
from sagetext.account.pricing import cost_sentence, live_price
from sagetext.account.session import Session
from sagetext.catalog.backends import capabilities
from sagetext.catalog.prices import hourly_estimate
from sagetext.contract.errors import SagetextError
from sagetext.settings import Settings
from sagetext.settings.rollback import Rollback

BOOTSTRAP = "bootstrap"
# These are made once, and the others for each model.
_SHARED = (BOOTSTRAP, "lambda")
_OF_THE_API = (*_SHARED, "update")

Check = Callable[[Session, Settings], Iterator[Verdict]]


def run_checks(session: Session, settings: Settings, *, only_api: bool = False) -> list[Finding]:
    """Changes nothing. A check that does not apply to these settings has no finding."""
    models = settings.each_model()
    checks: dict[str, Check] = {
        BOOTSTRAP: _check_bootstrap,
        "region": check_region,
        "name": check_name,
        "update": check_api_update if only_api else check_update,
        "quota": partial(check_instance_quota, models=models),
        "lambda": check_concurrency,
        "build": check_build,
        "model": _check_model_in_force,
        "weights": check_weights,
        "backend": _check_backend,
        "cost": _check_cost,
    }
    runs = [(name, settings) for name in checks if not only_api or name in _OF_THE_API]
    if not only_api:
        runs += [(name, model) for model in models[1:] for name in checks if name not in _SHARED]
    signed_in = Finding("credentials", Result.OK, f"{session.identity}, in {session.region}.")
    with ThreadPoolExecutor(len(checks)) as pool:
        results = pool.map(lambda run: _run(run[0], checks[run[0]], session, run[1]), runs)
        return [signed_in, *(finding for findings in results for finding in findings)]


def _check_model_in_force(session: Session, settings: Settings) -> Iterator[Verdict]:
    """After a rollback, the model in the settings is not read, and need not exist."""
    if not Rollback.of(settings):
        yield from check_model(session, settings)


def _run(name: str, check: Check, session: Session, settings: Settings) -> list[Finding]:
    findings = []
    name = name if settings.names.is_main else f"{settings.names.model}: {name}"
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
