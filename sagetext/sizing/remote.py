"""The dimensions of a model on the Hub or in S3, found without downloading its weights."""

import tarfile
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sagetext.contract.errors import SagetextError
from sagetext.models import layout
from sagetext.models.families import needs_torch
from sagetext.models.fetch import local_model
from sagetext.models.sources.address import HubSource, ModelSource, S3Source
from sagetext.models.sources.pins import known_base
from sagetext.sizing.dimensions import Dimensions

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Looks a key up in cdk.context.json.
Recorded = Callable[[str], Any]

RECORD_PREFIX = "sagetext:size:"
_RECORD_VERSION = 1
_SIZES = ("stored_parameters", "stored_bytes", "gguf_bytes")
# An archive can only be read from its start, and this much takes seconds.
_SEARCHED_BYTES = 256 << 20
# gzip leaves at least this share of 16-bit weights.
_COMPRESSED_SHARE = 0.75
# Long tables in a config that say nothing of its size.
_UNRECORDED = ("id2label", "label2id", "task_specific_params")
# The starter's model is GPT-2 with every default, so that its synthesis needs no network.
_STARTER = "openai-community/gpt2"
_GPT2 = Dimensions({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]})


def look_up(source: HubSource | S3Source, s3: Callable[[], "S3Client"]) -> Dimensions | None:
    """None for an adapter or a NeMo file. The config is empty where only the size can be told."""
    return _on_hub(source) if isinstance(source, HubSource) else _in_s3(source, s3())


def known_dimensions(
    source: ModelSource, task: str, recorded: Recorded, *, ask_hub: bool = False
) -> Dimensions | None:
    """From this machine or from cdk.context.json, with no AWS call. An adapter has its base's.

    What the Hub says with `ask_hub` depends on the network, so no endpoint may depend on it.
    """
    if files := local_model(source, task):
        return Dimensions.of(files)
    whole = known_base(source, recorded) or source
    if files := local_model(whole, task):
        return Dimensions.of(files)
    record = recorded(record_key(whole))
    if isinstance(record, dict) and record.get("version") == _RECORD_VERSION:
        sizes = {key: record[key] for key in _SIZES if isinstance(record.get(key), int)}
        if isinstance(config := record.get("config"), dict):
            return Dimensions(config, **sizes)
    return _on_hub_if_reachable(whole) if ask_hub and isinstance(whole, HubSource) else None


def record_key(pinned_source: ModelSource) -> str:
    return f"{RECORD_PREFIX}{pinned_source}"


def as_record(source: HubSource | S3Source, s3: Callable[[], "S3Client"]) -> dict[str, Any] | None:
    """For cdk.context.json. None where synthesis needs no record, or there is none to make."""
    if isinstance(source, HubSource) and source.repository == _STARTER:
        return None
    if (model := look_up(source, s3)) is None:
        return None
    config = {key: value for key, value in model.config.items() if key not in _UNRECORDED}
    sizes = {key: getattr(model, key) for key in _SIZES if getattr(model, key)}
    return {"version": _RECORD_VERSION, **sizes, "config": config}


@cache
def _on_hub_if_reachable(source: HubSource) -> Dimensions | None:
    if source.repository == _STARTER:
        return _GPT2
    try:
        return _on_hub(source)
    except SagetextError:
        return None


def _on_hub(source: HubSource) -> Dimensions | None:
    from sagetext.models.sources import hub

    # A repository of GGUF files says so in its name, and may keep the original's config.json.
    is_gguf = source.variant or "gguf" in source.repository.lower()
    if is_gguf and (facts := hub.gguf_facts(source)):
        return Dimensions.of_gguf(facts)
    config = hub.small_json(source, layout.CONFIG) or {}
    is_plain = config and not needs_torch(config) and "text_config" not in config
    if is_plain or config.get("quantization_config"):
        return Dimensions(config)
    # For another family, or beside a vision tower, the config gives only a rough count.
    parameters = hub.parameter_count(source)
    return Dimensions(config, parameters) if config or parameters else None


def _in_s3(source: S3Source, client: "S3Client") -> Dimensions | None:
    from botocore.exceptions import BotoCoreError, ClientError

    from sagetext.models.sources.s3 import S3UnreachableError, gguf_facts, object_address

    if source.is_gguf:
        return Dimensions.of_gguf(gguf_facts(source, client))
    holder = S3Source(source.bucket, source.key + layout.CONFIG) if source.is_prefix else source
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, layout.CONFIG)
        try:
            reply = client.get_object(**object_address(holder))
            if source.is_prefix:
                path.write_bytes(reply["Body"].read(_SEARCHED_BYTES))
            elif not _search_archive(reply["Body"], path):
                return Dimensions({}, stored_bytes=int(reply["ContentLength"] / _COMPRESSED_SHARE))
        except client.exceptions.NoSuchKey:
            return None
        except (BotoCoreError, ClientError) as error:
            raise S3UnreachableError(
                f"{holder} cannot be read ({error}). Check your AWS credentials."
            ) from None
        try:
            config = layout.read_json(path)
        except SagetextError as error:
            raise SagetextError(str(error).replace(folder, str(source).rstrip("/"))) from None
    return Dimensions(config) if config else None


def _search_archive(body: Any, config: Path) -> bool:
    """Copies config.json if it is near the start. False where the search stops short of the end."""
    # The build reports a damaged archive.
    with (
        closing(body),
        suppress(tarfile.TarError, EOFError),
        tarfile.open(fileobj=body, mode="r|*") as tar,
    ):
        for member in tar:
            if member.offset_data + member.size > _SEARCHED_BYTES:
                return False
            named = member.name.rpartition("/")[2] == config.name
            if named and member.isfile() and (file := tar.extractfile(member)):
                config.write_bytes(file.read())
                break
    return True
