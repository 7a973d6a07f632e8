"""Whether the domain can be set up. A certificate that cannot validate holds a stack for days."""

from collections.abc import Iterator

from sagetext.account.aws.failures import one_line
from sagetext.account.aws.session import Session
from sagetext.account.checks.findings import Result, Verdict
from sagetext.account.releases.change import Change
from sagetext.lifecycle.names import Output
from sagetext.settings import Settings

# A CAA record lets ACM issue a certificate if it names any of these.
_AMAZON = ("amazon.com", "amazontrust.com", "awstrust.com", "amazonaws.com")


def check_domain(change: Change, settings: Settings) -> Iterator[Verdict]:
    if settings.domain is None:
        return
    session, name = change.session, settings.domain.partition("/")[0]
    outputs = change.stacks.outputs(settings.names.api_stack)
    is_ours = f"{outputs.get(Output.DOMAIN_URL)}/".startswith(f"https://{name}/")
    if settings.certificate:
        yield _certificate(session, settings.certificate, name)
    if settings.hosted_zone:
        yield _zone(session, settings, name, is_ours=is_ours)
    if not is_ours and _is_taken(session, name):
        yield (
            Result.FAILED,
            f"API Gateway already has the domain {name}, and it is not this deployment's. Set "
            "another domain, or remove it from what has it.",
        )


def _certificate(session: Session, arn: str, name: str) -> Verdict:
    try:
        certificate = session.acm.describe_certificate(CertificateArn=arn)["Certificate"]
    except session.acm.exceptions.ResourceNotFoundException:
        return Result.FAILED, f"There is no certificate {arn} in {session.place}. Name one there."
    if (status := certificate["Status"]) != "ISSUED":
        return Result.FAILED, f"The certificate is {status}. Name one that ACM shows as issued."
    covered = [each.lower() for each in certificate["SubjectAlternativeNames"]]
    # A wildcard stands for exactly one label.
    if name not in covered and f"*.{name.partition('.')[2]}" not in covered:
        listed = one_line(", ".join(covered))
        return Result.FAILED, f"The certificate is for {listed}. Name one that covers {name}."
    return Result.OK, f"The certificate is issued, and covers {name}."


def _zone(session: Session, settings: Settings, name: str, *, is_ours: bool) -> Verdict:
    zone_id = str(settings.hosted_zone)
    try:
        found = session.route53.get_hosted_zone(Id=zone_id)
    except session.route53.exceptions.NoSuchHostedZone:
        return Result.FAILED, (
            f"Account {session.account} has no hosted zone {zone_id}. `aws route53 "
            "list-hosted-zones` shows its zones."
        )
    apex = found["HostedZone"]["Name"].rstrip(".").lower()
    if not f".{name}".endswith(f".{apex}"):
        return Result.FAILED, f"The zone {zone_id} is for {apex}. Name the zone that holds {name}."
    if found["HostedZone"].get("Config", {}).get("PrivateZone") and not settings.certificate:
        return Result.FAILED, (
            f"The zone {zone_id} is private, so ACM could never validate a certificate in it. Name "
            "a public zone, or set certificate."
        )
    labels = name.split(".")
    # From the name itself up to the zone's, each with its records by type.
    levels = [".".join(labels[start:]) for start in range(len(labels) - apex.count("."))]
    records = {level: _records(session, zone_id, level) for level in levels}
    if delegated := next((level for level in levels[:-1] if "NS" in records[level]), None):
        return Result.FAILED, (
            f"The zone {zone_id} delegates {delegated} to another, so nobody would see a record "
            f"made in it. Name the zone of {delegated}."
        )
    if not is_ours and (kinds := sorted({"A", "CNAME"} & records[name].keys())):
        return Result.FAILED, (
            f"The zone already has a record of type {kinds[0]} for {name}. Delete it, or set "
            "another domain."
        )
    if is_ours or settings.certificate:
        return Result.OK, f"The zone {apex} holds {name}."
    # Only the nearest name that has CAA records counts.
    allowed = next((each["CAA"] for each in records.values() if "CAA" in each), [])
    issuers = [
        value.partition(" issue ")[2].strip('" ').partition(";")[0].strip()
        for value in map(str.lower, allowed)
        if " issue " in value
    ]
    if issuers and not set(issuers) & set(_AMAZON):
        return Result.FAILED, (
            f"The zone's CAA record does not let Amazon issue a certificate for {name}. Add the "
            'value 0 issue "amazon.com" to it.'
        )
    servers = ", ".join(found.get("DelegationSet", {}).get("NameServers", []))
    return Result.OK, (
        f"The zone {apex} holds {name}. The deploy waits for the certificate, which needs the "
        f"name servers of {apex} to be {servers}."
    )


def _records(session: Session, zone_id: str, name: str) -> dict[str, list[str]]:
    """The values of one name's records, by type. The listing starts at that name, and runs on."""
    listed = session.route53.list_resource_record_sets(
        HostedZoneId=zone_id, StartRecordName=name, MaxItems="100"
    )
    return {
        record["Type"]: [each["Value"] for each in record.get("ResourceRecords", [])]
        for record in listed["ResourceRecordSets"]
        if record["Name"].rstrip(".").lower() == name
    }


def _is_taken(session: Session, name: str) -> bool:
    try:
        session.apigateway.get_domain_name(domainName=name)
    except session.apigateway.exceptions.NotFoundException:
        return False
    return True
