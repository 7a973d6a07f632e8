"""Going back to a kept version, so that no share of the traffic stays with the one before."""

from collections.abc import Mapping
from dataclasses import dataclass

from sagetext.account.aws.failures import aws_errors, noting, telling
from sagetext.account.aws.session import Session
from sagetext.account.releases.api_alone import unsuited_model
from sagetext.account.releases.change import Change
from sagetext.account.releases.deploying import Say, make_change
from sagetext.account.releases.guests import guests_of_version
from sagetext.account.releases.history import (
    Version,
    choose_version,
    keeps_versions,
    kept_versions,
    version_in_use,
)
from sagetext.account.releases.holds import held
from sagetext.account.releases.pinning import record_in_context
from sagetext.account.releases.sharing import Turnover, listed
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.models import recorded
from sagetext.lifecycle.names import Output
from sagetext.lifecycle.versions import Versions
from sagetext.settings import Settings
from sagetext.settings.rollback import SHORT, Rollback, rollback_command, rollback_key


@dataclass(frozen=True)
class Plan:
    change: Change
    model: Settings
    rollback: Rollback
    # The tags that no later rollback should return to.
    withdrawn: list[str]
    # What else the user should know before agreeing.
    notes: list[str]


@aws_errors()
def plan_rollback(session: Session, settings: Settings, model: Settings, name: str | None) -> Plan:
    """Changes nothing. `name` is that of a version, and `model` one of the settings' models."""
    versions = kept_versions(session, model)
    in_use = version_in_use(session, model.names, versions)
    wanted = choose_version(versions, in_use, name)
    rollback = Rollback(wanted.tag, wanted.source, wanted.platform, held(model))
    if problem := rollback.problem(model):
        raise SagetextError(
            f"Version {wanted.tag[:SHORT]} {problem}. Change instance_type, or choose another."
        )
    change = Change(session, settings, model.names.own_stacks)
    change.new_rollbacks[model.name] = rollback
    copies = _copies(change, model, in_use, wanted) if in_use and in_use != wanted else []
    for copy in copies:
        _refuse_share(settings, model, copy)
    notes = [
        f"{copy} still serves the weights that you are leaving to requests that name it, and bills."
        for copy in copies
    ]
    notes += _guests_left_behind(change, model, wanted)
    if settings.evaluation:
        notes.append("A rollback does not wait for the gate, so this version is not evaluated.")
    if _deploys_api(change, model, copies):
        change.only.append(settings.names.api_stack)
        notes.append("The API is deployed too, since its models or shares have changed.")
    notes += [f"{names.model} has left the settings, and is removed." for names in change.dropped]
    passed = versions.index(wanted)
    withdrawn = [
        version.tag
        for position, version in enumerate(versions)
        if version != wanted and (position < passed or version.withdrawn or version == in_use)
    ]
    return Plan(change, model, rollback, withdrawn, notes)


def _guests_left_behind(change: Change, model: Settings, wanted: Version) -> list[str]:
    """What to tell of the guests in the settings, which go back along with their host."""
    guests, version = model.guests, f"Version {wanted.tag[:SHORT]}"
    kept = guests_of_version(change.session, model.names, wanted.guests)
    missing = sorted(guests.keys() - kept.keys())
    if sharing := [name for name in missing if change.settings.traffic[name]]:
        raise SagetextError(
            f"{version} does not hold {listed(sharing)}, whose share of the requests would fail. "
            "Nothing was changed. Remove that from the settings, and run this again."
        )
    live = change.live_guests(model)
    older = [name for name in guests if name in kept and kept[name] != live.get(name, kept[name])]
    notes = [f"{version} has an earlier {listed(older)}."] if older else []
    if missing:
        notes.append(f"{version} does not hold {listed(missing)}, whose callers will fail.")
    return notes


def roll_back(plan: Plan, context: Mapping[str, str], say: Say) -> None:
    session, model, key = plan.change.session, plan.model, rollback_key(plan.model.names)
    before = record_in_context(model.folder, key, plan.rollback.recorded())
    try:
        make_change(plan.change, context, say)
    except SagetextError:
        # A later step may have failed. The next deploy must then not ship the new weights again.
        if _is_live(plan):
            say(f"Not every step succeeded, but {plan.rollback.notice(model)}")
        else:
            record_in_context(model.folder, key, before)
        raise
    with telling(say, "A later rollback may return to the version that this one left"):
        Versions(session.ssm, model.names).set_withdrawn(plan.withdrawn)


def _is_live(plan: Plan) -> bool:
    with noting([], "The live version"):
        versions = kept_versions(plan.change.session, plan.model)
        return any(version.live and version.tag == plan.rollback.tag for version in versions)
    return False


def _copies(change: Change, model: Settings, left: Version, wanted: Version) -> list[str]:
    """The other models that serve what this one is leaving, as a promoted canary does."""
    marks = {left.tag}
    # Where both versions have the same weights, the fault lies in the rest of the image.
    if not left.fingerprint or left.fingerprint != wanted.fingerprint:
        marks = _marks(change, model)
    others = (other for other in change.settings.each_model() if other.name != model.name)
    return [other.names.model for other in others if marks & _marks(change, other)]


def _marks(change: Change, model: Settings) -> set[str]:
    """Each name by which its deployed weights are known."""
    if model.existing_endpoint:
        return set()
    session, outputs = change.session, change.stacks.outputs(model.names.endpoint_stack)
    marks = {outputs.get(Output.SOURCE_DIGEST, "")}
    versions = kept_versions(session, model) if keeps_versions(model) else []
    if in_use := version_in_use(session, model.names, versions):
        marks |= {in_use.tag, in_use.fingerprint}
    return marks - {""}


def _refuse_share(settings: Settings, model: Settings, copy: str) -> None:
    if not (share := settings.traffic[copy]):
        return
    if copy in settings.models:
        fix = f"Delete [models.{copy}] from the settings, and run this again, which removes it"
    else:
        table = f"[models.{model.names.model}]"
        fix = f"Set traffic = 0 in {table}, and run `{rollback_command(settings)}` before this"
    raise SagetextError(
        f"The model {copy} serves the same weights as {model.names.model}, and would go on "
        f"answering {share}% of the requests with them. Nothing was changed. {fix}."
    )


def _ungated_share(change: Change) -> str | None:
    """A rollback runs no gate, so it must not give a further model more traffic."""
    for name, own in change.settings.models.items() if change.settings.evaluation else ():
        if own.traffic > (change.routing[name].traffic if name in change.routing else 0):
            return f"The larger share of {name} has not passed the gate"
    return None


def _deploys_api(change: Change, model: Settings, copies: list[str]) -> bool:
    live, wanted = change.routing, recorded(change.settings.routing)
    leaving = Turnover.of(change, model).leaving
    if not live or (live == wanted and not leaving):
        return False
    problem = unsuited_model(change, updated=[model.names.model]) or _ungated_share(change)
    # Otherwise the API can wait, and an unfinished edit must not hold up a rollback.
    urgent = any(
        (routed.traffic and (name in copies or name not in wanted))
        or (name == model.names.model and routed.protocol != wanted[name].protocol)
        for name, routed in live.items()
    )
    if problem and urgent:
        raise SagetextError(
            f"{problem}, and this rollback must deploy the API too. Nothing was changed. Put "
            "that setting back, and run this again."
        )
    return problem is None
