"""Reading `sagetext.toml`: the file, then its `[env.NAME]` table, then `-c KEY=VALUE`."""

import sys
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sagetext.contract.errors import SagetextError, did_you_mean, suggestion
from sagetext.contract.text import decode_lines
from sagetext.settings import Settings
from sagetext.settings.cdk_context import saved_context
from sagetext.settings.overrides import apply_overrides, field_names_at, our_keys, unread_keys
from sagetext.settings.values import distinct_names

FILE_NAME = "sagetext.toml"

# An environment that inherited one of these could delete production.
_NEVER_INHERITED = ("expires_after", "idle_after")
# A pipeline's unset variable must not switch one of these safeguards off.
_NEVER_CLEARED = (
    "account",
    "region",
    "kms_key",
    "permissions_boundary",
    "firewall",
    *_NEVER_INHERITED,
)
_LONGEST_REASON = 400


def find_settings_file(start: Path | None = None) -> Path | None:
    """The nearest settings file, in this folder or one above it."""
    folder = (start or Path.cwd()).resolve()
    paths = (parent / FILE_NAME for parent in (folder, *folder.parents))
    return next((path for path in paths if path.is_file()), None)


def load_settings(path: Path | None, context: Mapping[str, Any] | None = None) -> Settings:
    """With no file, the defaults. `context` may hold the CDK's own keys beside ours."""
    # Synthesis reads the saved context, so commands must too, to act on the same deployment.
    saved = saved_context(path.parent) if path else {}
    overrides = our_keys({**saved, **(context or {})})
    environment = overrides.pop("env", None)
    values = _read(path) if path else {}
    environments = _pop_environments(values)

    # Every environment is checked, so that a misspelt key is found before its own deploy.
    for table in (values, *environments.values()):
        _refuse_unknown_keys(table)
    _refuse_shared_names(values, environments)
    if environment is not None:
        environment = _known_environment(str(environment), environments)
        values = _in_environment(values, environment, environments[environment])
        if "expires_after" not in values | overrides:
            raise SagetextError(
                f"[env.{environment}] must state expires_after, because an expiry is never "
                'inherited. Add expires_after = "never", or a duration such as "24h".'
            )
    try:
        values = _without_cleared(apply_overrides(values, overrides))
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise SagetextError(_describe(error.errors()[0])) from None
    for key in unread_keys((context or {}).keys() - saved.keys()):
        warn_once(
            f"-c {key!r} is not a setting, and nothing in sagetext reads it. If your own stacks "
            "do, give it a namespace, such as myteam:owner."
        )
    settings = settings.located(path.resolve().parent if path else Path.cwd(), environment)
    # With `adapters`, the names are known only once it is listed, which a teardown must not need.
    if not settings.adapters:
        _ = settings.key_models
    return settings


@cache
def warn_once(message: str) -> None:
    """A command may load the settings several times, as `-c ci=true` does for each environment."""
    print(f"warning: {message}", file=sys.stderr)


def environment_tables(path: Path) -> dict[str, dict[str, Any]]:
    return _pop_environments(_read(path))


def parse_context(pairs: Iterable[str]) -> dict[str, str]:
    """The values of repeated `-c KEY=VALUE` options."""
    context = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise SagetextError(f"-c {pair!r} has no value. Write -c KEY=VALUE.")
        context[key.strip()] = value
    return context


def _read(path: Path) -> dict[str, Any]:
    try:
        text = decode_lines(path.read_bytes())
    except OSError as error:
        raise SagetextError(
            f"Cannot read {path}: {error.strerror}. `sagetext init` writes a starter."
        ) from None
    except ValueError as error:
        raise SagetextError(f"{path} {error}") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SagetextError(f"{path} is not valid TOML: {error}. {_toml_fix(text)}") from None


def _toml_fix(text: str) -> str:
    lines = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    if any(quote in lines for quote in "\u201c\u201d\u2018\u2019"):
        return "Replace its curly quotes with straight ones."
    if "\u00a0" in lines:
        return "Replace its no-break spaces with plain ones."
    if "\\" in lines:
        return "Put a Windows path in single quotes, or write it with forward slashes."
    return 'Write each setting once, as key = "value".'


def _pop_environments(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    tables = values.pop("env", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise SagetextError(
            "env is not a setting. Write a table such as [env.prod], and choose it with "
            "-c env=prod."
        )
    try:
        distinct_names(tables)
    except ValueError as error:
        raise SagetextError(f"The environments {error}") from None
    return tables


def _refuse_unknown_keys(table: Mapping[str, Any]) -> None:
    for key in table:
        if key not in Settings.model_fields:
            nearest = suggestion(key, Settings.model_fields)
            fix = f"Did you mean {nearest!r}?" if nearest else "docs/settings.md lists them."
            raise SagetextError(f"{key!r} in {FILE_NAME} is not a setting. {fix}")


def _known_environment(name: str, environments: Mapping[str, Any]) -> str:
    for known in environments:
        if known.lower() == name.strip().lower():
            return known
    fix = did_you_mean(name, environments) if environments else f"Add [env.NAME] to {FILE_NAME}."
    raise SagetextError(f"There is no environment {name!r}. {fix}")


def _in_environment(values: dict[str, Any], name: str, table: dict[str, Any]) -> dict[str, Any]:
    inherited = {key: value for key, value in values.items() if key not in _NEVER_INHERITED}
    base_name = values.get("name", Settings.model_fields["name"].default)
    return inherited | {"name": f"{base_name}-{name.replace('_', '-')}"} | table


def _refuse_shared_names(values: dict[str, Any], environments: dict[str, dict[str, Any]]) -> None:
    """Deploying one would overwrite the other, and give it the other's expiry."""
    tables = {"the top level": {"name": Settings.model_fields["name"].default} | values} | {
        f"[env.{name}]": _in_environment(values, name, table)
        for name, table in environments.items()
    }
    places: dict[tuple[str, ...], str] = {}
    for label, table in tables.items():
        place = tuple(str(table.get(key)).strip().lower() for key in ("name", "account", "region"))
        if (other := places.setdefault(place, label)) != label:
            raise SagetextError(
                f"{label} and {other} are both named {place[0]!r}, so one would overwrite the "
                "other. Give one another name, account or region."
            )


def _without_cleared(values: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null, so an empty string is how an environment drops an optional setting."""
    return {
        key: value
        for key, value in values.items()
        if value != "" or key in _NEVER_CLEARED or Settings.model_fields[key].default is not None
    }


def _describe(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"] if isinstance(part, str) and part != "[key]")
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
    elif error["type"] == "extra_forbidden":
        reason = (
            f"unknown. {did_you_mean(str(error['loc'][-1]), field_names_at(error['loc'][:-1]))}"
        )
    else:
        reason = f"{error['input']!r} will not do. {error['msg'].replace('Input', 'It')}."
    if len(reason) > _LONGEST_REASON:
        reason = f"{reason[: _LONGEST_REASON // 2]} ... {reason[-_LONGEST_REASON // 2 :]}"
    return f"Setting {key!r}: {reason}" if key else f"Setting {reason}"
