"""`sagetext check`."""

import typer

from sagetext.cli.options import Context, Json, Profile, Region, read_settings
from sagetext.cli.reporting import INCOMPLETE, findings_table, print_json, show
from sagetext.cli.terminal import say


def check(
    context: Context = None, profile: Profile = None, region: Region = None, as_json: Json = False
) -> None:
    """Find what would fail a deploy: credentials, bootstrap, quotas, the model, the name.

    It changes nothing. Exits with 1 if a check failed, else with 3 if one could not be made.

    Example: sagetext check -c env=prod
    """
    from sagetext.account.checks.findings import Finding, Result
    from sagetext.account.checks.run import run_checks
    from sagetext.account.session import open_session
    from sagetext.contract.errors import SagetextError

    settings = read_settings(context)
    try:
        session = open_session(settings, profile=profile, region=region)
    except SagetextError as error:
        findings = [Finding("credentials", Result.FAILED, str(error))]
    else:
        say(f"Checking {settings.name} in {session.place}...")
        findings = run_checks(session, settings)
    if as_json:
        print_json({"name": settings.name, "findings": findings})
    else:
        show(findings_table(findings))
    results = {finding.result for finding in findings}
    raise typer.Exit(1 if Result.FAILED in results else INCOMPLETE * (Result.UNKNOWN in results))
