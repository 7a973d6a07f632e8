"""From the settings to a host's guests, prepared in the cache for a server on this machine."""

import hashlib
from dataclasses import replace
from pathlib import Path

from sagetext.cli import model_setup
from sagetext.cli.terminal import say
from sagetext.host.paths import cache_folder
from sagetext.models.cache import cached_folder
from sagetext.models.sources.address import ModelSource
from sagetext.server.guest_baking import GuestParts, cached_adapter
from sagetext.server.guests import Guest
from sagetext.settings import Settings
from sagetext.settings.guest_sizes import not_an_adapter, refuse_ignored_keys
from sagetext.sizing.sharing import naming_the_guest


def guest_parts(guest: Settings) -> GuestParts:
    """Fetches it, and refuses what a deployment would."""
    name, environment = guest.names.model, model_setup.local_environment(guest)
    parts = GuestParts(name, guest.source, environment, guest.host.optional_source)
    with naming_the_guest(name):
        if parts.adapter:
            refuse_ignored_keys(guest)
        elif name not in guest.deployment.models:
            raise not_an_adapter(guest)
    return parts


def source_alone(guest: Settings) -> ModelSource:
    """Without its host's server, an adapter is merged into its host's weights."""
    parts = guest_parts(guest)
    return replace(parts.source, base=parts.host_source) if parts.adapter else parts.source


def cached_guests(host: Settings, folder: Path) -> Path:
    """Holds a record for each, so that a changed one prepares no other again.

    `folder` is the host's prepared one.
    """
    guests, every = [], host.guests
    for number, (name, settings) in enumerate(every.items(), 1):
        say(f"Preparing {name}, {number} of {len(every)}.")
        parts = guest_parts(settings)
        with naming_the_guest(name):
            if parts.adapter:
                prepared = cached_adapter(parts.adapter, folder, parts.options)
            else:
                prepared = model_setup.prepared_folder(settings)
        guests.append(Guest(name, prepared.resolve(), parts.environment, bool(parts.adapter)))

    def fill(out: Path) -> None:
        for guest in guests:
            guest.save(out / guest.name)

    key = hashlib.sha256(repr(guests).encode()).hexdigest()[:24]
    return cached_folder(cache_folder() / "prepared" / f"{key}-guests", fill)
