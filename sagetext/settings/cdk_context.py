"""The CDK's own files in an app's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError
from sagetext.contract.text import decode_text

CONTEXT_FILE = "cdk.context.json"
# `sagetext deploy --only api` sets this key, under which only the API stack is synthesized.
ONLY_API = "sagetext:only-api"


def wants_names_only(context: Mapping[str, Any]) -> bool:
    """Whether the app runs for `cdk destroy`, `cdk bootstrap` or `cdk list`."""
    # The CDK's command line lists here the stacks that it will deploy, show or compare.
    return bool(context.get("aws:cdk:bundling-stacks") == [])


def saved_context(folder: Path) -> dict[str, Any]:
    """What the CDK's command line hands to the app before any `-c`."""
    stated = read_json(folder / "cdk.json").get("context") or {}
    if not isinstance(stated, dict):
        raise SagetextError(f"context in {folder / 'cdk.json'} must be a JSON object. Repair it.")
    return read_json(folder / CONTEXT_FILE) | stated


def read_json(path: Path) -> dict[str, Any]:
    """One of the app's JSON files. Empty where there is none."""
    try:
        value = json.loads(decode_text(path.read_bytes()).strip() or "{}")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise SagetextError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SagetextError(f"{path} is not valid JSON ({error}). Repair it.") from None
    if not isinstance(value, dict):
        raise SagetextError(f"{path} must hold a JSON object. Repair it.")
    return value
