"""The kinds of value that a setting can hold, with the spellings that each accepts."""

import ipaddress
import json
import re
import tomllib
from collections.abc import Callable
from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.deadlines import MAX_TIMEOUT, MIN_TIMEOUT
from sagetext.contract.routes import RESERVED_RESOURCES
from sagetext.lifecycle.durations import parse_duration
from sagetext.lifecycle.names import DEPLOYMENT_TAG

NAME = r"(?=.{1,40}$)[a-z][a-z0-9]*(-[a-z0-9]+)*"
PATH_WORD = r"[A-Za-z0-9_-]{1,64}"
ORIGIN = r"\*|https?://[a-z0-9.-]+(:[0-9]+)?"
ISSUER = r"https://[A-Za-z0-9.-]+(:[0-9]+)?(/[\w.~%/:@+=-]*)?"
# Only `sagetext local` can reach such an issuer, and nobody else can listen in on it.
LOOPBACK_ISSUER = r"http://(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?(/[\w.~%/:@+=-]*)?"
AUDIENCE = r"[\w.~%/:@+=|#?&-]+"
VPC_ENDPOINT = r"vpce-([0-9a-f]{8}|[0-9a-f]{17})"
# The only periods that CloudWatch Logs takes.
LOG_RETENTION_DAYS = (
    *(1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731),
    *(1096, 1827, 2192, 2557, 2922, 3288, 3653),
)
# AWS allows a resource 50 tags, and CloudFormation and sagetext add their own.
_MAX_TAGS = 40
_TAG_TEXT = r"[\w .:/=+@-]"
_INTERNAL_RANGES = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
# Construct ids that the CDK already uses under the API's root resource.
_CONSTRUCT_IDS = ("ANY", "GET", "OPTIONS", "Default", "Resource")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"{value!r} will not do. Use {expected}.")
        return value

    return AfterValidator(check)


def parse_toml_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        raise ValueError(f"{text!r} is not a TOML list or table. Check its quotes.") from None


def template_json(value: object, **options: Any) -> str:
    """Braces in strings are escaped, so that none is read as a CDK token or a dynamic reference."""
    text = json.dumps(value, **options)
    return text[0] + text[1:].replace("{", "\\u007b")


def typed_on_command_line(plain: Callable[[str], Any]) -> BeforeValidator:
    """`-c` gives only strings, so a list or a table arrives as TOML, or in a plainer spelling."""

    def parse(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not value.lstrip().startswith(("[", "{")):
            return plain(value)
        return parse_toml_value(value)

    return BeforeValidator(parse)


def split_words(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _some_words(text: str) -> list[str]:
    if not (words := split_words(text)):
        raise ValueError("it is empty. To lift this restriction, write [].")
    return words


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number. Write one in digits.")
    return value


def _timeout(value: Any) -> timedelta:
    # No timeout lasts months, so here a capital M can only be minutes.
    timeout = value if isinstance(value, timedelta) else parse_duration(_lower(value))
    if not MIN_TIMEOUT <= timeout.total_seconds() <= MAX_TIMEOUT:
        raise ValueError(f"{value!r} is out of range. Use {MIN_TIMEOUT}s to {MAX_TIMEOUT}s.")
    return timeout


def _lifetime(value: Any) -> timedelta | None:
    if value is None or isinstance(value, timedelta):
        return value
    if _lower(value) == "never":
        return None
    try:
        lifetime = parse_duration(value)
    except ValueError as error:
        raise ValueError(f'{error} For no limit, write "never".') from None
    # A small bare number such as 24 probably means hours, and would delete the endpoint at once.
    if not re.search("[a-zA-Z]", str(value)) and lifetime < timedelta(minutes=10):
        raise ValueError(f'{value!r} would count seconds. Add a unit, as in "{value}h".')
    return lifetime


def model_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError(f"{name!r} will not do. Use letters, digits and hyphens, as in v2.")
    if name == MAIN_MODEL:
        raise ValueError(f"{MAIN_MODEL!r} is the top-level model. Choose another name.")
    # Its endpoint's name could then be that of another deployment's.
    if {"endpoint", "component"} & set(name.split("-")):
        raise ValueError(f"{name!r} holds a word that sagetext uses in names. Choose another.")
    return name


def distinct_names(tables: Any) -> Any:
    """Names are folded to lower case, so one of two spellings would be lost."""
    spellings: dict[str, str] = {}
    for name in tables if isinstance(tables, dict) else ():
        if (first := spellings.setdefault(_lower(name), name)) != name:
            raise ValueError(
                f"{first!r} and {name!r} are the same name, since letter case does not count. "
                "Rename or remove one."
            )
    return tables


def _domain(value: Any) -> Any:
    """It may be pasted as a URL. A host's letter case means nothing, and a path's does."""
    if not isinstance(value, str):
        return value
    host, slash, path = value.strip().removeprefix("https://").rstrip("/").partition("/")
    return f"{host.lower().rstrip('.')}{slash}{path}"


def free_resource(value: str) -> str:
    if value in RESERVED_RESOURCES or value in _CONSTRUCT_IDS:
        raise ValueError(f"/{value} is already taken. Choose another word, such as gettext.")
    return value


def _retention(days: int) -> int:
    if days not in LOG_RETENTION_DAYS:
        nearest = min(LOG_RETENTION_DAYS, key=lambda allowed: abs(allowed - days))
        raise ValueError(f"CloudWatch cannot keep logs for {days} days. The nearest is {nearest}.")
    return days


def _pairs(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in split_words(text)]
    return {key: value for key, _, value in pairs}


def _tags(tags: dict[str, str]) -> dict[str, str]:
    if len(tags) > _MAX_TAGS:
        raise ValueError(f"there are {len(tags)} tags. Use {_MAX_TAGS} at most.")
    for key, value in tags.items():
        if key.lower().startswith("aws:") or key == DEPLOYMENT_TAG:
            raise ValueError(f"the key {key!r} is reserved. Choose another.")
        if not all(
            re.fullmatch(f"{_TAG_TEXT}{{1,{most}}}", text)
            for text, most in ((key, 128), (value, 256))
        ):
            raise ValueError(
                f"AWS refuses the tag {key!r} = {value!r}. Use 1 to 128 characters for a key and 1 "
                "to 256 for a value: letters, digits, spaces and _ . : / = + - @."
            )
    return tags


def _issuer(url: str) -> str:
    issuer, found, _ = url.partition("/.well-known/")
    if found:
        raise ValueError(f"{url!r} is a document of the issuer's. Use its `issuer`, as {issuer}.")
    return url


def address_range(text: str) -> str:
    """An address or a range, in the CIDR form that a firewall takes."""
    try:
        interface = ipaddress.ip_interface(text)
    except ValueError:
        interface = None
    if interface is None or "%" in text:
        raise ValueError(
            f"{text!r} will not do. Use an address or a range, such as 203.0.113.7, "
            "203.0.113.0/24 or 2001:db8::/32."
        )
    network = interface.network
    if interface.ip != network.network_address:
        raise ValueError(
            f"{text!r} could mean one address or many. Write {interface.ip} or {network}."
        )
    if network.prefixlen == 0:
        raise ValueError(f"{text!r} is every address. Leave allowed_ips out to allow them all.")
    if _is_internal(network):
        raise ValueError(
            f"{text!r} is an internal address, which a public API never sees. Use the address "
            "that its network has on the internet, or set vpc_endpoints in place of allowed_ips."
        )
    return str(network)


def check_private(*, domain: bool, allowed_ips: bool) -> None:
    """Refuses what cannot go with `vpc_endpoints`."""
    if domain:
        raise ValueError(
            "domain is a public name, which cannot lead to the private API that vpc_endpoints "
            "makes. Keep one of them."
        )
    if allowed_ips:
        raise ValueError(
            "allowed_ips lists public addresses, and with vpc_endpoints no caller has one. Set "
            "allowed_ips = [], and limit callers in the endpoints' security groups."
        )


def _is_internal(network: ipaddress.IPv4Network | ipaddress.IPv6Network) -> bool:
    ends = network.network_address, network.broadcast_address
    return any(all(end in ipaddress.ip_network(kept) for end in ends) for kept in _INTERNAL_RANGES)


def _image(value: Any) -> Any:
    return _lower(value) if _lower(value) in ("codebuild", "docker") else value


Lower = BeforeValidator(_lower)
WithoutRepeats = AfterValidator(lambda values: tuple(dict.fromkeys(values)))
Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1)]
CountFromZero = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]
RetentionDays = Annotated[Count, AfterValidator(_retention)]
_TextOrNumber = WithJsonSchema({"type": ["string", "number"]})
Timeout = Annotated[timedelta, BeforeValidator(_timeout), _TextOrNumber]
Tags = Annotated[
    dict[str, str],
    # IAM refuses a role two tags whose keys differ only in letter case.
    BeforeValidator(distinct_names),
    typed_on_command_line(_pairs),
    AfterValidator(_tags),
]
KeyArn = Annotated[
    str,
    matching(
        r"arn:aws[a-z-]*:kms:[a-z0-9-]+:\d{12}:key/[\w-]+", "the ARN of a key, not of an alias"
    ),
]
LayerArn = Annotated[
    str,
    matching(
        r"arn:aws[a-z-]*:lambda:[a-z0-9-]+:\d{12}:layer:[\w-]+:\d+",
        "a layer's ARN, with its version",
    ),
]
Rate = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0, le=10_000)]
Lifetime = Annotated[timedelta | None, BeforeValidator(_lifetime), _TextOrNumber]
Words = Annotated[tuple[str, ...], typed_on_command_line(split_words)]
Sentences = Annotated[
    tuple[str, ...],
    typed_on_command_line(lambda text: [text]),
    AfterValidator(lambda sentences: tuple(filter(None, sentences))),
]
Arn = Annotated[str, matching(r"arn:aws[a-z-]*:[\w+=,.@:/-]+", "an ARN")]
Name = Annotated[
    str,
    Lower,
    matching(
        NAME,
        "up to 40 letters, digits and single hyphens, starting with a letter",
    ),
]
PathWord = Annotated[str, matching(PATH_WORD, "letters, digits, hyphens and underscores")]
Origin = Annotated[
    str,
    BeforeValidator(lambda value: _lower(value).rstrip("/") if isinstance(value, str) else value),
    matching(ORIGIN, "an origin such as https://example.com, or *"),
]
Account = Annotated[
    str,
    BeforeValidator(lambda value: str(value).replace("-", "").strip()),
    matching(r"[0-9]{12}", "the 12 digits of an AWS account, in quotes"),
    _TextOrNumber,
]
Region = Annotated[str, Lower, matching(r"[a-z]{2,4}(-[a-z]+)+-\d", "a region such as us-east-1")]
Image = Annotated[
    str,
    BeforeValidator(_image),
    matching(
        r"codebuild|docker|\d{12}\.dkr\.ecr\.[a-z0-9.-]+/[a-z0-9._/-]+(:[\w.-]+|@sha256:\w{64})",
        "codebuild, docker, or the URI of an ECR image with its tag",
    ),
]
ModelName = Annotated[str, Lower, AfterValidator(model_name)]
Percentage = Annotated[CountFromZero, Field(le=100)]
DomainName = Annotated[
    str,
    BeforeValidator(_domain),
    matching(
        r"([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z][a-z0-9-]+(/[A-Za-z0-9_-]{1,64})?",
        "a name such as api.example.com, with at most one word of a path after it",
    ),
]
HostedZone = Annotated[
    str,
    BeforeValidator(lambda value: str(value).strip().removeprefix("/hostedzone/")),
    matching(r"Z[A-Z0-9]{1,31}", "the zone's id, which `aws route53 list-hosted-zones` shows"),
]
CertificateArn = Annotated[
    str, matching(r"arn:aws[a-z-]*:acm:[a-z0-9-]+:\d{12}:certificate/[\w-]+", "a certificate's ARN")
]
Issuer = Annotated[
    str,
    AfterValidator(_issuer),
    matching(f"{ISSUER}|{LOOPBACK_ISSUER}", "the https:// URL in your tokens' `iss` claim"),
]
Audiences = Annotated[
    tuple[Annotated[str, matching(AUDIENCE, "the value of your tokens' `aud` claim")], ...],
    typed_on_command_line(split_words),
    WithoutRepeats,
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
# A pipeline's unset variable must not open the API to everybody.
_Restricting = typed_on_command_line(_some_words)
VpcEndpoints = Annotated[
    tuple[Annotated[str, Lower, matching(VPC_ENDPOINT, "an id, as vpce-0123456789abcdef0")], ...],
    _Restricting,
    WithoutRepeats,
]
AddressRanges = Annotated[
    tuple[Annotated[str, AfterValidator(address_range)], ...],
    _Restricting,
    WithoutRepeats,
]
