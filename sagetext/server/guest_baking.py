"""Prepares a guest for a host that is prepared already, whose weights it never reads."""

import functools
import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sagetext.contract.errors import SagetextError
from sagetext.contract.tasks import GENERATION
from sagetext.engine.prepared import TOKENIZER, PreparedModel, is_prepared
from sagetext.host.atomic import write_atomically
from sagetext.host.code_digest import code_digest
from sagetext.host.paths import cache_folder
from sagetext.models import layout
from sagetext.models.cache import cached_folder
from sagetext.models.checksums import CHECKSUMS, seal
from sagetext.models.fetch import fetch_model, open_source
from sagetext.models.fingerprint import file_digest
from sagetext.models.generation_config import SavedDefaults, check_token_ids
from sagetext.models.lora.adapter import Adapter
from sagetext.models.sources.address import FolderSource, ModelSource
from sagetext.models.tokenizing.tokenizer import load_tokenizer
from sagetext.server.baking import fill_baked
from sagetext.server.guests import ADAPTER_FOLDER, GUESTS_FOLDER, Guest
from sagetext.server.options import ServerOptions
from sagetext.server.tasks.base import Progress
from sagetext.sizing.adapters import OWN_ENDPOINT
from sagetext.sizing.sharing import naming_the_guest, shares_weights

# An adapter reads its host's vocabulary, so these are never copied for it.
_VOCABULARY_FILES = (*layout.VOCABULARY_NAMES, "merges.txt")
_ADAPTER_CODE = ("server/guest_baking.py", "engine/*adapter*.py", "models/lora/*.py")
# The digests of a host's tokenizer and of an adapter's tokenizer files that were found to agree.
_agreeing: set[tuple[str, ...]] = set()


@dataclass(frozen=True)
class GuestParts:
    name: str
    source: ModelSource
    # The server's variables for it, as the settings give them.
    environment: Mapping[str, str]
    host_source: ModelSource | None

    @functools.cached_property
    def options(self) -> ServerOptions:
        return ServerOptions.from_environment(self.environment)

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """Its files, if it is an adapter of its host's weights."""
        if isinstance(self.source, FolderSource) and (self.source.path / CHECKSUMS).exists():
            # It has been prepared, as only a whole model is.
            return None
        found = open_source(self.source, self.options.task or GENERATION.name)
        if not isinstance(found, Adapter):
            return None
        return found if shares_weights(found.config, self.source, self.host_source) else None


def bake_guests(host: Path, guests: Sequence[GuestParts], progress: Progress | None = None) -> None:
    for number, guest in enumerate(guests, 1):
        if progress:
            progress(f"Preparing {guest.name}, {number} of {len(guests)}.")
        bake_guest(host, guest, progress)


def bake_guest(host: Path, guest: GuestParts, progress: Progress | None = None) -> None:
    """Adds it to the prepared folder `host`, whole or not at all."""

    def fill(out: Path) -> None:
        Guest(guest.name, out, guest.environment, guest.adapter is not None).save(out)
        if guest.adapter:
            _check_defaults(guest.adapter, host, guest.options)
            _fill_adapter(guest.adapter, host, out)
        else:
            files = fetch_model(guest.source, guest.options.task or GENERATION.name)
            fill_baked(files, out, guest.options, progress)

    with naming_the_guest(guest.name):
        write_atomically(host / GUESTS_FOLDER / guest.name, fill)


def cached_adapter(adapter: Adapter, host: Path, options: ServerOptions) -> Path:
    """As `bake_guest` would write it, without the record, and once for this user."""
    _check_defaults(adapter, host, options)
    prepared = PreparedModel.describe(host)
    files = (adapter.weights, *adapter.other_files)
    inputs = [code_digest(_ADAPTER_CODE), prepared.weights, prepared.precision]
    inputs += [f"{file.name} {file_digest(file)}" for file in (*files, *_small_files(host))]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    target = cache_folder() / "prepared" / f"{key}-adapter"

    def fill(out: Path) -> None:
        # The cache seals the whole entry, which a server would then read all of as it starts.
        (out / "guest").mkdir()
        _fill_adapter(adapter, host, out / "guest")

    return cached_folder(target, fill) / "guest"


def _fill_adapter(adapter: Adapter, host: Path, out: Path) -> None:
    from sagetext.engine.adapters import prepare_adapter

    files = adapter.small_files(_small_files(host))
    if any(file.name in layout.TOKENIZER_FILES for file in adapter.other_files):
        _check_tokenizer(files, host, out / "tokenizer")
    for name in files.keys() - _VOCABULARY_FILES:
        shutil.copyfile(files[name], out / name)
    # The matrices have a checksum of their own, which is checked only when they are first used.
    seal(out)
    config, precision = layout.read_json(host / layout.CONFIG), _prepared(host).precision
    prepare_adapter(adapter.folder, config, out / ADAPTER_FOLDER, precision=precision)


def _prepared(host: Path) -> PreparedModel:
    if not is_prepared(host):
        raise SagetextError(
            f"It is an adapter, and its host does not generate text. Set base_model, or "
            f"{OWN_ENDPOINT}."
        )
    return PreparedModel.describe(host)


def _small_files(host: Path) -> list[Path]:
    return [host / name for name in layout.SMALL_FILES if (host / name).is_file()]


def _check_defaults(adapter: Adapter, host: Path, options: ServerOptions) -> None:
    vocab_size = _prepared(host).vocab_size
    check_token_ids(options.generation, vocab_size, "[generation]", "Correct it")
    has_own = (adapter.folder / "generation_config.json").is_file()
    if options.saved_defaults:
        SavedDefaults.read(adapter.folder if has_own else host).check(vocab_size)


def _check_tokenizer(files: Mapping[str, Path], host: Path, scratch: Path) -> None:
    """Trainers save the tokenizer beside each adapter, so nearly all of these are the same."""
    read = {name: file for name, file in files.items() if not name.startswith("chat_template")}
    read = {name: read[name] for name in (layout.CONFIG, *layout.TOKENIZER_FILES) if name in read}
    digests = tuple(map(file_digest, (host / TOKENIZER, *read.values())))
    if digests in _agreeing:
        return
    scratch.mkdir()
    for name, file in read.items():
        shutil.copyfile(file, scratch / name)
    own = _behaviour(load_tokenizer(scratch).to_str())
    shutil.rmtree(scratch)
    hosts = _behaviour((host / TOKENIZER).read_text(encoding="utf-8"))
    if different := [part for part in own if own[part] != hosts.get(part)]:
        raise SagetextError(
            f"Its tokenizer differs from its host's, in {' and '.join(different)}, and an adapter "
            "reads its host's. If it was trained with the host's, remove the tokenizer's files "
            f"from its folder. Otherwise {OWN_ENDPOINT}."
        )
    _agreeing.add(digests)


def _behaviour(saved: str) -> dict[str, Any]:
    """The parts of a tokenizer, without what only training reads."""
    parts: dict[str, Any] = json.loads(saved)
    # An option that is off is null where we built the tokenizer, and "" where transformers did.
    parts["model"] = {name: value for name, value in parts["model"].items() if value}
    return {name: parts[name] for name in parts.keys() - {"version", "padding", "truncation"}}
