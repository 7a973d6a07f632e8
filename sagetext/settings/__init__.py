"""The typed settings, and how they are read from `sagetext.toml` and `-c`."""

from sagetext.settings.model import KeySettings, Settings

__all__ = ["KeySettings", "Settings"]
