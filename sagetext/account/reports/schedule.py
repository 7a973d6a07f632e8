"""When a deployment's endpoint will be deleted, as its teardown function sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from sagetext.account.aws.failures import aws_errors
from sagetext.account.aws.session import Session
from sagetext.account.deployment import find_stacks, stack_outputs
from sagetext.contract.errors import SagetextError
from sagetext.lifecycle.names import Names, Output
from sagetext.lifecycle.records import Record, Records
from sagetext.lifecycle.removal.expiry import NEVER, LiveStack, parse_lifetime, read_clock


@dataclass(frozen=True)
class Schedule:
    """None stands for never."""

    expires_at: datetime | None = None
    idle_after: timedelta | None = None
    postponed_until: datetime | None = None


def read_schedule(
    session: Session, names: Names, stacks: Mapping[str, LiveStack]
) -> Schedule | None:
    """From what is deployed, never from the settings. None where there is no endpoint stack."""
    endpoint, teardown = stacks.get(names.endpoint_stack), stacks.get(names.teardown_stack)
    if endpoint is None:
        return None
    if teardown is None or endpoint.get("EnableTerminationProtection"):
        return Schedule()
    outputs = stack_outputs(teardown)
    lifetime = parse_lifetime(outputs.get(Output.EXPIRES_AFTER, NEVER))
    clock = read_clock(stacks.values(), Records(session.ssm, names))
    return Schedule(
        clock.due(lifetime) if lifetime else None,
        parse_lifetime(outputs.get(Output.IDLE_AFTER, NEVER)),
        clock.postponed_until,
    )


@aws_errors()
def postpone(session: Session, name: str, by: timedelta, now: datetime) -> datetime | None:
    """The time before which nothing deletes the endpoint. None where nothing ever would."""
    found = find_stacks(session, name)
    stacks = found.ours
    live = [
        each
        for each in found.models
        if each.endpoint_stack in stacks
        and stacks[each.endpoint_stack]["StackStatus"] != "DELETE_IN_PROGRESS"
    ]
    # The models share one clock, and so one postponement.
    names = live[0] if live else Names(name)
    schedule = read_schedule(session, names, stacks)
    if schedule is None or not live:
        raise SagetextError(
            f"{name} has no endpoint to keep in {session.place}. `sagetext deploy` makes one."
        )
    if not (schedule.expires_at or schedule.idle_after):
        return None
    until = max(now, schedule.expires_at or schedule.postponed_until or now) + by
    Records(session.ssm, names).set_time(Record.POSTPONED_UNTIL, until)
    return until
