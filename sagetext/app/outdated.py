"""Detects stacks that an older `sagetext init` wrote, which would ignore newer settings.

`init --upgrade` keeps a file that the user edited, so one app can hold files of both ages. A
current file hands the whole settings to this package, which records that here.
"""

from weakref import WeakSet

from aws_cdk import App
from constructs import IConstruct

from sagetext.app.stack import BaseStack
from sagetext.settings import Settings
from sagetext.settings.released import refuse_newer_settings

_configured: WeakSet[IConstruct] = WeakSet()


def mark_configured(scope: IConstruct) -> None:
    """Records that this package applied the settings to an app or a stack."""
    _configured.add(scope)


def refuse_ignored_settings(app: App, settings: Settings) -> None:
    children = (app.node.try_find_child(name) for name in settings.stack_names)
    current = app in _configured and all(
        isinstance(stack, BaseStack) and stack in _configured for stack in children if stack
    )
    if not current:
        refuse_newer_settings(settings)
