"""`sagetext check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sagetext.cli.options import Context, Json, Profile, Region, read_settings
from sagetext.cli.reporting import INCOMPLETE, findings_table, print_json, show
from sagetext.cli.terminal import say
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.account.releases.change import Change

SkipCheck = Annotated[bool, typer.Option("--skip-check", help="Go on even if a check fails.")]


def check(
    context: Context = None, profile: Profile = None, region: Region = None, as_json: Json = False
) -> None:
    """Find what would fail a deploy: credentials, bootstrap, quotas, the model, the name.

    It changes nothing. Exits with 1 if a check failed, else with 3 if one could not be made.

    Example: sagetext check -c env=prod
    """
    from sagetext.account.aws.session import open_session
    from sagetext.account.checks.findings import Finding, Result
    from sagetext.account.checks.run import run_checks
    from sagetext.account.releases.change import Change

    settings = read_settings(context)
    try:
        session = open_session(settings, profile=profile, region=region)
    except SagetextError as error:
        findings = [Finding("credentials", Result.FAILED, str(error))]
    else:
        say(f"Checking {settings.name} in {session.place}...")
        findings = run_checks(Change(session, settings.with_current_adapters(lambda: session.s3)))
    if as_json:
        print_json({"name": settings.name, "findings": findings})
    else:
        show(findings_table(findings))
    results = {finding.result for finding in findings}
    raise typer.Exit(1 if Result.FAILED in results else INCOMPLETE * (Result.UNKNOWN in results))


def require_checks(change: "Change", *, skip: bool, can_bootstrap: bool) -> bool:
    """Shows the checks, and raises unless they allow the change.

    Returns whether the region needs the CDK's bootstrap.
    """
    from sagetext.account.checks.findings import Result
    from sagetext.account.checks.run import BOOTSTRAP, run_checks

    findings = run_checks(change)
    say(findings_table(findings))
    failed = {finding.check for finding in findings if finding.result is Result.FAILED}
    if not skip and (blocking := sorted(failed - {BOOTSTRAP} if can_bootstrap else failed)):
        raise SagetextError(
            f"Nothing was deployed, because of the failed check of: {', '.join(blocking)}. Its "
            "fix is above. If the check is wrong, pass --skip-check."
        )
    if not skip and (unmade := sorted({each.check for each in findings if each.transient})):
        raise SagetextError(
            f"Nothing was deployed, because AWS did not answer the check of: {', '.join(unmade)}. "
            "Try again in a minute, or pass --skip-check."
        )
    return BOOTSTRAP in failed
