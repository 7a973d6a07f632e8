"""Everything of SageMaker's that bills by the hour, in every region. It only ever reads."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime

from sagetext.account.aws.endpoints import Endpoint, list_endpoints
from sagetext.account.aws.failures import noting
from sagetext.account.aws.pricing import hourly_cost
from sagetext.account.aws.session import Session
from sagetext.account.aws.transform_jobs import running_jobs
from sagetext.account.reports.schedule import read_schedule
from sagetext.lifecycle.models import models_among
from sagetext.lifecycle.names import Names
from sagetext.lifecycle.removal.expiry import LiveStack, describe_stacks, stack_owner


@dataclass
class Item:
    region: str
    # "deployment" for one of ours. Else "endpoint", "batch job", "notebook" or "studio app".
    kind: str
    name: str
    state: str
    instances: dict[str, int] = field(default_factory=dict)
    # US dollars. None where there is no price.
    hourly: float | None = None
    expires_at: datetime | None = None


@dataclass
class Survey:
    regions: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    # What could not be looked at, each with the reason.
    unknown: list[str] = field(default_factory=list)


def survey_account(session: Session) -> Survey:
    survey = Survey([session.region])
    with noting(survey.unknown, f"Regions other than {session.region}"):
        # It lists only those that the account has enabled.
        survey.regions = sorted(r["RegionName"] for r in session.ec2.describe_regions()["Regions"])
    with ThreadPoolExecutor(8) as pool:
        for part in pool.map(lambda name: _survey(session.in_region(name)), survey.regions):
            survey.items += part.items
            survey.unknown += part.unknown
    return survey


def _survey(session: Session) -> Survey:
    survey, region = Survey(), session.region
    endpoints: dict[str, Endpoint] | None = None
    with noting(survey.unknown, f"Endpoints in {region}"):
        endpoints = {endpoint.name: endpoint for endpoint in list_endpoints(session)}
    with noting(survey.unknown, f"Deployments in {region}"):
        found = sorted(_deployments(session).items())
        models = [(n, stacks) for name, stacks in found for n in models_among(Names(name), stacks)]
        for names, stacks in models:
            name = names.name
            state = "no endpoint" if names.endpoint_stack not in stacks else "unknown"
            item = Item(region, "deployment", name, state)
            if endpoints is not None and (stack := stacks.get(names.endpoint_stack)):
                endpoint = endpoints.pop(names.endpoint, None)
                item.state = stack["StackStatus"]
                if endpoint:
                    item = _priced(session, "deployment", name, endpoint)
            survey.items.append(item)
            with noting(survey.unknown, f"The expiry of {name} in {region}"):
                # Only a stack that is asked for by name tells of its termination protection.
                named = describe_stacks(session.cloudformation, *models_among(names, stacks))
                schedule = read_schedule(session, names, named)
                item.expires_at = schedule.expires_at if schedule else None
    survey.items += [
        _priced(session, "endpoint", name, endpoint)
        for name, endpoint in sorted((endpoints or {}).items())
        if endpoint.status != "Failed"
    ]
    with noting(survey.unknown, f"Batch jobs in {region}"):
        survey.items += _batch_jobs(session)
    with noting(survey.unknown, f"Notebooks in {region}"):
        survey.items += _notebooks(session)
    with noting(survey.unknown, f"Studio apps in {region}"):
        survey.items += _studio_apps(session)
    return survey


def _deployments(session: Session) -> Mapping[str, Mapping[str, LiveStack]]:
    found: dict[str, dict[str, LiveStack]] = {}
    for page in session.cloudformation.get_paginator("describe_stacks").paginate():
        for stack in page["Stacks"]:
            owner, name = stack_owner(stack), stack["StackName"]
            if not owner or stack["StackStatus"] == "DELETE_COMPLETE":
                continue
            if name in Names(owner).stacks or Names(owner).model_of_stack(name):
                found.setdefault(owner, {})[name] = stack
    return found


def _priced(session: Session, kind: str, name: str, endpoint: Endpoint) -> Item:
    hourly = hourly_cost(session, endpoint.instances)
    return Item(session.region, kind, name, endpoint.status, endpoint.capacity, hourly)


def _batch_jobs(session: Session) -> Iterator[Item]:
    for job in running_jobs(session):
        instances = {job.instance_type: job.instances}
        hourly = hourly_cost(session, instances)
        yield Item(session.region, "batch job", job.name, job.status, instances, hourly)


def _notebooks(session: Session) -> Iterator[Item]:
    for page in session.sagemaker.get_paginator("list_notebook_instances").paginate():
        for notebook in page["NotebookInstances"]:
            state: str = notebook.get("NotebookInstanceStatus", "unknown")
            instances: dict[str, int] = {notebook.get("InstanceType", "an unknown type"): 1}
            if state == "Stopped":
                state, instances = "Stopped (its disk bills)", {}
            yield Item(
                session.region, "notebook", notebook["NotebookInstanceName"], state, instances
            )


def _studio_apps(session: Session) -> Iterator[Item]:
    for page in session.sagemaker.get_paginator("list_apps").paginate():
        for app in page["Apps"]:
            kind = app.get("ResourceSpec", {}).get("InstanceType", "system")
            # The type "system" is free.
            if app.get("Status") in ("InService", "Pending") and kind != "system":
                name = f"{app.get('SpaceName') or app.get('UserProfileName')}/{app.get('AppName')}"
                yield Item(session.region, "studio app", name, app["Status"], {kind: 1})
