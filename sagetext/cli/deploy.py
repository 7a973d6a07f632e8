"""`sagetext deploy`."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sagetext.cli.check import SkipCheck, require_checks
from sagetext.cli.eval import (
    GATE_FAILED,
    Html,
    Markdown,
    check_reports,
    terminal_summary,
    write_reports,
)
from sagetext.cli.options import Context, Json, Profile, Region, read_settings
from sagetext.cli.reporting import columns, confirm, describe_expiry, print_json, show
from sagetext.cli.signals import unwind_on_signals
from sagetext.cli.terminal import say
from sagetext.contract.attributes import TEST_PURPOSE
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.account.aws.session import Session
    from sagetext.account.releases.change import Change
    from sagetext.evaluation.report import Report
    from sagetext.settings import Settings

BootstrapUnasked = Annotated[bool, typer.Option("--yes", "-y", help="Bootstrap without asking.")]
Wait = Annotated[bool, typer.Option(help="Wait until a request succeeds.")]
StageUrl = Annotated[
    str | None, typer.Option(help="Send requests to this stage URL, such as a domain's.")
]


def deploy(
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
    yes: BootstrapUnasked = False,
    keep_pin: Annotated[
        bool, typer.Option("--keep-pin", help="Keep the pin in cdk.context.json, even if stale.")
    ] = False,
    skip_check: SkipCheck = False,
    only: Annotated[
        Literal["api"] | None,
        typer.Option(help="`api` deploys keys, limits and shares alone, and ships no weights."),
    ] = None,
    wait: Wait = True,
    url: StageUrl = None,
    html: Html = None,
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Check, run the gate and `cdk deploy --all`, and wait for the URL.

    Exits with 3, and gives no model new traffic, if one fails the settings' [evaluation].

    Example: sagetext deploy -c env=dev
    """
    from sagetext.account.aws.session import open_session

    settings = read_settings(context)
    release = Release(settings, context, url, html, markdown, as_json)
    session = open_session(settings, profile=profile, region=region)
    release.approve(session, yes=yes, keep_pin=keep_pin, skip_check=skip_check, only_api=bool(only))
    release.make(wait=wait)


class Release:
    """A deploy in two steps. Until `make`, the API and the live models stay as they are."""

    _change: "Change"

    def __init__(
        self,
        settings: "Settings",
        context: list[str] | None,
        url: str | None,
        html: Path | None,
        markdown: Path | None,
        as_json: bool,
    ) -> None:
        from sagetext.account.aws import cdk
        from sagetext.client.transport import stage_url
        from sagetext.settings.file import parse_context

        self._settings, self._overrides = settings, parse_context(context or [])
        if "ci" in self._overrides:
            raise SagetextError("The CI stack has no URL to wait for. Run `cdk deploy -c ci=true`.")
        self._url = url and stage_url(url, settings.resource)
        self._reports, self._as_json = (html, markdown), as_json
        self._evaluation: Report | None = None
        cdk.require_app(settings.folder)

    def approve(
        self,
        session: "Session",
        *,
        yes: bool,
        keep_pin: bool,
        skip_check: bool,
        only_api: bool = False,
    ) -> None:
        """Pins the models, and raises unless the checks and the gate allow the deploy."""
        from sagetext.account.aws.bootstrap import bootstrap_target
        from sagetext.account.aws.cdk import run_cdk
        from sagetext.account.aws.failures import telling
        from sagetext.account.checks.guests import record_guest_sizes
        from sagetext.account.checks.sizes import record_sizes
        from sagetext.account.releases.api_alone import require_api_alone
        from sagetext.account.releases.change import Change
        from sagetext.account.releases.holds import complete_hold, move_held_pin
        from sagetext.account.releases.key_plans import record_key_plans
        from sagetext.account.releases.pinning import record_adapters, record_guest_pins, record_pin
        from sagetext.settings.cdk_context import ONLY_API

        settings = self._settings
        say(f"Deploying {settings.name} to {session.place}.")
        change = Change(session, settings, [settings.names.api_stack] if only_api else [])
        self._change = change
        # Before the checks, which must judge the weights that will be deployed.
        # What the API alone is to call must be there already, so its listing stays.
        if news := record_adapters(session, settings, keep=keep_pin or only_api):
            say(news)
        for model in change.hosted_models:
            for news in record_guest_pins(session, model, keep=keep_pin):
                say(news)
            pin = move_held_pin if change.rollback(model) else record_pin
            if news := pin(session, model, keep=keep_pin):
                say(news)
            if not change.rollback(model):
                record_sizes(session, model)
                record_guest_sizes(session, model)
        # The checks, which follow, stop a deploy that AWS is throttling.
        with telling(say, "Which stack holds each key's usage plan is unknown"):
            if news := record_key_plans(change):
                say(news)
        if only_api:
            require_api_alone(change, trust_settings=skip_check)
            self._overrides[ONLY_API] = "true"
        if require_checks(change, skip=skip_check, can_bootstrap=True):
            if not yes:
                confirm(
                    f"Bootstrap {session.place} for the CDK? It makes a bucket, and admin roles."
                )
            run_cdk(
                session, settings.folder, self._overrides, "bootstrap", bootstrap_target(session)
            )
        for model in () if skip_check else change.hosted_models:
            if rollback := change.rollback(model):
                complete_hold(model, rollback)
        if settings.evaluation:
            self._pass_gate()
            # The gate may have made stacks.
            self._change = Change(session, settings, change.only)

    def _pass_gate(self) -> None:
        from sagetext.evaluation.gate import run_gate

        table = self._settings.evaluation
        assert table
        check_reports(self._settings.path(table.file), *self._reports)
        try:
            with unwind_on_signals():
                report = run_gate(table, self._change, self._overrides, self._url, say)
        except SagetextError as error:
            raise SagetextError(
                f"{error} The gate could not finish, so no model got new traffic. To go on with no "
                "gate, add -c evaluation= to the command."
            ) from None
        self._evaluation = report
        if report is None:
            return
        write_reports(report, *self._reports)
        if not report.failures:
            say(f"{terminal_summary(report)}\n\nThe gate is passed.")
            return
        if self._as_json:
            print_json({"name": self._settings.name, "evaluation": report})
        else:
            show(terminal_summary(report))
        say("The gate has stopped this deploy. The API and the live models are as they were.")
        raise typer.Exit(GATE_FAILED)

    def make(self, *, wait: bool) -> None:
        from sagetext.account.deployment import find_deployment
        from sagetext.account.releases.deploying import make_change

        session, settings = self._change.session, self._settings
        make_change(self._change, self._overrides, say)
        deployment, weights = find_deployment(session, settings.name), None
        # With the API alone, the endpoints were not touched, and may well be torn down or asleep.
        if wait and not self._change.only:
            from sagetext.cli.smoke import models_to_try, wait_for_answer
            from sagetext.client.direct import Reach

            say("Waiting until a request succeeds...")
            reach = Reach(deployment, self._url, say)
            for model in models_to_try(settings):
                # The version that was rolled back to may be from before this guest.
                if model.is_guest and self._change.rollback(model.host):
                    continue
                with reach.client(model.names.model, purpose=TEST_PURPOSE) as client:
                    weights = wait_for_answer(client, model, say)
        _report(session, settings, deployment.outputs, weights, self._evaluation, self._as_json)


def _report(
    session: "Session",
    settings: "Settings",
    outputs: dict[str, str],
    weights: str | None,
    evaluation: "Report | None",
    as_json: bool,
) -> None:
    from sagetext.account.aws.failures import telling
    from sagetext.account.deployment import find_stacks, public_url
    from sagetext.account.releases.sharing import listed
    from sagetext.account.reports.schedule import read_schedule
    from sagetext.lifecycle.models import recorded
    from sagetext.lifecycle.names import Output

    schedule = None
    with telling(say, "The expiry is unknown"):
        stacks = find_stacks(session, settings.name).ours
        schedule = read_schedule(session, settings.names, stacks)
    url = public_url(outputs)
    curl = outputs[Output.CURL]
    if as_json:
        expires_at = schedule.expires_at if schedule else None
        result = {"url": url, "curl": curl, "weights": weights, "expires_at": expires_at}
        print_json({"name": settings.name, **result, "evaluation": evaluation})
        return
    rows = [("URL", url), *([("Weights", weights)] if weights else [])]
    if len(routing := recorded(settings.routing)) > 1:
        rows.append(("Traffic", ", ".join(f"{m} {each.traffic}%" for m, each in routing.items())))
    for host in settings.each_model():
        if guests := host.guests:
            rows.append((f"Beside {host.names.model}", listed(list(guests))))
    if settings.domain and not settings.hosted_zone:
        record = f"{settings.domain.partition('/')[0]} CNAME {outputs[Output.DOMAIN_TARGET]}"
        rows.append(("DNS", f"The URL needs this record: {record}"))
    if schedule:
        now = datetime.now(UTC)
        rows.append(("Expires", describe_expiry(schedule.expires_at, schedule.idle_after, now)))
    if session.profile is not None:
        # The command fetches the key, so it needs the credentials that deployed.
        curl = curl.replace("$(aws ", f"$(aws --profile {shlex.quote(session.profile)} ", 1)
    show(f"{columns(rows)}\n\n{curl}")
