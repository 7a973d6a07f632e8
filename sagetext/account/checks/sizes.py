"""The dimensions of a model wherever it is, and their record for synthesis, which cannot ask S3."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from sagetext.account.aws.session import Session
from sagetext.account.releases.pinning import model_source, record_in_context
from sagetext.contract.errors import SagetextError
from sagetext.models.fetch import local_base, local_model
from sagetext.models.sources.address import HubSource, ModelSource, S3Source
from sagetext.models.sources.pins import known_base, needs_pin, pin_key, pinned, remote_base
from sagetext.settings import Settings
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.remote import RECORD_PREFIX, as_record, look_up, record_key

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Called only for a model in S3, so that any other needs no credentials.
ClientMaker = Callable[[], "S3Client"]


def look_up_models(
    settings: Settings, source: ModelSource | None, s3: ClientMaker
) -> tuple[Dimensions | None, Dimensions | None]:
    """The model and its draft. Either is None where there is none, or only a build could tell."""
    model, draft = (
        _look_up(each, settings.task, s3) if each else None
        for each in (source, settings.draft_source)
    )
    return model, draft


def _look_up(source: ModelSource, task: str, s3: ClientMaker) -> Dimensions | None:
    """An adapter has its base's dimensions."""
    if files := local_model(source, task):
        return Dimensions.of(files)
    if isinstance(source, HubSource | S3Source):
        base = source.base or remote_base(source, s3() if isinstance(source, S3Source) else None)
    else:
        base = source.base or local_base(source)
    whole = base or source
    if isinstance(whole, HubSource | S3Source):
        return look_up(whole, s3)
    return Dimensions.of(files) if (files := local_model(whole, task)) else None


def record_sizes(session: Session, settings: Settings) -> None:
    """Call it once the pins are recorded. A record stands for one pin, and goes with it."""
    if (source := model_source(settings)) is None:
        return
    recorded = settings.recorded
    for each in (known_base(source, recorded.get) or source, settings.draft_source):
        exact = each and pinned(each, recorded.get(pin_key(each)))
        if not isinstance(exact, HubSource | S3Source) or needs_pin(exact):
            continue
        record = recorded.get(record_key(exact))
        # The checks, which follow, report a model that cannot be read.
        with suppress(SagetextError):
            record = record or as_record(exact, lambda: session.s3)
        for key, old in recorded.items():
            earlier = key.startswith(RECORD_PREFIX) and key != record_key(exact)
            if earlier and isinstance(old, dict) and old.get("model") == str(each):
                record_in_context(settings.folder, key, None)
        if record:
            record_in_context(settings.folder, record_key(exact), {"model": str(each), **record})
